"""Check and install matching releases of torch, TorchRec and FBGEMM.

This package must run with the standard library alone.
"""
