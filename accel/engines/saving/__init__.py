"""An engine's state, on its way to and from a checkpoint."""
