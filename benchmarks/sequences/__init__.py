"""Benchmarks of the sampled softmax: `python -m benchmarks.sequences --help`."""
