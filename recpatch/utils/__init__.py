"""Helpers for finding and writing files, formatting terminal output and ending a command."""
