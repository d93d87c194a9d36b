"""Turn a batch and its looked-up embeddings into `ModelInputs`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from recpatch.data.batch import NO_ID, Batch
from recpatch.models.interface import ModelInputs, ModelSpec, Sequence


class PackedEmbeddings(dict[str, torch.Tensor]):
    """Embeddings that are views of one [rows, features, padded width] tensor.

    A model that would stack them can take that tensor instead.
    """

    def __init__(self, names: list[str], packed: torch.Tensor, width: int) -> None:
        super().__init__(zip(names, packed[:, :, :width].unbind(dim=1), strict=True))
        self.packed = packed
        self._views = list(self.values())

    def is_unchanged(self) -> bool:
        return list(map(id, self.values())) == list(map(id, self._views))


def pool(
    vectors: torch.Tensor,
    weights: torch.Tensor,
    mean: bool,
    sum_by_row: Callable[[torch.Tensor], torch.Tensor] = lambda padded: padded.sum(dim=1),
) -> torch.Tensor:
    """Return each row's weighted sum or mean. A row whose weights add up to 0 has a mean of 0.

    `vectors` are [rows, ids, width] and `weights` [rows, ids], with a weight of 0 for padding.
    For another layout, pass the `sum_by_row` that fits it.
    """
    weights = weights.unsqueeze(-1)
    sums = sum_by_row(vectors * weights)
    if not mean:
        return sums
    total_weights = sum_by_row(weights)
    return sums / total_weights.masked_fill(total_weights == 0, torch.inf)


def pool_jagged(
    vectors: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None, mean: bool
) -> torch.Tensor:
    """Like `pool`, for the vectors of all rows one after another. `lengths` counts each row's."""
    row_of_each_id = torch.repeat_interleave(lengths, output_size=len(vectors))

    def sum_by_row(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(lengths), values.shape[1]).index_add(0, row_of_each_id, values)

    return pool(
        vectors, vectors.new_ones(len(vectors)) if weights is None else weights, mean, sum_by_row
    )


def make_inputs(spec: ModelSpec, batch: Batch, looked_up: dict[str, torch.Tensor]) -> ModelInputs:
    """Pad the sequences, and cut the tables' padding off.

    In `looked_up`, the features of a table that a sequence reads have one vector for each id, and
    the others are pooled. A model with its own table has no entries, and gets sequences of ids.
    """
    is_filler = not batch.real_rows
    raw = raw_inputs(spec, batch)
    if isinstance(looked_up, PackedEmbeddings):
        return ModelInputs(looked_up, batch.numbers, is_filler=is_filler, raw=raw)
    max_lengths = {name: sequence.max_length for name, sequence in spec.sequences.items()}
    max_lengths |= dict.fromkeys(spec.unpooled, 1)
    embeddings, sequences = {}, {}
    for name, width in spec.embedding_dims.items():
        if name not in max_lengths:
            embeddings[name] = looked_up[name][:, :width]
            continue
        values = batch.padded(name, max_lengths[name])
        mask = values != NO_ID
        if name in looked_up:
            values = looked_up[name].new_zeros(*mask.shape, width)
            values.masked_scatter_(mask[:, :, None], looked_up[name][:, :width])
            embeddings[name] = pool(values, mask.to(values.dtype), mean=True)
        if name in spec.sequences:
            sequences[name] = Sequence(values, mask)
    return ModelInputs(embeddings, batch.numbers, sequences, is_filler, raw)


def raw_inputs(spec: ModelSpec, batch: Batch) -> dict[str, torch.Tensor]:
    """Return each of the model's raw columns in its own type."""
    if batch.raw is None:
        return {}
    columns = zip(spec.raw_columns.items(), batch.raw.T.contiguous(), strict=True)
    return {
        name: values if kind == "id" else values.view(torch.float64)
        for (name, kind), values in columns
    }


def can_pack(spec: ModelSpec) -> bool:
    """Whether every feature has one pooled vector a row, and all have the same width."""
    return not spec.sequences and len(set(spec.embedding_dims.values())) == 1


def pack_embeddings(spec: ModelSpec, names: list[str], values: torch.Tensor) -> PackedEmbeddings:
    """`values` are the embeddings of `names`, concatenated along the columns."""
    dims = spec.embedding_dims
    packed = values.unflatten(1, (len(names), -1))
    if names != list(dims):
        packed = _PermuteFeatures.apply(packed, [names.index(name) for name in dims])
    return PackedEmbeddings(list(dims), packed, dims[names[0]])


class _PermuteFeatures(torch.autograd.Function):
    """`index_select`, whose own backward pass would add where it only has to copy."""

    @staticmethod
    def forward(ctx: Any, packed: torch.Tensor, order: list[int]) -> torch.Tensor:
        ctx.inverse = _index_tensor(tuple(map(order.index, range(len(order)))), packed.device)
        return packed.index_select(1, _index_tensor(tuple(order), packed.device))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.index_select(1, ctx.inverse), None


@lru_cache(maxsize=16)
def _index_tensor(indices: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(indices, device=device)
