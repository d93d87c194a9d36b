"""Use a trained run: evaluate, predict, export a bundle and write vectors."""
