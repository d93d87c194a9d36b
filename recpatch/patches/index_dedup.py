"""Run sequence tables with `use_index_dedup=True` on a CPU."""

from typing import Any

import torch

from recpatch.patches._record import SEQUENCES, ZCH_ID_MAPS, Hook, Original, Patch


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self._use_index_dedup and torch.device(self._device or "cpu").type == "cpu":
        self._use_index_dedup = torch._C._dispatch_has_kernel_for_dispatch_key(
            "fbgemm::jagged_unique_indices", "CPU"
        )


PATCH = Patch(
    fault="`use_index_dedup=True` needs an operator that FBGEMM has only for GPUs.",
    fix="On a CPU, repeated ids are sent as they are, which gives the same vectors.",
    example="a lookup on a CPU with `use_index_dedup=True`",
    stock="a crash",
    right="no error",
    hooks=tuple(Hook(f"{module}.__init__", construct) for module in (SEQUENCES, ZCH_ID_MAPS)),
)
