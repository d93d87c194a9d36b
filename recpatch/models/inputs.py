"""From a batch and the rows that its ids looked up, to what a model takes."""

from functools import lru_cache
from typing import Any

import torch

from recpatch.data.batch import NO_ID, Batch
from recpatch.models.interface import ModelInputs, ModelSpec, Sequence


class SideBySide(dict[str, torch.Tensor]):
    """Vectors of one width that lie in one tensor, so that a model need not stack them."""

    def __init__(self, names: list[str], rows: torch.Tensor, width: int) -> None:
        super().__init__(zip(names, rows[:, :, :width].unbind(dim=1), strict=True))
        self.rows, self._views = rows, list(self.values())

    def is_untouched(self) -> bool:
        return list(map(id, self.values())) == list(map(id, self._views))


def make_inputs(spec: ModelSpec, batch: Batch, looked_up: dict[str, torch.Tensor]) -> ModelInputs:
    """A sequence, and the feature whose table it shares, come with a vector for each id.

    Other features come pooled. A model that has its own table gets its sequences as ids.
    """
    if isinstance(looked_up, SideBySide):
        return ModelInputs(looked_up, batch.numbers, is_filler=not batch.real_rows)
    unpooled = {name: sequence.max_length for name, sequence in spec.sequences.items()}
    unpooled |= dict.fromkeys(spec.unpooled, 1)
    embeddings, sequences = {}, {}
    for name, width in spec.embedding_dims.items():
        if name not in unpooled:
            embeddings[name] = looked_up[name][:, :width]
            continue
        values = batch.padded(name, unpooled[name])
        mask = values != NO_ID
        if name in looked_up:
            values = looked_up[name].new_zeros(*mask.shape, width)
            values.masked_scatter_(mask[:, :, None], looked_up[name][:, :width])
            embeddings[name] = values.sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        if name in spec.sequences:
            sequences[name] = Sequence(values, mask)
    return ModelInputs(embeddings, batch.numbers, sequences, is_filler=not batch.real_rows)


def are_alike(spec: ModelSpec) -> bool:
    """Whether every feature has one pooled vector a row, of one width."""
    return not spec.sequences and len(set(spec.embedding_dims.values())) == 1


def side_by_side(spec: ModelSpec, names: list[str], values: torch.Tensor) -> SideBySide:
    """Of [rows, all features' columns], where they are alike."""
    dims = spec.embedding_dims
    rows = values.unflatten(1, (len(names), -1))
    if names != list(dims):
        rows = _Reorder.apply(rows, [names.index(name) for name in dims])
    return SideBySide(list(dims), rows, dims[names[0]])


class _Reorder(torch.autograd.Function):
    """`index_select`, whose own backward pass would add where it only has to copy."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: list[int]) -> torch.Tensor:
        ctx.back = _on_device(tuple(map(order.index, range(len(order)))), rows.device)
        return rows.index_select(1, _on_device(tuple(order), rows.device))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.index_select(1, ctx.back), None


@lru_cache(maxsize=16)
def _on_device(indices: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(indices, device=device)
