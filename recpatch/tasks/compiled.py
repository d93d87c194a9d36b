"""`train.compile`: run the dense model's training passes through `torch.compile`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import on_cpu
from recpatch.errors import UserError
from recpatch.models.inputs import PackedEmbeddings
from recpatch.models.interface import ModelInputs
from recpatch.models.jagged import JaggedInputs
from recpatch.parallel.base import ParallelModule
from recpatch.parallel.global_rows import RowScope, TracedKey, current_scope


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
