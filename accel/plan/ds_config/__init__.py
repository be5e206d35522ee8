"""DeepSpeed's config files, read into accel's settings without DeepSpeed."""
