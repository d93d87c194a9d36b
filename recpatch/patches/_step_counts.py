"""Change the count of steps in one of FBGEMM's kernels, from which Adam corrects its bias."""

from typing import Any

# The backward pass that last counted. Only a kernel that counts no forward passes has it.
COUNTED_PASS = "_recpatch_counted_pass"


def add_steps(fbgemm_module: Any, steps: int) -> None:
    """Checkpoints hold the count on the device, and the update reads a copy on the CPU."""
    for name in ("iter", "iter_cpu"):
        if hasattr(fbgemm_module, name):
            count = getattr(fbgemm_module, name)
            count.add_(steps).clamp_(min=0)
