"""Memory that costs fewer page faults, which in a virtual machine take a good part of a step."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from recpatch.patches.internal import is_in_force

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2**25
_KEPT_BYTES = 2**28


def keep_freed_memory() -> None:
    """glibc would hand a step's tensors back to the system, to fault them in again the next."""
    if change := getattr(ctypes.CDLL(None), "mallopt", None):
        change(_MMAP_THRESHOLD, _LARGE_BYTES)
        change(_TRIM_THRESHOLD, _KEPT_BYTES)


class LargeTables(TorchFunctionMode):
    """For sharding: large CPU tables get huge pages, and only the initial values that will stay."""

    def __init__(self) -> None:
        super().__init__()
        self._mapped: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A kernel fills itself with random numbers, and then `init_fn`'s are copied over them.
        if func is torch.Tensor.uniform_ and args[0].untyped_storage().data_ptr() in self._mapped:
            return args[0]
        is_flat = func is torch.zeros and len(args) == 1 and isinstance(args[0], int)
        is_kernels = (
            is_flat and set(kwargs) == {"device", "dtype"} and str(kwargs["device"]) == "cpu"
        )
        if not is_kernels or (size := args[0] * kwargs["dtype"].itemsize) < _LARGE_BYTES:
            return func(*args, **kwargs)
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        zeros = torch.frombuffer(pages, dtype=kwargs["dtype"])
        if is_in_force("initial_values"):
            self._mapped[zeros.data_ptr()] = zeros
        return zeros
