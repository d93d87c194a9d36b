"""Tables and their plan, optimizers, the training loop, evaluation, prediction and export."""
