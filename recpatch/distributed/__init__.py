"""Process set-up, exchange between ranks, and the patched DistributedModelParallel."""
