"""Move a table's weights and optimizer state from the shards of one plan to those of another."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from recpatch.patches._tables import LocalShard


class _Box(NamedTuple):
    """Where a shard is: its rank in the process group, and its part of the full table."""

    rank: int
    rows: range
    columns: range


class PlacedTable(NamedTuple):
    """A table under one plan: TorchRec's `ParameterSharding`, and this rank's shards."""

    placement: Any
    shards: list[LocalShard]

    def boxes(self) -> list[_Box]:
        boxes = []
        spec = self.placement.sharding_spec
        for rank, shard in zip(self.placement.ranks, spec.shards, strict=True):
            (row, column), (rows, columns) = shard.shard_offsets, shard.shard_sizes
            boxes.append(_Box(rank, range(row, row + rows), range(column, column + columns)))
        return boxes

    def views(self, box: _Box, rows: range, columns: range) -> list[torch.Tensor]:
        """Return a part of one of this rank's shards: its weights, and then its optimizer state."""
        corner = box.rows.start, box.columns.start
        shard = next(s for s in self.shards if (s.rows.start, s.columns.start) == corner)
        tensors = [shard.weights]
        kernel = shard.kernel.emb_module
        states = kernel.split_optimizer_states() if hasattr(kernel, "optimizer") else []
        if states:  # Plain SGD keeps no state, and lists no tables.
            tensors.extend(state.data for state in states[shard.index])
        local_rows = slice(rows.start - box.rows.start, rows.stop - box.rows.start)
        local_columns = slice(columns.start - box.columns.start, columns.stop - box.columns.start)
        return [t[local_rows, local_columns] if t.dim() == 2 else t[local_rows] for t in tensors]


@torch.no_grad()
def transfer(old: PlacedTable, new: PlacedTable, group: Any, device: torch.device) -> None:
    """Every rank must call this. All go through the parts in one order, so none can deadlock."""
    rank = dist.get_rank(group)
    for target in new.boxes():
        for source in old.boxes():
            rows = _overlap(source.rows, target.rows)
            columns = _overlap(source.columns, target.columns)
            if not (rows and columns and rank in (source.rank, target.rank)):
                continue
            if rank != target.rank:
                for part in old.views(source, rows, columns):
                    destination = dist.get_global_rank(group, target.rank)
                    dist.send(part.to(device).contiguous(), destination, group)
                continue
            views = new.views(target, rows, columns)
            if rank == source.rank:
                parts = old.views(source, rows, columns)
            else:
                parts = [_receive_like(view, source.rank, group, device) for view in views]
            for view, part in zip(views, parts, strict=True):
                if view.dim() == 2:
                    view.copy_(part)
                else:  # A row-wise state is a mean over its shard's columns, and starts at zero.
                    view.add_(part.to(view.device), alpha=len(columns) / len(target.columns))


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _receive_like(view: torch.Tensor, rank: int, group: Any, device: torch.device) -> torch.Tensor:
    part = torch.empty(view.shape, dtype=view.dtype, device=device)
    dist.recv(part, dist.get_global_rank(group, rank), group)
    return part
