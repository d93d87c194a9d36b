"""Example data for `recpatch data`."""
