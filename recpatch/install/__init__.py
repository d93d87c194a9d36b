"""Which torch, TorchRec and FBGEMM belong together. Needs the standard library alone."""
