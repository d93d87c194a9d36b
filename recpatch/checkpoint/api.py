"""`save_checkpoint` and `load_checkpoint`."""

import json
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from recpatch.checkpoint import folder as files
from recpatch.checkpoint.dcp import SavedCheckpoint, write_tensors
from recpatch.checkpoint.model_state import Changes, Match, ModelState
from recpatch.checkpoint.serialization import pack, unpack
from recpatch.checkpoint.zch import IDS, id_map_prefix
from recpatch.distributed.failures import sync_errors
from recpatch.distributed.groups import Group, global_rank, group_size, members, on_cpu
from recpatch.distributed.strings import all_gather_json
from recpatch.errors import UserError
from recpatch.patches.internal import is_in_force


class CheckpointWarning(UserWarning):
    """Something could not be loaded just as it was saved."""


@dataclass(frozen=True)
class LoadedCheckpoint:
    extra: Any
    # For each ZCH table that had no room for all its ids, how many of the coldest went.
    dropped_ids: dict[str, int]
    # Each also came as a warning.
    notes: list[str]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Any = None,
    *,
    extra: Any = None,
    group: Group = None,
) -> None:
    """Collective: save into the folder `path`, which every rank must see, in place of what it has.

    `optimizer` may be a list; the state of fused optimizers is saved without it. The first rank's
    `extra` is saved too: tensors, arrays, numbers and text, in any lists and dicts.
    """
    folder, group = Path(path), on_cpu(group)
    rank = members(group).index(global_rank())
    with sync_errors(group):
        live = ModelState(model, optimizer)
    waiting = all_gather_json([table.waiting_count for table in live.zch.values()], group)
    with sync_errors(group), _naming_disk_errors(f"write the checkpoint {folder}"):
        tensors, facts = live.describe(waiting, rank)
        if rank == 0:
            packed = pack(extra, "extra", tensors)
            files.prepare(folder)
    try:
        with _naming_disk_errors(f"write the checkpoint {folder}"):
            write_tensors(files.staging_of(folder), tensors, group)
        with sync_errors(group), _naming_disk_errors(f"write the checkpoint {folder}"):
            facts["checksums"] = files.checksums_of_rank(folder, rank)
        everyones = all_gather_json(facts, group)
        with sync_errors(group), _naming_disk_errors(f"write the checkpoint {folder}"):
            if rank == 0:
                facts = {k: {n: v for of in everyones for n, v in of[k].items()} for k in facts}
                checksums = facts.pop("checksums")
                files.commit(folder, json.dumps({**facts, "extra": packed}), checksums)
    except UserError:
        if rank == 0 and not files.is_complete(files.staging_of(folder)):
            shutil.rmtree(files.staging_of(folder), ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()
        raise


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None, *, group: Group = None
) -> LoadedCheckpoint:
    """Collective: load what any number of ranks saved under any plan.

    A damaged checkpoint, or one of another model, raises a UserError before anything is changed.
    """
    group = on_cpu(group)
    saved = path if isinstance(path, SavedCheckpoint) else open_checkpoint(Path(path), group)
    path = saved.folder
    with sync_errors(group):
        live = ModelState(model, optimizer)
    keys = {key for of_rank in all_gather_json(live.keys, group) for key in of_rank}
    with sync_errors(group):
        if problems := list(_misfits(saved, live, keys)):
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise UserError(f"{path} is of another model: {'; '.join(problems[:5])}{more}")
    with sync_errors(group), _naming_disk_errors(f"read the checkpoint {path}"):
        changes = live.restore(saved, {key: Match(key) for key in live.keys})
        changes.converted += live.optimizers.restore_options(saved)
        extra = unpack(saved.metadata["extra"], saved)
    dropped, notes = gather_load_notes(changes, group)
    for note in notes if global_rank() == members(group)[0] else ():
        warnings.warn(note, CheckpointWarning, stacklevel=2)
    return LoadedCheckpoint(extra, dropped, notes)


def open_checkpoint(folder: Path, group: Group) -> SavedCheckpoint:
    """Collective. The ranks share out the checking of the files."""
    rank, reading = members(group).index(global_rank()), f"read the checkpoint {folder}"
    with sync_errors(group), _naming_disk_errors(reading):
        if rank == 0:
            files.publish(folder)
    with sync_errors(group, files.DamagedCheckpoint), _naming_disk_errors(reading):
        listed = list(files.listed_files(folder).items())
        files.verify(folder, dict(listed[rank :: group_size(group)]))
    with sync_errors(group), _naming_disk_errors(reading):
        saved = SavedCheckpoint(folder)
    return saved


def gather_load_notes(own: Changes, group: Group) -> tuple[dict[str, int], list[str]]:
    """Collective: the dropped ids of all ranks, and a note on each kind of change."""
    dropped: Counter[str] = Counter()
    converted: dict[str, set[str]] = {}
    for changes in all_gather_json(asdict(own), group):
        dropped += changes["dropped_ids"]
        for how, key in changes["converted"]:
            converted.setdefault(how, set()).add(key)
    remedy = "enlarge the table"
    if group_size(group) > 1 and dropped and not is_in_force("zch_even_routing"):
        remedy += ", or call recpatch.patches.apply(enable=['zch_even_routing']) before sharding"
    notes = [
        f"{key} has no room for the {count:,} coldest of its ids; to keep them, {remedy}"
        for key, count in dropped.items()
    ]
    for how, keys in converted.items():
        more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
        notes.append(how.replace("{}", ", ".join(sorted(keys)[:3]) + more))
    return dict(dropped), notes


def _misfits(saved: SavedCheckpoint, live: ModelState, keys: set[str]) -> Iterator[str]:
    yield from (f"it lacks {key}" for key in sorted(keys - set(saved.metadata["keys"])))
    yield from (f"the model lacks {key}" for key in saved.metadata["keys"] if key not in keys)
    for key in (key for key in live.keys if key in live.tensors and key in saved.metadata["keys"]):
        old, new = saved.shapes.get(f"model.{key}", ()), live.tensors[key].shape
        if key in live.zch and f"model.{id_map_prefix(key)}{IDS}" not in saved.shapes:
            yield f"it lacks the ids of {key}"
        elif old[key in live.zch :] != new[key in live.zch :]:
            yield f"{key} has the shape {list(old)} there and {list(new)} here"


@contextmanager
def _naming_disk_errors(job: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {job}: {error.strerror or error}") from None
