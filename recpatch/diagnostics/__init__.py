"""Checks of a config: `recpatch check`, `recpatch verify`, and warnings before a run."""
