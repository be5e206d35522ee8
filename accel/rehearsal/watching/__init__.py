"""What `accel rehearse` does inside the script's process. `watcher.py` puts the parts together."""
