"""Which saved weights belong to which part of a new model, and which rows and columns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from recpatch.checkpoint.model_state import Match
from recpatch.checkpoint.reader import IndexMap, TensorReader
from recpatch.checkpoint.zch import IDS, id_map_prefix
from recpatch.data.features.encoder import Encoder
from recpatch.distributed.rank_group import RankGroup
from recpatch.models.table_specs import TableSpec, describe_tables
from recpatch.models.weight_labels import labelled_axes
from recpatch.tasks.objective import Objective

_DENSE = "objective."


@dataclass
class Matching:
    matches: dict[str, Match] = field(default_factory=dict)
    # A part of the model, and what it gets.
    report: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hint: str = "its features and layers have other names or sizes"

    def sum_up_dense(self, shapes: dict[str, Any]) -> None:
        fresh = [key for key in shapes if key not in self.matches]
        grown = [key for key in shapes if key not in fresh and self.matches[key].origins]
        self.report.append(("dense layers", f"{len(shapes) - len(fresh)} of {len(shapes)} tensors"))
        for keys, how in (
            (grown, "in part, by feature and task"),
            (fresh, "nothing; starts fresh"),
        ):
            self.report += [(key.removeprefix(f"{_DENSE}model."), how) for key in keys]


class _Outline:
    """A model's tables and dense tensors, without their values."""

    def __init__(self, encoder: Encoder) -> None:
        with torch.device("meta"):
            objective = Objective(encoder.config, encoder, RankGroup(alone=True))
        self.tables = {
            t.feature: t for t in describe_tables(encoder.config, encoder, objective.spec)
        }
        state = objective.state_dict(prefix=_DENSE)
        self.shapes = {key: value.shape for key, value in state.items() if torch.is_tensor(value)}
        self.axes = labelled_axes(objective, _DENSE)


def match_runs(old: Encoder, new: Encoder) -> Matching:
    now, found = _Outline(new), Matching()
    before = _Outline(_without_changed_numbers(old, new, found))
    for name, table in now.tables.items():
        earlier = before.tables.get(name)
        if earlier and earlier.width != table.width:
            found.report.append((name, f"nothing; its width was {earlier.width}"))
            continue
        rows, how = _rows(old, new, name) if earlier else (None, "nothing; it is new")
        found.report.append((name, how))
        if earlier and rows is not None:
            found.matches[table.key] = Match(earlier.key, rows)
    for key, shape in now.shapes.items():
        if len(before.shapes.get(key, ())) != len(shape) or key not in before.shapes:
            continue
        origins: dict[int, Any] = {}
        for axis, (was, size) in enumerate(zip(before.shapes[key], shape, strict=True)):
            labels = before.axes.get(key, {}).get(axis), now.axes.get(key, {}).get(axis)
            if isinstance(labels[1], str):
                rows, how = _rows(old, new, labels[1]) if labels[0] == labels[1] else (None, "")
                found.report += [(labels[1], how)] * bool(how)
                origins |= {axis: None} if rows is None else rows
            elif labels[0] != labels[1] or was != size:
                origins[axis] = _by_label(labels[0] or (), labels[1] or ())
        if all(origins.values()):
            found.matches[key] = Match(key, origins)
    if not now.axes and list(old.config.features) != list(new.config.features):
        found.notes.append("the features are others, but your model's layers are matched by shape")
    found.sum_up_dense(now.shapes)
    return found


