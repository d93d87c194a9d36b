"""Files, terminal text and exit codes."""
