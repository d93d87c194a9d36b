"""Save a model and its optimizers, and load them on any number of ranks under any plan."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from recpatch.checkpoint import folder as files
from recpatch.checkpoint.dcp import SavedCheckpoint, write_tensors
from recpatch.checkpoint.fqn import is_sharded_collection
from recpatch.checkpoint.model_state import LoadReport, Match, ModelState
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.distributed.failures import sync_errors
from recpatch.distributed.groups import Group, global_rank, group_size, members, on_cpu
from recpatch.distributed.strings import all_gather_json
from recpatch.errors import UserError
from recpatch.model_parallel.zch.state import IDS, id_map_prefix
from recpatch.patches.internal import is_in_force

_MAX_LISTED_MISMATCHES = 5
_MAX_LISTED_KEYS = 3


class CheckpointWarning(UserWarning):
    """A part of a checkpoint could not be loaded exactly as it was saved."""


@dataclass(frozen=True)
class LoadedCheckpoint:
    """The result of `load_checkpoint`, which is the same on every rank.

    Attributes:
        extra: The `extra` that the first rank gave to `save_checkpoint`.
        dropped_ids: How many ids each zero-collision hash (ZCH) table lost for lack of rows, by
            the state-dict key of its weight. The least used ids are dropped first.
        notes: A sentence for each thing that was converted or not loaded. The first rank also
            issues each as a `CheckpointWarning`.
    """

    extra: Any
    dropped_ids: dict[str, int]
    notes: list[str]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Any = None,
    *,
    extra: Any = None,
    group: Group = None,
) -> None:
    """Save a model and its optimizers. Every rank must call this.

    Each rank writes its own shards. A checkpoint that is at `path` already is replaced, and a save
    that is interrupted leaves either the old checkpoint or the new one.

    Args:
        path: The checkpoint's folder, on storage that all ranks share. It is created if needed.
        model: Any module, sharded or not. The state of its fused optimizers is saved with it.
        optimizer: An optimizer or a list of them, whose state and options are saved too.
        extra: Your own state, such as the epoch: tensors, arrays, numbers and strings, nested in
            lists, tuples and dicts. Only the first rank's is saved.
        group: The process group that holds the model. By default, all ranks.

    Raises:
        UserError: On every rank, if the folder cannot be written or is not shared, or if the
            model, the optimizer or `extra` holds something that cannot be saved.
    """
    folder = Path(path)
    group = on_cpu(group)
    rank = _group_rank(group)
    action = f"write the checkpoint {folder}"

    for module in filter(is_sharded_collection, model.modules()):
        # After resharding, a table's learning rate may be set on another rank.
        if hasattr(getattr(module, "_optim", None), "exchange_rates"):
            module._optim.exchange_rates()  # type: ignore[union-attr, operator]
    with sync_errors(group):
        state = ModelState(model, optimizer)
    pending_counts = all_gather_json([table.pending_count for table in state.zch.values()], group)
    with sync_errors(group), _explain_disk_errors(action):
        tensors, metadata = state.serialize(pending_counts, rank)
        if rank == 0:
            packed_extra = pack(extra, "extra", tensors)
            files.start_save(folder)

    try:
        with _explain_disk_errors(action):
            write_tensors(files.staging_folder(folder), tensors, group)
        with sync_errors(group), _explain_disk_errors(action):
            metadata["checksums"] = files.shard_checksums(folder, rank)
        metadata_per_rank = all_gather_json(metadata, group)
        with sync_errors(group), _explain_disk_errors(action):
            if rank == 0:
                merged = _merge_sections(metadata_per_rank)
                checksums = merged.pop("checksums")
                merged["extra"] = packed_extra
                files.commit_save(folder, json.dumps(merged), checksums)
    except UserError:
        if rank == 0:
            files.abort_save(folder)
        raise


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None, *, group: Group = None
) -> LoadedCheckpoint:
    """Load a checkpoint into a model and its optimizers, in place. Every rank must call this.

    The checkpoint may come from any number of ranks and any sharding plan. Each rank reads only
    the blocks that hold its own shards.

    Args:
        path: A folder that `save_checkpoint` wrote.
        model: The module to fill, sharded or not. Its state dict must have the saved keys and
            shapes, except that a ZCH table may have another number of rows.
        optimizer: An optimizer or a list of them, whose state and options are restored too.
        group: The process group that holds the model. By default, all ranks.

    Returns:
        The saved `extra`, and notes on anything that could not be loaded exactly.

    Raises:
        UserError: On every rank, if the checkpoint cannot be read. One that is missing, damaged or
            of another model raises before anything is changed.
    """
    group = on_cpu(group)
    saved = path if isinstance(path, SavedCheckpoint) else open_checkpoint(Path(path), group)
    with sync_errors(group):
        state = ModelState(model, optimizer)
    # The ranks' state dicts may have different keys.
    model_keys = {key for rank_keys in all_gather_json(state.keys, group) for key in rank_keys}
    with sync_errors(group):
        _check_same_model(saved, state, model_keys)

    with sync_errors(group), _explain_disk_errors(f"read the checkpoint {saved.folder}"):
        report = state.restore(saved, {key: Match(key) for key in state.keys})
        report.notes += state.optimizers.restore_options(saved)
        extra = unpack(saved.metadata["extra"], saved)

    dropped_ids, notes = gather_load_notes(report, group)
    if _group_rank(group) == 0:
        for note in notes:
            warnings.warn(note, CheckpointWarning, stacklevel=2)
    return LoadedCheckpoint(extra, dropped_ids, notes)


def open_checkpoint(folder: Path, group: Group) -> SavedCheckpoint:
    """Verify a checkpoint's checksums, and open it for reading. Every rank must call this."""
    rank = _group_rank(group)
    action = f"read the checkpoint {folder}"
    with sync_errors(group), _explain_disk_errors(action):
        if rank == 0:
            files.publish(folder)
    with sync_errors(group, files.DamagedCheckpoint), _explain_disk_errors(action):
        checksums = list(files.read_checksums(folder).items())
        # Each file is verified by one rank.
        files.verify(folder, dict(checksums[rank :: group_size(group)]))
    with sync_errors(group), _explain_disk_errors(action):
        saved = SavedCheckpoint(folder)
    return saved