def match_by_name(encoder: Encoder, source: TensorReader) -> Matching:
    """Without vocabularies, rows can only be taken in their order."""
    now, found = _Outline(encoder), Matching()
    shapes = {
        k.removeprefix("model."): s for k, s in source.shapes.items() if k.startswith("model.")
    }
    for name, table in now.tables.items():
        key = _only(shapes, f"{table.name}.weight", f"{name}.weight")
        problem = _misfit(table, key, shapes) if key else "the file has no one table of its name"
        found.report.append((name, f"nothing; {problem}" if problem else f"from {key}"))
        if key and not problem:
            found.matches[table.key] = Match(key)
            if table.config.has_vocabulary:
                found.notes.append(f"the file has no raw ids, so {name} takes its rows in order")
    for own, shape in now.shapes.items():
        key = _only(shapes, own, own.removeprefix(f"{_DENSE}model."))
        if key and shapes[key] == shape:
            found.matches[own] = Match(key)
    found.sum_up_dense(now.shapes)
    used = {match.key for match in found.matches.values()}
    unused = [key for key in shapes if key not in used and "_managed_collision" not in key]
    if unused:
        found.notes.append(
            f"{len(unused)} of the file's tensors are unused: {', '.join(unused[:5])}"
        )
    wanted = [*(f"{name}.weight" for name in now.tables), *now.shapes]
    examples = ", ".join(key.removeprefix(f"{_DENSE}model.") for key in wanted[:5])
    found.hint = (
        f"it has {', '.join(list(shapes)[:5]) or 'no tensors'}, and the model has {examples}"
    )
    return found


def _without_changed_numbers(old: Encoder, new: Encoder, found: Matching) -> Encoder:
    """One that is scaled in another way gets another name, and so matches nothing."""
    names = {name: name for name in old.config.features}
    for name, now in new.config.number_features.items():
        was = old.config.number_features.get(name)
        if was is None or (was.transform, was.length) != (now.transform, now.length):
            names[name] = f"\0{name}" if was else name
            found.report.append(
                (name, "nothing; it is new" if was is None else "nothing; it has another form")
            )
    config = old.config
    changes: dict[str, Any] = {"features": {names[n]: f for n, f in config.features.items()}}
    if of_item := getattr(config.model, "item_features", None):
        renamed = {"item_features": [names.get(name, name) for name in of_item]}
        changes["model"] = config.model.model_copy(update=renamed)
    return Encoder(config.model_copy(update=changes), old.fitted)


def _rows(old: Encoder, new: Encoder, name: str) -> tuple[dict[int, IndexMap] | None, str]:
    """Where a table's rows come from, or None if they have lost their meaning, and a report."""
    was, now = old.config.id_features[name], new.config.id_features[name]
    same_ids = all(
        getattr(was, k, None) == getattr(now, k, None) for k in ("type", "cross", "part")
    )
    sizes = old.table_rows(name), new.table_rows(name)
    if same_ids and was.has_vocabulary and now.has_vocabulary:
        rows = np.maximum(old.look_up(name, new.fitted[f"vocabulary/{name}"]), -1)
        known = int((rows >= 0).sum())
        how = f"{known:,} ids by raw value; {len(rows) - known:,} are new"
        return {0: IndexMap(torch.from_numpy(rows if len(rows) else np.full(1, -1)))}, how
    if same_ids and was.zch and now.zch:
        return {}, "its ids by raw value"
    if same_ids and getattr(was, "size", None) and getattr(now, "size", None):
        return {}, f"{min(sizes):,} of {sizes[1]:,} rows"
    kinds = [(f.has_vocabulary, bool(f.zch), bool(f.hash)) for f in (was, now)]
    if same_ids and kinds[0] == kinds[1] and sizes[0] == sizes[1]:
        return {}, f"all {sizes[1]:,} rows"
    return None, "nothing; its rows are found in another way"


def _by_label(old: Sequence[Hashable], new: Sequence[Hashable]) -> IndexMap | None:
    places = {label: index for index, label in enumerate(old)}
    positions = [places.get(label, -1) for label in new]
    return IndexMap(torch.tensor(positions)) if max(positions, default=-1) >= 0 else None


def _only(shapes: dict[str, Any], *endings: str) -> str | None:
    for ending in endings:
        keys = [ending] if ending in shapes else [k for k in shapes if k.endswith(f".{ending}")]
        if len(keys) == 1:
            return keys[0]
    return None


def _misfit(table: TableSpec, key: str, shapes: dict[str, Any]) -> str | None:
    if bool(table.config.zch) != (id_map_prefix(key) + IDS in shapes):
        return f"only one of it and {key} is a ZCH table"
    rows = shapes[key][:1] if table.config.zch else (table.rows,)
    if shapes[key] not in ((*rows, table.width), (*rows, table.padded_width)):
        return f"{key} is {list(shapes[key])}, not {[table.rows, table.width]}"
    return None
