"""Saved tensors, from which a rank copies what it needs a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from recpatch.checkpoint.shards import Shard

# Offsets and sizes.
Box = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class IndexMap:
    """For each position from `start` on, its saved position, or -1 to leave it as it is."""

    positions: torch.Tensor
    start: int = 0


# By axis. Along any other axis, positions stay what they were.
IndexMaps = dict[int, IndexMap]


class TensorReader(ABC):
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]
    # What is known beside the tensors.
    metadata: dict[str, Any]

    @abstractmethod
    def boxes(self, key: str) -> list[Box]: ...

    @abstractmethod
    def block(self, key: str, box: Box) -> torch.Tensor: ...

    def blocks(self, key: str) -> Iterator[Shard]:
        return (Shard(box[0], self.block(key, box)) for box in sorted(self.boxes(key)))

    def whole(self, key: str) -> torch.Tensor:
        values = torch.zeros(self.shapes[key], dtype=self.dtypes[key])
        self.fill(key, Shard((0,) * values.dim(), values))
        return values

    def fill(self, key: str, piece: Shard, origins: IndexMaps | None = None) -> None:
        """Overwrite what is saved of `piece`. Only the blocks that hold some of it are read."""
        axes = [
            _Axis(start, size, (origins or {}).get(axis))
            for axis, (start, size) in enumerate(
                zip(piece.offsets, piece.values.shape, strict=True)
            )
        ]
        for box in self.boxes(key):
            spans = [axis.overlap(*span) for axis, *span in zip(axes, *box, strict=True)]
            if all(spans):
                own, saved = (_mesh([span[side] for span in spans]) for side in (0, 1))
                piece.values[own] = self.block(key, box)[saved].to(piece.values)


class _Axis:
    def __init__(self, start: int, size: int, origin: IndexMap | None) -> None:
        self._start, self._size = start, size
        self._sorted: Any = origin and origin.positions[start - origin.start :][:size].sort()

    def overlap(self, start: int, size: int) -> Any:
        """The positions in the piece and in a saved block that belong together, if any do."""
        both: Any
        if self._sorted is None:
            first, last = max(start, self._start), min(start + size, self._start + self._size)
            both = tuple(slice(first - zero, last - zero) for zero in (self._start, start))
        else:
            saved, own = self._sorted
            first, last = torch.searchsorted(saved, torch.tensor([start, start + size])).tolist()
            both = own[first:last], saved[first:last] - start
        return both if first < last else None


def _mesh(indices: list[Any]) -> tuple[Any, ...]:
    """Every combination, where several lists of positions would otherwise be taken in pairs."""
    if sum(map(torch.is_tensor, indices)) < 2:
        return tuple(indices)
    lists = [i if torch.is_tensor(i) else torch.arange(i.start, i.stop) for i in indices]
    return torch.meshgrid(lists, indexing="ij")


class InMemoryReader(TensorReader):
    """Tensors at hand, such as those of a memory-mapped file."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors, self.metadata = tensors, {}
        self.shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        self.dtypes = {key: tensor.dtype for key, tensor in tensors.items()}

    def boxes(self, key: str) -> list[Box]:
        whole = Shard((0,) * len(self.shapes[key]), self._tensors[key])
        return [(block.offsets, tuple(block.values.shape)) for block in whole.blocks()]

    def block(self, key: str, box: Box) -> torch.Tensor:
        return self._tensors[key][tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]
