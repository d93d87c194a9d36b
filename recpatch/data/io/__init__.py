"""Data files of any ordinary form, as Arrow columns. Nothing here imports torch."""
