"""One rank's view of a model and its optimizers, to save from or to load into."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from recpatch.checkpoint.fqn import is_model_parallel
from recpatch.checkpoint.fused_optimizer_state import (
    fused_optimizer_states,
    reset_cached_step_counts,
)
from recpatch.checkpoint.loaded_in_place import without_joining_shards
from recpatch.checkpoint.reader import IndexMaps, TensorReader
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.checkpoint.shards import ShardedView
from recpatch.checkpoint.torch_optimizers import TorchOptimizers, parallel_layouts
from recpatch.checkpoint.zch import ZchTable, find_zch_tables
from recpatch.errors import UserError


@dataclass(frozen=True)
class Match:
    """The saved entry from which one of the model's entries is loaded.

    Attributes:
        key: The entry's key in the saved state dict.
        origins: For each axis whose rows or columns have moved, where each one was saved.
    """

    key: str
    origins: IndexMaps = field(default_factory=dict)


@dataclass
class LoadReport:
    """What one rank could not load exactly as it was saved.

    Attributes:
        notes: Pairs of a sentence and the key that goes in place of its `{}`. Keys with the same
            sentence are listed together for the user.
        dropped_ids: How many ids each ZCH table lost, by the key of its weight.
        routes_ids: Whether a table is TorchRec's kind of ZCH, in which each id has its one rank.
    """

    notes: list[tuple[str, str]] = field(default_factory=list)
    dropped_ids: dict[str, int] = field(default_factory=dict)
    routes_ids: bool = False


class ModelState:
    """The shards of a model and of its optimizer state that this rank holds, by state-dict key."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        self._model = model
        self._state_dict = model.state_dict()
        self.optimizers = TorchOptimizers(model, optimizer)
        self._optimizer_states = dict(self.optimizers.parameter_states())
        self._optimizer_states.update(fused_optimizer_states(model))
        self.zch = {table.key: table for table in find_zch_tables(model)}
        self.tensors = _tensor_views(model, self._state_dict)
        for key, view in self.tensors.items():
            if any(shard.values.is_meta for shard in view.shards):
                raise UserError(f"{key} is on the meta device; shard the model or give it a device")

    @property
    def keys(self) -> list[str]:
        """The state dict's keys. A ZCH id map's are left out: it is loaded with its table."""
        id_map_prefixes = tuple(table.prefix for table in self.zch.values())
        return [key for key in self._state_dict if not key.startswith(id_map_prefixes)]

    def serialize(
        self, pending_counts: list[list[int]], rank: int
    ) -> tuple[dict[str, ShardedView], dict[str, Any]]:
        """Return the tensors that this rank saves, and its part of `state.json`.

        `pending_counts[rank][n]` is the `pending_count` of the nth ZCH table on that rank.
        """
        tensors = {f"model.{key}": view for key, view in self.tensors.items()}
        metadata: dict[str, Any] = {"keys": dict.fromkeys(self.keys)}
        metadata["others"] = {
            key: pack(value, f"others.{key}", tensors)
            for key, value in self._state_dict.items()
            if key not in self.tensors
        }
        metadata["optimizer"] = {
            key: state.serialize(key, tensors) for key, state in self._optimizer_states.items()
        }
        metadata["options"] = self.optimizers.serialize_options(tensors)
        counts_per_table = zip(*pending_counts, strict=True)
        metadata["zch"] = {
            table.key: table.serialize(sum(counts[:rank]), sum(counts), tensors)
            for table, counts in zip(self.zch.values(), counts_per_table, strict=True)
        }
        return tensors, metadata

    @torch.no_grad()
    def restore(self, reader: TensorReader, matches: dict[str, Match]) -> LoadReport:
        """Load each key in `matches`, with its optimizer state. Other entries keep their values."""
        report = LoadReport()
        # A learning-rate schedule keeps its step count under a key that the model lacks.
        schedules = {
            key: Match(key) for key in self._optimizer_states if key not in self._state_dict
        }
        for key, match in (schedules | matches).items():
            self._restore_entry(reader, key, match, report)
        # Some modules put copies in their state dict, and kernels must drop their caches.
        with without_joining_shards(self._model, self._state_dict) as entries:
            _load_state_dict(self._model, entries)
        reset_cached_step_counts(self._model)
        return report

    def _restore_entry(
        self, reader: TensorReader, key: str, match: Match, report: LoadReport
    ) -> None:
        index_maps = match.origins
        if key in self.zch:
            saved_rows, dropped_count = self.zch[key].restore(reader, match.key)
            self._state_dict.update(self.zch[key].copied_entries())
            report.dropped_ids[key] = dropped_count
            report.routes_ids |= isinstance(self.zch[key], ZchTable)
            index_maps = {} if saved_rows is None else {0: saved_rows}

        if key in self.tensors:
            saved_key = f"model.{match.key}"
            for shard in self.tensors[key].shards:
                reader.fill(saved_key, shard, index_maps)
                saved_dtype = reader.dtypes[saved_key]
                dtype = shard.values.dtype
                loses_precision = torch.promote_types(saved_dtype, dtype) != dtype
                if loses_precision:
                    report.notes.append((f"{{}} went from {saved_dtype} to {dtype}", key))
        elif key in self._state_dict:
            self._state_dict[key] = unpack(reader.metadata["others"][match.key], reader)

        if key in self._optimizer_states:
            for note in self._optimizer_states[key].restore(reader, match.key, index_maps):
                report.notes.append((f"the optimizer state of {{}} {note}", key))


def _tensor_views(model: nn.Module, state_dict: dict[str, Any]) -> dict[str, ShardedView]:
    # Outside a DistributedModelParallel, a parallel layer's shard looks like a plain tensor.
    parallel_views = {}
    layouts = parallel_layouts(model)
    if layouts:
        for key, parameter in model.named_parameters(remove_duplicate=False):
            if id(parameter) in layouts:
                layout, rank = layouts[id(parameter)]
                parallel_views[key] = ShardedView.from_layout(parameter, layout, rank)
    return {
        key: parallel_views.get(key) or ShardedView.of(value)
        for key, value in state_dict.items()
        if isinstance(value, torch.Tensor)
    }


def _load_state_dict(module: nn.Module, state_dict: dict[str, Any]) -> None:
    """Like `load_state_dict`, but a nested DistributedModelParallel loads its own part."""
    if is_model_parallel(module) or not any(map(is_model_parallel, module.modules())):
        module.load_state_dict(state_dict)
        return
    for name, child in module.named_children():
        prefix = f"{name}."
        child_state = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        _load_state_dict(child, child_state)
