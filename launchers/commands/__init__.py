"""One module per command. `accel.launchers.cli` imports only the one that runs."""
