"""Warn when fused tables are updated twice between two optimizer steps."""

from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchrec import KeyedJaggedTensor

from recpatch.patches._accumulation import is_accumulating
from recpatch.patches._record import BAGS, KERNELS, SEQUENCES, Hook, Original, Patch, warn_once
from recpatch.patches._replica_optimizer import ReplicatedLookup
from recpatch.patches._tables import data_parallel_lookups
from recpatch.patches.frozen_tables import frozen_table_indices


class _StepCounter:
    """Counts the steps of all optimizers, since a pipeline need not step the fused one."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)

    def _count(self, *_: Any) -> None:
        self.steps += 1


_step_counter = cache(_StepCounter)


def look_up(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    output = original(self, features, *args, **kwargs)
    if not torch.compiler.is_compiling() and output.requires_grad:
        output.register_hook(partial(_on_backward, self))
    return output


def _on_backward(kernel: Any, gradient: torch.Tensor) -> None:
    frozen = frozen_table_indices(kernel)
    if len(frozen) < len(kernel._config.embedding_tables):
        _note_update(kernel)


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for lookup in data_parallel_lookups(self):
        if isinstance(lookup, ReplicatedLookup):
            lookup.register_forward_hook(_watch_replicas)


def _watch_replicas(lookup: Any, inputs: Any, output: torch.Tensor) -> None:
    if torch.compiler.is_compiling() or not lookup.require_backward_grad_sync:
        return
    if output.requires_grad and any(own._weight.requires_grad for own in lookup.optimizers):
        output.register_hook(lambda gradient: _note_update(lookup))


def _note_update(owner: Any) -> None:
    """`owner` is a fused kernel, or the lookup of tables under `data_parallel_optimizer`."""
    if is_accumulating(owner):
        return
    steps, this_pass = _step_counter().steps, torch._C._current_graph_task_id()
    last_steps, last_pass = vars(owner).get("_recpatch_last_update", (None, None))
    owner._recpatch_last_update = steps, this_pass
    if last_steps == steps and last_pass != this_pass:
        warn_once(
            "fused tables are updated in every backward pass, and two have run without an "
            "optimizer step between them; to accumulate gradients, run all micro-batches but the "
            "last under recpatch.no_sync(model). If each is meant as a step, call "
            "model.fused_optimizer.step() after it"
        )


PATCH = Patch(
    fault=(
        "A loop that accumulates gradients the usual way steps its dense parameters once, and its "
        "fused tables at each micro-batch."
    ),
    fix="A warning names `recpatch.no_sync`.",
    example="two backward passes without an optimizer step between them",
    stock="silence",
    right="a warning",
    hooks=(
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", look_up),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", look_up),
        # Outside data_parallel_optimizer, whose tables count too.
        Hook(f"{BAGS}.__init__", construct, layer=-2),
        Hook(f"{SEQUENCES}.__init__", construct, layer=-2),
    ),
)
