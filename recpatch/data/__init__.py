"""Files -> Arrow -> encoded features -> Batch."""
