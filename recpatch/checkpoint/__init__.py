"""Checkpoints that are keyed by table, row and raw id, and so fit any ranks and any plan."""
