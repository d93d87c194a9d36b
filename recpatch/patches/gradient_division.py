"""Sum the ranks' gradients for data-parallel tables too, after `set_gradient_division(False)`."""

from typing import Any

import torch
from torchrec.distributed import comm_ops

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._tables import data_parallel_lookups


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for lookup in data_parallel_lookups(self):
        lookup.register_forward_hook(_undo_averaging)


def _undo_averaging(lookup: Any, inputs: Any, output: torch.Tensor) -> None:
    if not comm_ops.get_gradient_division() and output.requires_grad:
        world_size = lookup.process_group.size()
        output.register_hook(lambda gradient: gradient * world_size)


PATCH = Patch(
    fault=(
        "After `set_gradient_division(False)`, sharded tables sum the ranks' gradients, but "
        "data-parallel tables still average them. The plan then decides a table's step."
    ),
    fix="Data-parallel tables sum them too. Dense parameters are averaged as before.",
    example="the gradient of a data-parallel row to which each of 2 ranks gives 1",
    stock="1",
    right="2",
    hooks=tuple(Hook(f"{collection}.__init__", construct) for collection in (BAGS, SEQUENCES)),
)
