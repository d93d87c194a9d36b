"""Allocate CPU memory with fewer page faults, which take much of a step in a virtual machine."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from recpatch.patches.internal import is_in_force

# The options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

# An allocation of this size or more gets a memory mapping of its own.
_LARGE_BYTES = 2**25
# The heap keeps up to this much freed memory.
_KEPT_BYTES = 2**28


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, for the rest of this process.

    By default it returns a step's tensors to the system, and the next step faults them in again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


class LargeTables(TorchFunctionMode):
    """Shard a model inside this context to put its large CPU tables on huge pages.

    It also skips a kernel's own random fill of such a table, which `init_fn` would overwrite.
    """

    def __init__(self) -> None:
        super().__init__()
        # By address. Holding the tensors keeps their addresses from being used again.
        self._filled_later: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.uniform_:
            tensor = args[0]
            if tensor.untyped_storage().data_ptr() in self._filled_later:
                return tensor
        elif func is torch.zeros and _is_large_kernel_buffer(args, kwargs):
            zeros = _zeros_on_huge_pages(args[0], kwargs["dtype"])
            if is_in_force("initial_values"):
                self._filled_later[zeros.data_ptr()] = zeros
            return zeros
        return func(*args, **kwargs)


def _is_large_kernel_buffer(args: Any, kwargs: dict[str, Any]) -> bool:
    """Recognize the call by which FBGEMM allocates: `torch.zeros(count, device=, dtype=)`."""
    if len(args) != 1 or not isinstance(args[0], int) or set(kwargs) != {"device", "dtype"}:
        return False
    return str(kwargs["device"]) == "cpu" and args[0] * kwargs["dtype"].itemsize >= _LARGE_BYTES


def _zeros_on_huge_pages(count: int, dtype: torch.dtype) -> torch.Tensor:
    pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # The system may have huge pages switched off.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)
