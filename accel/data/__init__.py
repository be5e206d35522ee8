"""Batches, and loaders that give each rank its samples and can resume."""
