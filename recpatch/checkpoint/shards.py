"""A tensor as one rank sees it: its whole shape, and the boxes of it that are here."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from recpatch.errors import UserError
from recpatch.parallel.base import Layout

# A reader takes a stored block whole, so this bounds what it needs beyond its own shards.
BLOCK_BYTES = 2**23


class Shard(NamedTuple):
    offsets: tuple[int, ...]
    values: torch.Tensor

    def blocks(self) -> Iterator["Shard"]:
        """Cut along the first axis."""
        if self.values.nbytes <= BLOCK_BYTES:
            yield self
            return
        step = max(1, BLOCK_BYTES // self.values[0].nbytes)
        for start in range(0, len(self.values), step):
            offsets = self.offsets[0] + start, *self.offsets[1:]
            yield Shard(offsets, self.values[start : start + step])


@dataclass(frozen=True)
class ShardedView:
    shape: tuple[int, ...]
    # They share memory with the model, so writing to them changes it.
    pieces: list[Shard]

    @classmethod
    def of(cls, value: Any) -> "ShardedView":
        """A plain tensor, a ShardedTensor or a DTensor."""
        if hasattr(value, "local_shards"):
            pieces = [
                Shard(tuple(s.metadata.shard_offsets), s.tensor.data) for s in value.local_shards()
            ]
            return cls(tuple(value.metadata().size), pieces)
        if value.layout != torch.strided:
            raise UserError("a checkpoint cannot hold a sparse tensor, such as a sparse momentum")
        if hasattr(value, "__create_chunk_list__"):
            shards = [
                (chunk.offsets, value.__get_tensor_shard__(MetadataIndex("", chunk.offsets, index)))
                for index, chunk in enumerate(value.__create_chunk_list__())
            ]
        else:
            shards = [((0,) * value.dim(), value)]
        return cls(tuple(value.size()), [Shard(tuple(at), part.data) for at, part in shards])

    @classmethod
    def cut(cls, local: torch.Tensor, layout: Layout, rank: int) -> "ShardedView":
        """One rank's part of a parallel layer's tensor."""
        spans, pieces = layout.spans[rank], []
        for (start, size), end in zip(spans, accumulate(n for _, n in spans), strict=True):
            offsets = tuple(start * (axis == layout.dim) for axis in range(local.dim()))
            pieces.append(Shard(offsets, local.data.narrow(layout.dim, end - size, size)))
        return cls(tuple(layout.shape), pieces)
