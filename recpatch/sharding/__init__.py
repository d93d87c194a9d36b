"""From a config to a sharded TorchRec model: tables, the plan, optimizers and the pipeline."""
