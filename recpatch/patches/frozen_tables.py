"""Keep a table whose weight has `requires_grad=False` from training."""

import copy
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import BAGS, KERNELS, SEQUENCES, Hook, Original, Patch, warn_once
from recpatch.patches._row_backups import UNDOABLE_KERNELS, undo_update
from recpatch.patches._tables import frozen_names, holds_values, local_shards, table_modules


class FreezableWeight(nn.Parameter):
    """Shares a table's memory, but has its own `requires_grad`. Frozen, it shows no gradient."""

    # The parameter that TorchRec made for the table.
    weight: torch.Tensor

    @property
    def grad(self) -> torch.Tensor | None:
        # Only a dense kernel's table has a gradient. It is a slice of the kernel's one parameter.
        if not hasattr(self.weight, "_original_tensor"):
            return None
        gradient = self.weight.grad
        if self.requires_grad:
            return gradient
        if gradient is not None:
            gradient.zero_()  # Otherwise it would accumulate, and be applied on unfreezing.
        return None

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.weight.grad = gradient

    def __deepcopy__(self, memo: dict[int, Any]) -> "FreezableWeight":
        """A parameter's own method would drop `weight` and the other attributes."""
        copied = FreezableWeight(copy.deepcopy(self.data, memo), self.requires_grad)
        memo[id(self)] = copied
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    if not holds_values(self):
        return
    for name in frozen_names(module):
        table = table_modules(self)[name]
        weight = FreezableWeight(table.weight.data, requires_grad=False)
        vars(weight).update(vars(table.weight), weight=table.weight)
        table.weight = weight

        kernel = self.module_sharding_plan[name].compute_kernel
        if kernel in UNDOABLE_KERNELS:
            for shard in local_shards(self).get(name, ()):
                freezable = vars(shard.kernel).setdefault("_recpatch_freezable", [])
                freezable.append((shard.index, table))
        elif kernel != "dense":
            warn_once(
                f"table {name!r} trains although it is frozen, because its kernel, {kernel}, "
                "caches rows; give it the dense, fused or fused_uvm kernel"
            )


def frozen_table_indices(kernel: Any) -> list[int]:
    """Return the positions, among a fused kernel's tables, of those that are frozen now."""
    freezable = getattr(kernel, "_recpatch_freezable", ())
    return [index for index, table in freezable if not table.weight.requires_grad]


def look_up(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    output = original(self, features, *args, **kwargs)
    frozen = frozen_table_indices(self)
    if frozen and output.requires_grad:
        output.register_hook(lambda gradient: undo_update(self, frozen, features))
    return output


PATCH = Patch(
    fault="A table whose weight has `requires_grad=False` is trained anyway.",
    fix=(
        "A table that is frozen when it is sharded gives the dense optimizer no gradient. Rows "
        "that a fused kernel updates are restored, along with their optimizer state. Its "
        "`requires_grad` can be switched on and off from then on."
    ),
    example="a frozen row that holds 3, after a backward pass with fused SGD at 0.1",
    stock="2.9",
    right="3",
    hooks=(
        Hook(f"{BAGS}.__init__", construct),
        Hook(f"{SEQUENCES}.__init__", construct),
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", look_up),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", look_up),
    ),
)
