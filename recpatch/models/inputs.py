"""Turn a batch and its looked-up embeddings into `ModelInputs`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn.functional import pad

from recpatch.config.layout import Layout, event_key, item_key
from recpatch.data.batch import NO_ID, Batch, FeatureGroup
from recpatch.models.interface import ModelInputs, ModelSpec, Sequence
from recpatch.models.jagged import JaggedEvents, JaggedInputs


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


def pad_sequence(values: torch.Tensor, lengths: torch.Tensor, max_length: int) -> Sequence:
    mask = torch.arange(max_length, device=lengths.device) < lengths[:, None]
    padded = values.new_zeros(*mask.shape, values.shape[1])
    return Sequence(padded.masked_scatter_(mask[:, :, None], values), mask)


class InputMaker:
    """Pools, pads and cuts the tables' padding off.

    `looked_up` has a vector for each id under the keys that read an unpooled table, and one for
    each row under the others. A model with its own table has no entries, and gets sequences of ids.
    """

    def __init__(self, layout: Layout, spec: ModelSpec) -> None:
        self._spec = spec
        self._jagged = layout.jagged
        self._item_readers = layout.item_readers
        unpooled = layout.unpooled_tables
        # For each feature that is pooled here and not by TorchRec: whether it takes the mean.
        self._takes_mean = {
            name: layout.table_owner(name).pooling_mode == "mean"
            for name in layout.sparse_features
            if layout.table_of(name) in unpooled
        }
        self._plain_ids = set(layout.single_id_features)

    def of_rows(
        self, batch: Batch, looked_up: dict[str, torch.Tensor], items: torch.Tensor | None = None
    ) -> ModelInputs:
        """`items` are the vectors of the step's items, if it has sampled negatives."""
        spec = self._spec
        is_filler = not batch.real_rows
        raw = raw_inputs(spec, batch)
        if isinstance(looked_up, PackedEmbeddings):
            return ModelInputs(looked_up, batch.numbers, is_filler=is_filler, raw=raw)
        if batch.items and items is not None:
            places = {n: batch.items.places_of(batch.feature(n)[0]) for n in self._item_readers}
            looked_up = looked_up | {n: items.index_select(0, at) for n, at in places.items()}

        embeddings, sequences, events = {}, {}, {}
        for name, width in spec.embedding_dims.items():
            if name in self._jagged:
                events[name] = self._events(name, batch, looked_up)
            elif name not in looked_up:
                if name in spec.sequences:
                    ids = batch.padded(name, spec.sequences[name].max_length)
                    sequences[name] = Sequence(ids, ids != NO_ID)
            elif name in spec.sequences:
                vectors, (_, lengths) = looked_up[name][:, :width], batch.feature(name)
                padded = pad_sequence(vectors, lengths, spec.sequences[name].max_length)
                sequences[name] = padded
                embeddings[name] = pool(padded.values, padded.mask.to(vectors.dtype), mean=True)
            elif name in self._takes_mean:
                vectors, (_, lengths) = looked_up[name][:, :width], batch.feature(name)
                embeddings[name] = self._pool(name, vectors, lengths, batch.weights_of(name))
            else:
                embeddings[name] = looked_up[name][:, :width]
        if events:
            return JaggedInputs(embeddings, batch.numbers, sequences, is_filler, raw, events)
        return ModelInputs(embeddings, batch.numbers, sequences, is_filler, raw)

    def of_items(self, batch: Batch, looked_up: dict[str, torch.Tensor]) -> ModelInputs:
        """Return this rank's part of the step's items, or one filler if it has none."""
        assert batch.items is not None
        assert self._spec.items is not None
        group = batch.items.features
        inputs = self._of_group(self._spec.items, group, item_key, batch, looked_up)
        if len(group.numbers):
            return inputs
        embeddings = {name: pad(values, (0, 0, 0, 1)) for name, values in inputs.embeddings.items()}
        numbers = inputs.numbers.new_zeros(1, inputs.numbers.shape[1])
        return ModelInputs(embeddings, numbers, is_filler=True)

    def _events(self, name: str, batch: Batch, looked_up: dict[str, torch.Tensor]) -> JaggedEvents:
        values, lengths = batch.feature(name)
        if name in looked_up:
            values = looked_up[name][:, : self._spec.embedding_dims[name]]
        group, features = batch.events.get(name), None
        if group and (spec := self._spec.sequences[name].events):
            carried = self._of_group(spec, group, partial(event_key, name), batch, looked_up)
            features = torch.cat([*carried.embeddings.values(), carried.numbers], dim=1)
        return JaggedEvents(values, lengths.long(), features, group.times if group else None)

    def _of_group(
        self,
        spec: ModelSpec,
        group: FeatureGroup,
        key_of: Callable[[str], str],
        batch: Batch,
        looked_up: dict[str, torch.Tensor],
    ) -> ModelInputs:
        embeddings = {}
        for name, width in spec.embedding_dims.items():
            vectors, weights = looked_up[key_of(name)][:, :width], batch.weights_of(key_of(name))
            embeddings[name] = self._pool(name, vectors, group.lengths[name], weights)
        return ModelInputs(embeddings, group.numbers)

    def _pool(
        self, name: str, vectors: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        if name in self._plain_ids and len(vectors) == len(lengths):  # No id is missing.
            return vectors
        return pool_jagged(vectors, lengths, weights, self._takes_mean[name])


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
    return not (spec.sequences or spec.items) and len(set(spec.embedding_dims.values())) == 1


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
