"""`recpatch init`: write a commented config from a sample of some data."""

from recpatch.cli.init_config.config_text import starting_config

__all__ = ["starting_config"]
