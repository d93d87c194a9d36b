"""Task types, and the heads that turn a model's outputs into losses, metrics and predictions."""
