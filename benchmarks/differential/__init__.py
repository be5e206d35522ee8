"""Random small training scripts, run through accel and as a plain loop."""
