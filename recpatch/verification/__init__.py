"""Hold sharded tables against plain PyTorch, on the rows that some batches touch."""
