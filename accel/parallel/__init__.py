"""The mesh of ranks, and the steps that lay a single-device model out on it."""
