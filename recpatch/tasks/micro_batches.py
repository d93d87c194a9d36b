"""Run the dense part of a step on a few rows at a time, and keep only the sum of the gradients."""

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import nn

from recpatch.data.batch import Batch
from recpatch.models.interface import ModelInputs
from recpatch.models.jagged import Events

# Takes some rows, and returns the sum of their losses and each task's detached output.
DenseStep = Callable[[ModelInputs, Batch], tuple[torch.Tensor, dict[str, torch.Tensor]]]
# An input that takes a gradient, a part of it, and a leaf with that part's values.
_Leaf = tuple[torch.Tensor, slice, torch.Tensor]


def run_in_micro_batches(
    module: nn.Module, step: DenseStep, inputs: ModelInputs, batch: Batch, size: int
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Return what `step` would for the whole batch. `module` has the parameters that it uses.

    Each micro-batch runs backward at once, which frees its activations. It does so on stand-ins
    for the parameters and the embeddings, so DDP and the tables see a single backward pass.
    """

    def forward_and_backward(
        part_inputs: ModelInputs, part: Batch
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        loss_sum, task_outputs = step(part_inputs, part)
        # While the stand-ins are in place, since activation checkpointing runs layers again.
        loss_sum.backward()
        return loss_sum.detach(), task_outputs

    wrapper = _Calls(module, forward_and_backward)
    parameters: dict[str, torch.Tensor] = {
        name: p for name, p in wrapper.named_parameters() if p.requires_grad
    }
    stand_ins = {name: p.detach().requires_grad_() for name, p in parameters.items()}
    # Each tensor of `inputs` that takes a gradient, with the gradient so far.
    input_gradients: dict[torch.Tensor, torch.Tensor] = {}
    losses, outputs = [], []
    count = math.ceil(batch.global_rows / size)
    for index in range(count):
        part = batch.micro_batch(index, count)
        first = part.rows_by_rank[batch.rank].start - batch.rows_by_rank[batch.rank].start
        rows = slice(first, first + part.real_rows) if part.real_rows else slice(0, 1)
        leaves: list[_Leaf] = []
        part_inputs = replace(_rows_of(inputs, rows, leaves), is_filler=not part.real_rows)
        loss_sum, task_outputs = torch.func.functional_call(wrapper, stand_ins, (part_inputs, part))
        losses.append(loss_sum)
        outputs.append(task_outputs)
        for whole, span, leaf in leaves:
            if whole not in input_gradients:
                input_gradients[whole] = torch.zeros_like(whole)
            if leaf.grad is not None:
                input_gradients[whole][span] += leaf.grad

    gradients = {parameters[n]: s.grad for n, s in stand_ins.items() if s.grad is not None}
    gradients |= input_gradients
    loss_sum = _WithGradients.apply(torch.stack(losses).sum(), list(gradients.values()), *gradients)
    return loss_sum, {task: torch.cat([part[task] for part in outputs]) for task in outputs[0]}


class _Calls(nn.Module):
    """Lets `functional_call` swap a module's parameters for the time of any function."""

    def __init__(self, module: nn.Module, function: DenseStep) -> None:
        super().__init__()
        self.module = module
        self.forward = function


def _rows_of(value: Any, rows: slice, leaves: list[_Leaf]) -> Any:
    """Cut every tensor down to `rows`. Those that take a gradient become leaves, and are listed."""
    if isinstance(value, torch.Tensor):
        part = value.detach()[rows]
        if value.requires_grad:
            leaves.append((value, rows, part.requires_grad_()))
            return part.clone()  # The model may change it in place.
        return part
    if isinstance(value, dict):
        return {key: _rows_of(item, rows, leaves) for key, item in value.items()}
    if isinstance(value, Events):
        of_events = _rows_of(vars(value), value.span_of(rows), leaves)
        return Events(**of_events | {"lengths": value.lengths[rows]})
    if is_dataclass(value) and not isinstance(value, type):
        parts = {f.name: _rows_of(getattr(value, f.name), rows, leaves) for f in fields(value)}
        return replace(value, **parts)
    return value


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to some tensors are known already."""

    @staticmethod
    def forward(
        ctx: Any, value: torch.Tensor, gradients: list[torch.Tensor], *tensors: torch.Tensor
    ) -> torch.Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(gradient.mul_(scale) for gradient in ctx.gradients)
