"""Tables and their plan, optimizers, the training loop and evaluation."""
