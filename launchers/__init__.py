"""The `accel` command: the training loop, tasks, data, trackers and process launch."""
