"""Train a config, resume it, or start it from an older run."""
