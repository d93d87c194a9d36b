"""Have a fused Adam or LAMB count its updates, and not its forward passes."""

from functools import partial
from typing import Any

import torch
from torchrec import KeyedJaggedTensor

from recpatch.patches._accumulation import is_accumulating
from recpatch.patches._deferred_lookups import deferred_lookups
from recpatch.patches._record import KERNELS, Hook, Original, Patch
from recpatch.patches._step_counts import COUNTED_PASS, add_steps

_WITH_BIAS_CORRECTION = {"ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB"}


def look_up(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    output = original(self, features, *args, **kwargs)
    module = self.emb_module
    if module.optimizer.name not in _WITH_BIAS_CORRECTION:
        return output
    if torch.compiler.is_compiling():
        # A hook would break the graph, so here a pass that takes a gradient counts as a step.
        if not output.requires_grad:
            add_steps(module, -1)
        return output
    # The kernel has kept the number for its update. The count rises only if that is made.
    add_steps(module, -1)
    vars(module).setdefault(COUNTED_PASS, None)
    if output.requires_grad:
        output.register_hook(partial(_count_step, self))
    return output


def _count_step(kernel: Any, gradient: torch.Tensor) -> None:
    module = kernel.emb_module
    deferred = deferred_lookups(module)
    if is_accumulating(kernel) and not (deferred and deferred.is_replaying):
        return  # This update is undone, and made later along with others.
    this_pass = torch._C._current_graph_task_id()
    if vars(module)[COUNTED_PASS] != this_pass:
        vars(module)[COUNTED_PASS] = this_pass
        add_steps(module, 1)


PATCH = Patch(
    fault=(
        "A fused Adam or LAMB counts every forward pass as a step, in evaluation too. So its bias "
        "correction depends on how often the model is evaluated, and differs from that of a "
        "data-parallel table."
    ),
    fix="A step is a backward pass that updates the table.",
    example="Adam's step number in the second update, with three batches evaluated before it",
    stock="5",
    right="2",
    hooks=(
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", look_up, layer=1),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", look_up, layer=1),
    ),
)
