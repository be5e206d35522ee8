"""Batches, and loaders that give each rank its rows and can resume."""
