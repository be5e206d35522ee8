"""Counts of the work in one training step on a simulated card, for accel and its peers."""
