"""What an optimizer remembers of one parameter, in one form whichever optimizer and plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

from recpatch.checkpoint.reader import IndexMaps, TensorReader
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.checkpoint.shards import Shard, ShardedView

_ROWS_AT_A_TIME = 2**18


@dataclass
class OptimizerState:
    # Optimizers of one family can take over each other's state.
    family: str
    shape: tuple[int, ...]
    tensors: dict[str, ShardedView]
    # For a state with one value a row and column shard, the columns at which the shards meet.
    bounds: dict[str, list[int]] = field(default_factory=dict)
    # The entries of a torch optimizer, which has none before its first step, and how to add one.
    entries: dict[str, Any] = field(default_factory=dict)
    create: Callable[[str, tuple[int, ...] | None, torch.dtype], ShardedView] | None = None

    def describe(self, key: str, tensors: dict[str, ShardedView]) -> dict[str, Any]:
        """Its facts. Its tensors are added to `tensors`."""
        tensors |= {f"optimizer.{key}.{name}": spread for name, spread in self.tensors.items()}
        others = {name: value for name, value in self.entries.items() if name not in self.tensors}
        return {
            "family": self.family,
            "shape": self.shape,
            "tensors": list(self.tensors),
            "bounds": self.bounds,
            "others": pack(others, f"optimizer.{key}", tensors),
        }

    def restore(self, source: TensorReader, key: str, origins: IndexMaps) -> Iterator[str]:
        """From what is saved for `key`. Yields how it was converted, if it had to be."""
        saved = source.metadata.get("optimizer", {}).get(key)
        if saved is None or saved["family"] != self.family:
            if saved is None and "optimizer" in source.metadata and self.family != "sgd":
                yield "was not saved, and so is not loaded"
            elif saved:
                yield f"is that of {saved['family']}, so {self.family} starts afresh"
            return
        if not saved["tensors"]:  # It had not taken a step yet.
            self._forget()
        self.entries.update(unpack(saved["others"], source))
        for name in saved["tensors"]:
            stored = f"optimizer.{key}.{name}"
            is_like_parameter = list(source.shapes[stored]) == saved["shape"]
            by_row = is_like_parameter or name in saved["bounds"]
            if name not in self.tensors and self.create:
                shape = None if by_row else source.shapes[stored]
                self.tensors[name] = self.create(name, shape, source.dtypes[stored])
            if name not in self.tensors:
                continue
            old, new = saved["bounds"].get(name), self.bounds.get(name)
            for piece in self.tensors[name].pieces:
                if old == new:
                    source.fill(stored, piece, origins if by_row else None)
                else:
                    every = list(range(self.shape[1] + 1))
                    _average_columns(source, stored, piece, origins, old or every, new or every)
            if old != new:
                yield f"had {_sums(old)} and now has {_sums(new)}, averaged over the same columns"

    def _forget(self) -> None:
        for piece in (piece for spread in self.tensors.values() for piece in spread.pieces):
            piece.values.zero_()


def _average_columns(
    source: TensorReader,
    key: str,
    piece: Shard,
    origins: IndexMaps,
    old: list[int],
    new: list[int],
) -> None:
    """Each new value is the mean, over its columns, of the old values that covered them."""
    shares = torch.tensor(
        [
            [
                max(0, min(end, stop) - max(begin, start)) / (stop - start)
                for begin, end in pairwise(old)
            ]
            for start, stop in pairwise(new)
        ]
    )[piece.offsets[1] :][: piece.values.shape[1]]
    for first in range(0, len(piece.values), _ROWS_AT_A_TIME):
        rows = piece.values[first : first + _ROWS_AT_A_TIME]
        saved = torch.zeros(len(rows), len(old) - 1)
        source.fill(key, Shard((piece.offsets[0] + first, 0), saved), origins)
        rows.copy_(saved @ shares.T)


def _sums(bounds: list[int] | None) -> str:
    if bounds is None:
        return "a value for each weight"
    return "one value a row" if len(bounds) == 2 else f"{len(bounds) - 1} values a row"
