"""Starting a job of several processes, on one machine or many."""
