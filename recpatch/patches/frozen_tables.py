"""Keep a table whose weight has `requires_grad=False` from training."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import BAGS, KERNELS, SEQUENCES, Hook, Original, Patch, warn_once
from recpatch.patches._tables import LocalShard, frozen_names, local_shards, table_modules


class _FreezableWeight(nn.Parameter):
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


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    for name in frozen_names(module):
        table = table_modules(self)[name]
        weight = _FreezableWeight(table.weight.data, requires_grad=False)
        vars(weight).update(vars(table.weight), weight=table.weight)
        table.weight = weight

        kernel = self.module_sharding_plan[name].compute_kernel
        if kernel in ("fused", "fused_uvm"):
            for shard in local_shards(self).get(name, ()):
                vars(shard.kernel).setdefault("_recpatch_freezable", []).append((shard, weight))
        elif kernel != "dense":
            warn_once(
                f"table {name!r} trains although it is frozen, because its kernel, {kernel}, "
                "caches rows; give it the dense, fused or fused_uvm kernel"
            )


def look_up(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    output = original(self, features, *args, **kwargs)
    freezable = vars(self).get("_recpatch_freezable", ())
    frozen = [shard for shard, weight in freezable if not weight.requires_grad]
    if frozen and output.requires_grad:
        output.register_hook(partial(_back_up_rows, self, frozen, features))
    return output


def _back_up_rows(
    kernel: Any, frozen: list[LocalShard], features: KeyedJaggedTensor, gradient: torch.Tensor
) -> None:
    """Copy the rows that the kernel is about to update, and put them back after the backward pass.

    Undoing the update works for any optimizer and any batch.
    """
    backups = vars(kernel).setdefault("_recpatch_backups", [])
    states = kernel.emb_module.split_optimizer_states()
    feature_offsets = [0, *accumulate(features.length_per_key())]
    for shard in frozen:
        if shard.table.local_rows == 0:
            continue
        # A table's features are next to each other in the kernel's input.
        first_feature = kernel._feature_table_map.index(shard.index)
        end_feature = first_feature + len(shard.table.feature_names)
        ids = features.values()[feature_offsets[first_feature] : feature_offsets[end_feature]]
        # An id that is out of range updates row 0.
        in_range = (ids >= 0) & (ids < shard.table.local_rows)
        rows = torch.where(in_range, ids, 0).long()

        tensors = [shard.weights]
        if states:  # Plain SGD keeps no state, and lists no tables.
            tensors.extend(states[shard.index])
        for tensor in tensors:
            backups.append((tensor.data, rows, tensor[rows]))
    Variable._execution_engine.queue_callback(partial(_restore_rows, backups))


def _restore_rows(backups: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> None:
    while backups:  # Newest first, in case one backward pass ran the kernel twice.
        tensor, rows, values = backups.pop()
        tensor[rows] = values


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
