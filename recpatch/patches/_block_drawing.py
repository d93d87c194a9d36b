"""Spread the drawing of a table's blocks of initial values over threads and ranks.

A generator cannot skip columns, so a block is always drawn whole. But each has its own seed, so
any thread of any rank can draw it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from recpatch.patches._progress import report_progress
from recpatch.patches._tables import shardings

# The most blocks that a rank draws at a time, which bounds the memory beside the table's.
_BLOCKS_AT_ONCE = 8


class Area(NamedTuple):
    """The part of a table that a shard holds."""

    rows: range
    columns: range


@dataclass(frozen=True)
class Blocks:
    """A table's initial values.

    Attributes:
        starts: The first row of each block.
        draw: Returns the block that starts at a row.
        is_thread_safe: False if `draw` uses the process's one generator.
    """

    starts: range
    draw: Callable[[int], torch.Tensor]
    is_thread_safe: bool

    def rows_of(self, start: int) -> range:
        return range(start, min(start + self.starts.step, self.starts.stop))


def fill_alone(blocks: Blocks, areas: list[Area], shards: list[torch.Tensor]) -> None:
    """Draw every block that overlaps this rank's shards."""
    first = min(area.rows.start for area in areas) // blocks.starts.step
    starts = range(0, max(area.rows.stop for area in areas), blocks.starts.step)[first:]
    with _drawing(blocks) as (draw_all, threads):
        for index in range(0, len(starts), threads):
            batch = starts[index : index + threads]
            for start, block in zip(batch, draw_all(batch), strict=True):
                rows = blocks.rows_of(start)
                for area, shard in zip(areas, shards, strict=True):
                    _part_of_shard(shard, area, rows).copy_(_part_of_block(block, area, rows))
            report_progress()


def areas_by_rank(sharded: Any, name: str) -> list[list[Area]] | None:
    """Return every rank's areas of a table, if several ranks hold columns of the same rows."""
    areas: list[list[Area]] = [[] for _ in range(sharded._env.process_group.size())]
    for sharding in shardings(sharded):
        by_rank = sharding._grouped_embedding_configs_per_rank
        if len(by_rank) != len(areas):  # Under 2D sharding, these ranks are not the group's.
            return None
        for own, groups in zip(areas, by_rank, strict=True):
            for table in (table for group in groups for table in group.embedding_tables):
                if table.name == name and table.local_metadata:
                    row, column = table.local_metadata.shard_offsets
                    rows = range(row, row + table.local_rows)
                    own.append(Area(rows, range(column, column + table.local_cols)))
    holders = sum(any(0 in area.rows for area in own) for own in areas)
    return areas if holders > 1 else None


def fill_together(
    blocks: Blocks, areas: list[list[Area]], shards: list[torch.Tensor], sharded: Any
) -> None:
    """Draw this rank's share of the blocks, and send each rank its columns. All must call this."""
    group, device = sharded._env.process_group, sharded._device or "cpu"
    rank, size = group.rank(), group.size()
    with _drawing(blocks) as (draw_all, _):
        for index in range(0, len(blocks.starts), size * _BLOCKS_AT_ONCE):
            batch = blocks.starts[index : index + size * _BLOCKS_AT_ONCE]
            shares = [batch[sender::size] for sender in range(size)]
            drawn = list(zip(shares[rank], draw_all(shares[rank]), strict=True))
            outgoing = [
                [
                    _part_of_block(block, area, blocks.rows_of(start))
                    for start, block in drawn
                    for area in of_receiver
                ]
                for of_receiver in areas
            ]
            incoming = [
                [
                    _part_of_shard(shard, area, blocks.rows_of(start))
                    for start in share
                    for area, shard in zip(areas[rank], shards, strict=True)
                ]
                for share in shares
            ]
            _exchange(outgoing, incoming, group, device)
            report_progress()


def _exchange(
    outgoing: list[list[torch.Tensor]], incoming: list[list[torch.Tensor]], group: Any, device: Any
) -> None:
    """Send a list of tensors to each rank, and fill a list of tensors from each."""
    sent_sizes = [sum(part.numel() for part in parts) for parts in outgoing]
    received_sizes = [sum(part.numel() for part in parts) for parts in incoming]
    sent = torch.empty(sum(sent_sizes), dtype=torch.float32, device="cpu")
    for part, place in _laid_out(outgoing, sent):
        place.copy_(part)
    received = torch.empty(sum(received_sizes), dtype=torch.float32, device=device)
    dist.all_to_all_single(received, sent.to(device), received_sizes, sent_sizes, group=group)
    for part, place in _laid_out(incoming, received):
        part.copy_(place)


def _laid_out(
    by_rank: list[list[torch.Tensor]], buffer: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each tensor with its place in a flat buffer, which holds one after the other."""
    start = 0
    for part in (part for parts in by_rank for part in parts):
        yield part, buffer[start : start + part.numel()].view_as(part)
        start += part.numel()


@contextmanager
def _drawing(blocks: Blocks) -> Iterator[tuple[Callable[[range], Iterator[torch.Tensor]], int]]:
    """Yield a function that draws several blocks, and the number of threads that it uses."""
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, _BLOCKS_AT_ONCE) if blocks.is_thread_safe else 1
    if threads == 1:
        yield (lambda starts: map(blocks.draw, starts)), 1
        return
    try:
        # Otherwise each of these threads would start as many of torch's.
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield (lambda starts: pool.map(blocks.draw, starts)), threads
    finally:
        torch.set_num_threads(torch_threads)


def _part_of_block(block: torch.Tensor, area: Area, rows: range) -> torch.Tensor:
    return block[_overlap(rows, area.rows), area.columns.start : area.columns.stop]


def _part_of_shard(shard: torch.Tensor, area: Area, rows: range) -> torch.Tensor:
    return shard[_overlap(area.rows, rows)]


def _overlap(held: range, other: range) -> slice:
    """Return the rows that are in both, counted from the first of `held`."""
    return slice(max(0, other.start - held.start), max(0, other.stop - held.start))
