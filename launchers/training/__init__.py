"""`accel train`: set-up in `session`, the loop in `loop`, and the run folder that they write."""
