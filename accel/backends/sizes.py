"""The sizes at which kernels cut their work. The kernels and the memory estimate both read them here."""

# Logits in one chunk of the loss. Each chunk passes over the whole weight and its gradient, and a device
# needs more tokens than the host does to hide that behind the arithmetic. So there a chunk is as large as the
# weight, within these two sizes.
HOST_CHUNK = 2**25
DEVICE_CHUNK = 2**27
# The same on each rank, where tensor parallelism splits the vocabulary.
SPLIT_CHUNK = 2**25

# Elements that accel's own optimizers update at once. Their temporaries are as large as their inputs.
UPDATE_BUCKET = 2**24

# Tokens times the MLP's width, from which the CPU's whole-block kernel recomputes its norms and activation.
# From here on memory matters more than the 1% that recomputing costs.
LEAN_FROM = 2**21
