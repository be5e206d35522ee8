"""What holds a device's memory."""

# From the bottom of a picture up, each with its letter there and its name in a report.
KINDS = {
    "weights": ("w", "weights"),
    "optimizer": ("o", "optimizer state"),
    "other": ("-", "other"),
    "gradients": ("g", "gradients"),
    "activations": ("a", "activations"),
    "communication": ("c", "communication buffers"),
    "temporaries": ("t", "temporaries"),
}
