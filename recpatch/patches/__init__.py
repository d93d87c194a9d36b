"""Fixes to TorchRec, one file each. Files that start with an underscore are their machinery."""

from recpatch.patches._record import PatchWarning
from recpatch.patches._registry import apply, revert, status

__all__ = ["PatchWarning", "apply", "revert", "status"]
