"""`recpatch serve`: a bundle over HTTP. It needs the `serve` extra, and no TorchRec."""
