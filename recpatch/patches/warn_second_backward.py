"""Warn when a backward pass reaches a data-parallel table that DDP no longer averages."""

from functools import partial
from typing import Any

import torch

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch, warn_once
from recpatch.patches._replica_optimizer import ReplicatedLookup
from recpatch.patches._tables import data_parallel_lookups


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for lookup in data_parallel_lookups(self):
        if lookup.process_group.size() > 1:
            lookup.register_forward_hook(_watch_backward)


def _watch_backward(lookup: Any, inputs: Any, output: torch.Tensor) -> None:
    if torch.compiler.is_compiling() or isinstance(lookup, ReplicatedLookup):
        return
    if output.requires_grad and lookup.require_backward_grad_sync:
        lookup._recpatch_averaged_pass = None
        output.register_hook(partial(_on_backward, lookup))


def _on_backward(lookup: Any, gradient: torch.Tensor) -> None:
    this_pass = torch._C._current_graph_task_id()
    if lookup._recpatch_averaged_pass is None:
        lookup._recpatch_averaged_pass = this_pass
    elif lookup._recpatch_averaged_pass != this_pass:
        warn_once(
            "DDP averages only the first backward pass after a forward pass, so the ranks' copies "
            "of data-parallel tables and dense parameters now differ; add the losses up and call "
            "backward once"
        )


PATCH = Patch(
    fault=(
        "DDP does not average a second backward pass through one forward pass, so the ranks' "
        "copies of a data-parallel table differ for good."
    ),
    fix=(
        "A warning says to add the losses up. Under `data_parallel_optimizer` every pass is "
        "averaged for such a table, though still not for dense parameters."
    ),
    example="two backward passes through one lookup of a data-parallel table",
    stock="silence",
    right="a warning",
    hooks=tuple(Hook(f"{collection}.__init__", construct) for collection in (BAGS, SEQUENCES)),
)
