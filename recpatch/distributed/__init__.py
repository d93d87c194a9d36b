"""Process groups, collectives and the handling of failed ranks. Nothing here needs TorchRec."""