def gather_load_notes(report: LoadReport, group: Group) -> tuple[dict[str, int], list[str]]:
    """Merge the ranks' reports into dropped ids by table, and notes. Every rank must call this."""
    dropped_ids: Counter[str] = Counter()
    keys_by_template: dict[str, set[str]] = {}
    reports = all_gather_json(asdict(report), group)
    for rank_report in reports:
        dropped_ids += rank_report["dropped_ids"]
        for template, key in rank_report["notes"]:
            keys_by_template.setdefault(template, set()).add(key)

    remedy = "enlarge the table"
    is_routed = any(rank_report["routes_ids"] for rank_report in reports)
    if group_size(group) > 1 and is_routed and not is_in_force("zch_even_routing"):
        remedy += ", or call recpatch.patches.apply(enable=['zch_even_routing']) before sharding"
    notes = [
        f"{key} has no room for the {count:,} coldest of its ids; to keep them, {remedy}"
        for key, count in dropped_ids.items()
    ]
    for template, keys in keys_by_template.items():
        listed = ", ".join(sorted(keys)[:_MAX_LISTED_KEYS])
        if len(keys) > _MAX_LISTED_KEYS:
            listed += f" and {len(keys) - _MAX_LISTED_KEYS} more"
        notes.append(template.replace("{}", listed))
    return dict(dropped_ids), notes


def _group_rank(group: Group) -> int:
    return members(group).index(global_rank())


def _merge_sections(metadata_per_rank: list[dict[str, Any]]) -> dict[str, Any]:
    """Unite each section, such as "optimizer", over the ranks."""
    merged: dict[str, Any] = {}
    for metadata in metadata_per_rank:
        for section, entries in metadata.items():
            merged.setdefault(section, {}).update(entries)
    return merged


def _check_same_model(saved: SavedCheckpoint, state: ModelState, model_keys: set[str]) -> None:
    mismatches = list(_find_mismatches(saved, state, model_keys))
    if not mismatches:
        return
    listed = "; ".join(mismatches[:_MAX_LISTED_MISMATCHES])
    if len(mismatches) > _MAX_LISTED_MISMATCHES:
        listed += f"; and {len(mismatches) - _MAX_LISTED_MISMATCHES} more"
    raise UserError(f"{saved.folder} is a checkpoint of another model: {listed}")


def _find_mismatches(
    saved: SavedCheckpoint, state: ModelState, model_keys: set[str]
) -> Iterator[str]:
    saved_keys = saved.metadata["keys"]
    for key in sorted(model_keys - set(saved_keys)):
        yield f"the checkpoint lacks {key}"
    for key in saved_keys:
        if key not in model_keys:
            yield f"the model lacks {key}"

    for key in state.keys:
        if key not in state.tensors or key not in saved_keys:
            continue
        is_zch = key in state.zch
        saved_shape = saved.shapes.get(f"model.{key}", ())
        model_shape = state.tensors[key].shape
        first_fixed_axis = 1 if is_zch else 0  # A ZCH table may gain or lose rows.
        if is_zch and f"model.{id_map_prefix(key)}{IDS}" not in saved.shapes:
            yield f"the checkpoint lacks the ids of {key}"
        elif saved_shape[first_fixed_axis:] != model_shape[first_fixed_axis:]:
            yield (
                f"{key} has the shape {list(saved_shape)} in the checkpoint and "
                f"{list(model_shape)} in the model"
            )


@contextmanager
def _explain_disk_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action}: {error.strerror or error}") from None
