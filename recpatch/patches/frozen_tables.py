from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torchrec import KeyedJaggedTensor

from recpatch.patches._record import Hook, Original, Patch, warn_once
from recpatch.patches._tables import LocalShard, frozen_names, local_shards, table_modules
from recpatch.patches._targets import BAGS, KERNELS, SEQUENCES


class _Switchable(nn.Parameter):
    """A table's memory, with a `requires_grad` of its own. While that is off it has no gradient."""

    weight: torch.Tensor

    @property
    def grad(self) -> torch.Tensor | None:
        gradient = self.weight.grad if hasattr(self.weight, "_original_tensor") else None
        if gradient is not None and not self.requires_grad:
            gradient.zero_()  # Or it would pile up, and hit the table once that thaws.
        return gradient if self.requires_grad else None

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.weight.grad = gradient


def construct(original: Original, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(self, module, *args, **kwargs)
    for name in frozen_names(module):
        table = table_modules(self)[name]
        switch = _Switchable(table.weight.data, requires_grad=False)
        vars(switch).update(vars(table.weight), weight=table.weight)
        table.weight = switch
        kernel = self.module_sharding_plan[name].compute_kernel
        if kernel not in ("dense", "fused", "fused_uvm"):
            warn_once(f"table {name!r} trains although it is frozen: its kernel, {kernel}, caches")
        elif kernel != "dense":
            for shard in local_shards(self).get(name, ()):
                vars(shard.kernel).setdefault("_recpatch_frozen", []).append((shard, switch))


def look_up(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    output = original(self, features, *args, **kwargs)
    frozen = [s for s, switch in vars(self).get("_recpatch_frozen", ()) if not switch.requires_grad]
    if frozen and output.requires_grad:
        output.register_hook(partial(_save_rows, self, frozen, features))
    return output


def _save_rows(kernel: Any, frozen: list[LocalShard], features: KeyedJaggedTensor, _: Any) -> None:
    """Runs just before the kernel updates. Undoing that works for any optimizer and any batch."""
    saved = vars(kernel).setdefault("_recpatch_saved", [])
    states, starts = (
        kernel.emb_module.split_optimizer_states(),
        [0, *accumulate(features.length_per_key())],
    )
    for shard in (shard for shard in frozen if shard.table.local_rows):
        first = kernel._feature_table_map.index(shard.index)
        ids = features.values()[starts[first] : starts[first + len(shard.table.feature_names)]]
        rows = ids.where((ids >= 0) & (ids < shard.table.local_rows), 0).long()
        for tensor in (shard.weights, *(states[shard.index] if states else ())):
            saved.append((tensor.data, rows, tensor[rows]))
    Variable._execution_engine.queue_callback(partial(_restore, saved))


def _restore(saved: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> None:
    while saved:  # Last first, in case one backward pass ran the kernel twice.
        tensor, rows, values = saved.pop()
        tensor[rows] = values


PATCH = Patch(
    fault="A table whose weight has `requires_grad=False` is trained all the same.",
    fix=(
        "A table that is frozen when it is sharded shows the dense optimizer no gradient, and the "
        "rows that a fused kernel updates are put back, with their optimizer state. Its "
        "`requires_grad` can be switched on and off from then on."
    ),
    example="a frozen row that holds 3, after a backward pass with fused SGD at 0.1",
    stock="2.9",
    right="3",
    hooks=(
        *(Hook(f"{kind}.__init__", construct) for kind in (BAGS, SEQUENCES)),
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", look_up),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", look_up),
    ),
)
