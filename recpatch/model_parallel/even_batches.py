"""Let ranks with different numbers of batches finish together."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recpatch.distributed.collectives import stack_over_ranks
from recpatch.distributed.groups import Group, group_size, members, on_cpu

T = TypeVar("T")
_DONE: Any = object()
_EXHAUSTED, _HAS_BATCH, _FAILED = range(3)


def even_batches(
    batches: Iterable[T], group: Group = None, *, filler: T | None = None
) -> Iterator[T]:
    """Yield this rank's batches, and then batches without rows until every rank has run out.

    Those have the structure of the rank's last batch, with every tensor and jagged tensor cut to
    no rows. Pass `filler` to use a batch of your own instead.
    """
    if group_size(group) == 1:
        yield from batches
        return
    ranks, group = members(group), on_cpu(group)
    remaining, last, is_first = iter(batches), _DONE, True
    while True:
        try:
            batch = next(remaining, _DONE)
        except Exception:
            stack_over_ranks(torch.tensor([_FAILED]), group)
            raise
        state = _EXHAUSTED if batch is _DONE else _HAS_BATCH
        states = stack_over_ranks(torch.tensor([state]), group).flatten().tolist()
        if _FAILED in states:
            raise RuntimeError(f"rank {ranks[states.index(_FAILED)]} failed to load its next batch")
        if _HAS_BATCH not in states:
            return
        if is_first and _EXHAUSTED in states:
            # A rank that never had a batch must be shown what one looks like.
            shown = [filler if batch is _DONE or filler is not None else without_rows(batch)]
            dist.broadcast_object_list(shown, ranks[states.index(_HAS_BATCH)], group)
            last = shown[0]
        is_first = False
        if batch is not _DONE:
            yield (last := batch)
        else:
            yield without_rows(last) if filler is None else filler


def without_rows(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value[:0].clone() if value.dim() else value
    if isinstance(value, np.ndarray):
        return value[:0].copy() if value.ndim else value
    if isinstance(value, list) and all(
        isinstance(item, str | bytes | int | float) for item in value
    ):
        return []  # What a DataLoader makes of a column of text.
    if hasattr(value, "batch_dims"):  # A TensorDict.
        return value[:0] if value.batch_dims else value.apply(without_rows)
    if isinstance(value, KeyedJaggedTensor):
        return _features_without_rows(value)
    if isinstance(value, JaggedTensor):
        parts = value.values(), value.weights_or_none(), value.lengths()
        return JaggedTensor(*without_rows(parts))
    if isinstance(value, KeyedTensor):
        return KeyedTensor(value.keys(), value.length_per_key(), without_rows(value.values()))
    if isinstance(value, Mapping):
        emptied = copy.copy(value) if isinstance(value, dict) else {}
        emptied.update({key: without_rows(item) for key, item in value.items()})
        return emptied
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(without_rows, value))
    if isinstance(value, list | tuple):
        return type(value)(map(without_rows, value))
    return _object_without_rows(value)


def _features_without_rows(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    variable = {}
    if features.variable_stride_per_key():
        inverse = features.inverse_indices_or_none()
        variable = {
            "stride_per_key_per_rank": [[0]] * len(features.keys()),
            "inverse_indices": inverse and (inverse[0], inverse[1][:, :0].clone()),
        }
    parts = features.values(), features.weights_or_none(), features.lengths()
    return KeyedJaggedTensor(features.keys(), *without_rows(parts), **variable)


def _object_without_rows(value: Any) -> Any:
    """A dataclass, frozen or with slots too, or any other object that holds tensors."""
    if isinstance(value, type) or callable(value):
        return value
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", {})
    if (emptied := copy.copy(value)) is not value:
        for name in names:
            object.__setattr__(emptied, name, without_rows(getattr(value, name)))
    return emptied
