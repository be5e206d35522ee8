"""A torch optimizer over an engine's pieces: binding it to them, its learning rates, and its saved state."""
