"""The run folder: its lock, metrics log and checkpoints, and how to reopen it."""
