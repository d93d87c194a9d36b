"""A model and its optimizers as one rank holds them, to be saved or to be filled."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from recpatch.checkpoint.fused_optimizer_state import count_steps_anew, table_memories
from recpatch.checkpoint.reader import IndexMaps, TensorReader
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.checkpoint.shards import ShardedView
from recpatch.checkpoint.torch_optimizers import OptimizerStates, split_parameters
from recpatch.checkpoint.zch import ZchTable
from recpatch.errors import UserError


@dataclass(frozen=True)
class Match:
    """The saved entry that one of the model's is to be filled from."""

    key: str
    origins: IndexMaps = field(default_factory=dict)


@dataclass
class Changes:
    """What one rank could not load as it was saved, by key."""

    # A note with {} for the key, and the key.
    converted: list[tuple[str, str]] = field(default_factory=list)
    dropped_ids: dict[str, int] = field(default_factory=dict)


class ModelState:
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._model, self._state = model, model.state_dict()
        self.optimizers = OptimizerStates(model, optimizer)
        self._memories = dict(self.optimizers.memories()) | dict(table_memories(model))
        self.zch = {table.key: table for table in ZchTable.all_of(model)}
        layouts = split_parameters(model)
        parameters = model.named_parameters(remove_duplicate=False) if layouts else ()
        cut = {
            key: ShardedView.cut(p, *layouts[id(p)]) for key, p in parameters if id(p) in layouts
        }
        self.tensors = {
            key: cut.get(key) or ShardedView.of(value)
            for key, value in self._state.items()
            if isinstance(value, torch.Tensor)
        }
        for key, spread in self.tensors.items():
            if any(piece.values.is_meta for piece in spread.pieces):
                raise UserError(f"{key} is on the meta device; shard the model or give it a device")

    @property
    def keys(self) -> list[str]:
        """But for those of ZCH id maps, which go with their table's weight."""
        id_maps = tuple(table.prefix for table in self.zch.values())
        return [key for key in self._state if not key.startswith(id_maps)]

    def describe(
        self, waiting: list[list[int]], rank: int
    ) -> tuple[dict[str, ShardedView], dict[str, Any]]:
        """The tensors and the facts to save. `waiting` has each rank's count for each ZCH table."""
        tensors = {f"model.{key}": spread for key, spread in self.tensors.items()}
        others = {key: value for key, value in self._state.items() if key not in self.tensors}
        zch = zip(self.zch.items(), zip(*waiting, strict=True), strict=True)
        facts = {
            "keys": dict.fromkeys(self.keys),
            "others": {key: pack(value, f"others.{key}", tensors) for key, value in others.items()},
            "optimizer": {key: m.describe(key, tensors) for key, m in self._memories.items()},
            "options": self.optimizers.describe_options(tensors),
            "zch": {key: t.describe(sum(n[:rank]), sum(n), tensors) for (key, t), n in zch},
        }
        return tensors, facts

    @torch.no_grad()
    def restore(self, source: TensorReader, matches: dict[str, Match]) -> Changes:
        """Entries without a match stay as they are."""
        changes = Changes()
        # A schedule keeps its count under a key that the model lacks.
        matches = {key: Match(key) for key in self._memories if key not in self._state} | matches
        for key, match in matches.items():
            origins = match.origins
            if key in self.zch:
                rows, changes.dropped_ids[key] = self.zch[key].restore(source, match.key)
                origins = {0: rows} if rows else {}
            if key in self.tensors:
                for piece in self.tensors[key].pieces:
                    source.fill(f"model.{match.key}", piece, origins)
                    old, new = source.dtypes[f"model.{match.key}"], piece.values.dtype
                    if torch.promote_types(old, new) != new:
                        changes.converted.append((f"{{}} went from {old} to {new}", key))
            elif key in self._state:
                self._state[key] = unpack(source.metadata["others"][match.key], source)
            if key in self._memories:
                for how in self._memories[key].restore(source, match.key, origins):
                    changes.converted.append((f"the optimizer state of {{}} {how}", key))
        # For modules whose state dict holds copies, and for the caches of kernels.
        _load(self._model, self._state)
        count_steps_anew(self._model)
        return changes


def _load(module: nn.Module, state: dict[str, Any]) -> None:
    """A module cannot load a DistributedModelParallel inside of it, which must load itself."""
    is_wrapper = [hasattr(inner, "_dmp_wrapped_module") for inner in module.modules()]
    if is_wrapper[0] or not any(is_wrapper):
        module.load_state_dict(state)
        return
    for name, child in module.named_children():
        keys = (key for key in state if key.startswith(f"{name}."))
        _load(child, {key.removeprefix(f"{name}."): state[key] for key in keys})
