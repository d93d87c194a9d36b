"""The config's schema and loading. Nothing here imports torch, so mistakes show at once."""
