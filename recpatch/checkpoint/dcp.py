"""Write and read blocks of tensors through torch.distributed.checkpoint."""

import json
import warnings
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import planner as plans
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from recpatch.checkpoint.folder import FACTS
from recpatch.checkpoint.reader import Box, TensorReader
from recpatch.checkpoint.shards import ShardedView
from recpatch.distributed.groups import Group


def write_tensors(folder: Path, tensors: dict[str, ShardedView], group: Group) -> None:
    """Collective. What several ranks hold is written by the first of them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(
                {},
                storage_writer=dcp.FileSystemWriter(folder),
                planner=_BlockPlanner(tensors),
                process_group=group,
            )
    except dcp.CheckpointException as failed:  # Which is no Exception.
        rank, (error, _) = min(failed.failures.items())
        # torch.save reports a failed write as a wrong position, without the reason.
        if isinstance(error, OSError) or "unexpected pos" in str(error):
            reason = getattr(error, "strerror", None) or "a write fell short; is the disk full?"
            raise OSError(f"on rank {rank}, {reason}") from None
        raise RuntimeError(f"rank {rank} could not write its shards") from failed


class _BlockPlanner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: dict[str, ShardedView]) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._shapes = {key: torch.Size(spread.shape) for key, spread in tensors.items()}
        self._blocks = {
            (key, block.offsets): block.values
            for key, spread in tensors.items()
            for piece in spread.pieces
            for block in piece.blocks()
            if block.values.numel() or not self._shapes[key].numel()
        }

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(key, offsets),
                plans.WriteItemType.SHARD,
                tensor_data=plans.TensorWriteData(
                    dcp.ChunkStorageMetadata(torch.Size(offsets), values.shape),
                    TensorProperties(values.dtype),
                    self._shapes[key],
                ),
            )
            for (key, offsets), values in self._blocks.items()
        ]
        self.plan = dcp.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._blocks[write_item.index.fqn, tuple(write_item.index.offset or ())]


class SavedCheckpoint(TensorReader):
    """Of a folder whose checksums have been checked. Reading takes no collective."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._reader = folder, dcp.FileSystemReader(folder)
        self.metadata = json.loads((folder / FACTS).read_text("utf-8"))
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, False)
        self._entries = cast(dict[str, Any], metadata.state_dict_metadata)
        self.shapes = {key: tuple(entry.size) for key, entry in self._entries.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._entries.items()}

    def __fspath__(self) -> str:
        return str(self.folder)

    def boxes(self, key: str) -> list[Box]:
        return [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in self._entries[key].chunks]

    def block(self, key: str, box: Box) -> torch.Tensor:
        index, sizes = MetadataIndex(key, box[0]), torch.Size(box[1])
        start = torch.Size([0] * len(sizes))
        item = dcp.ReadItem(plans.LoadItemType.TENSOR, index, start, index, start, sizes)
        receiver = _Receiver(torch.empty(sizes, dtype=self.dtypes[key], device="cpu"))
        self._reader.read_data(dcp.LoadPlan([item]), receiver).wait()
        return receiver.values


class _Receiver(dcp.DefaultLoadPlanner):
    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.values = values

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        return self.values
