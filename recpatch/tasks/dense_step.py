"""Two ways to run the dense part of a training step: in micro-batches, and compiled."""

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import nn

from recpatch.data.batch import Batch
from recpatch.distributed.exchange import sum_over_ranks
from recpatch.distributed.groups import on_cpu
from recpatch.errors import UserError
from recpatch.install.matched_sets import release
from recpatch.models.inputs import PackedEmbeddings
from recpatch.models.interface import ModelInputs
from recpatch.models.jagged import JaggedEvents, JaggedInputs
from recpatch.parallel.base import ParallelModule
from recpatch.parallel.global_rows import RowScope, TracedKey, current_scope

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
    if isinstance(value, JaggedEvents):
        of_events = _rows_of(vars(value), value.span_of(rows), leaves)
        return JaggedEvents(**of_events | {"lengths": value.lengths[rows]})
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


def can_compile() -> bool:
    """Earlier releases cannot trace a `RowScope`."""
    return release(torch.__version__) >= (2, 13)


class Compiled:
    """A function of `ModelInputs`, compiled once for their usual number of rows.

    Args:
        function: Is called inside a `RowScope`.
        rows_vary: Whether each call has another number of rows, as a step's items do.
    """

    def __init__(self, function: Callable[[ModelInputs], Any], rows_vary: bool = False) -> None:
        def traced(inputs: ModelInputs, packed: torch.Tensor | None) -> Any:
            if packed is not None:  # One input, and so one gradient, for all features.
                vectors = packed[:, :, : self._width].unbind(dim=1)
                inputs = replace(inputs, embeddings=dict(zip(self._names, vectors, strict=True)))
            return function(inputs)

        # Graphs are cached by code object, and only a few for each: too few for many runs.
        traced.__code__ = traced.__code__.replace()
        self._eager = function
        self._compiled = torch.compile(traced, dynamic=False)
        self._rows_vary = rows_vary
        self._names: list[str] = []
        self._width = 0

    def __call__(self, inputs: ModelInputs) -> Any:
        scope = current_scope()
        assert scope is not None
        assert isinstance(scope.key, int)
        varying = _tensors_of_events(inputs)
        if self._rows_vary:
            varying += [*inputs.embeddings.values(), inputs.numbers, scope.ids]
        if _is_too_small_on_any_rank(scope, varying):
            return self._eager(inputs)
        for tensor in varying:
            torch._dynamo.mark_dynamic(tensor, 0)  # noqa: SLF001

        packed = None
        if isinstance(inputs.embeddings, PackedEmbeddings):
            packed = inputs.embeddings.packed
            self._names = list(inputs.embeddings)
            self._width = inputs.embeddings[self._names[0]].shape[1]
            inputs = replace(inputs, embeddings={})
        key = scope.key
        scope.key = TracedKey(torch.tensor(key, device="cpu"))
        try:
            return self._compiled(inputs, packed)
        except torch._dynamo.exc.TorchDynamoException as error:  # noqa: SLF001
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"train.compile: torch cannot compile the model: {cause}") from error
        finally:
            scope.key = key


def keep_parallel_layers_eager(model: torch.nn.Module) -> None:
    """What they exchange has other sizes at each step, so they run between two graphs."""
    for layer in model.modules():
        if isinstance(layer, ParallelModule):
            layer.forward = torch.compiler.disable(layer.forward)


def _is_too_small_on_any_rank(scope: RowScope, varying: list[torch.Tensor]) -> bool:
    """torch would compile anew for a filler, or a size of 0 or 1. Every rank must call this.

    All must decide alike, since a graph changes the order of batch norm's and DDP's collectives.
    """
    assert scope.rows_by_rank is not None
    if not all(scope.rows_by_rank):
        return True
    is_too_small = any(len(tensor) < 2 for tensor in varying)
    if not varying or scope.group.size == 1:
        return is_too_small
    return bool(sum_over_ranks(torch.tensor([int(is_too_small)]), on_cpu(scope.group.group)))


def _tensors_of_events(inputs: ModelInputs) -> list[torch.Tensor]:
    if not isinstance(inputs, JaggedInputs):
        return []
    tensors = (t for e in inputs.events.values() for t in (e.values, e.features, e.times))
    return [tensor for tensor in tensors if tensor is not None]
