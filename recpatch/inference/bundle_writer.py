"""`recpatch export`: from a checkpoint to a bundle, a block at a time and without TorchRec."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import save_file

from recpatch.bundle import manifest as files
from recpatch.bundle.scorer import ITEM_VECTORS, Scorer
from recpatch.bundle.tables import ROWS_AT_A_TIME, quantize
from recpatch.checkpoint.reader import TensorReader
from recpatch.checkpoint.shards import Shard
from recpatch.checkpoint.zch import IDS, ROWS, id_map_prefix
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.serving_context import Context
from recpatch.data.mmap_arrays import create_arrays, save_arrays
from recpatch.data.rows import Rows
from recpatch.distributed.rank_group import RankGroup
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.models.table_specs import describe_tables
from recpatch.models.weight_labels import own_tables
from recpatch.patches.internal.tables import FREE
from recpatch.runs.trained_run import TrainedRun
from recpatch.tasks.evaluation import evaluate
from recpatch.tasks.objective import Objective, StepResult
from recpatch.utils.atomic_io import flush, writing_to

_DENSE = "model.objective.model."


@torch.no_grad()
def export(run: TrainedRun, target: Path, world: World, int8: bool, onnx: bool) -> dict[str, Any]:
    """Returns what was measured on the way, which the manifest also holds."""
    if Path.cwd().is_relative_to(target := target.resolve()):
        raise UserError(
            f"a bundle takes the place of its folder, so run this from outside {target}"
        )
    if target.exists() and not (target.is_dir() and files.holds_only_a_bundle(target)):
        raise UserError(f"{target} holds something other than a bundle; choose another folder")
    if onnx:
        from recpatch.inference.onnx_export import check_exportable, write_onnx

        check_exportable(run.config)
    held_out = [(n, rows) for n, rows in run.dataset().sets.items() if n != "train"] if int8 else []
    measured: dict[str, Any] = {}
    with scratch_beside(target) as scratch:
        (folder := scratch / "new").mkdir()
        manifest = write_bundle(run, folder)
        if int8:
            exact = [_metrics(Scorer(folder, manifest), rows, world) for _, rows in held_out[:1]]
            for table in list(folder.glob("table-*")):
                quantize(table)
            _add_item_vectors(folder, manifest)
            for (name, rows), before in zip(held_out, exact, strict=False):
                after = _metrics(Scorer(folder, manifest), rows, world)
                measured["int8"] = {"set": name, "fp32": before, "int8": after}
        if onnx:
            measured["onnx_error"] = write_onnx(Scorer(folder, manifest), folder / files.ONNX)
        manifest.save(folder, **measured)
        for file in folder.iterdir():
            flush(file)
        if target.exists():
            target.rename(scratch / "old")
        try:
            folder.rename(target)
        finally:
            if not target.exists() and (scratch / "old").exists():
                (scratch / "old").rename(target)
    return measured


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """On the same disk, since /tmp may be too small for a table."""
    with writing_to(path):
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{path.name}.", dir=path.resolve().parent
        ) as folder:
            yield Path(folder)


def write_bundle(run: TrainedRun, folder: Path) -> files.Manifest:
    """All but the manifest itself."""
    sides = run.side_tables()
    names = [(Path(side.name).name, side.key) for side in sides]
    manifest = files.Manifest(files.portable(run.config), run.step, names)
    save_arrays(folder / files.FITTED, run.encoder.fitted)
    needs_items = run.config.model.type == "two_tower"
    arrays = Context(run.context.histories, run.context.catalogue if needs_items else None).arrays()
    for index, side in enumerate(sides):
        _ = side.index  # Refuses a key that repeats.
        table = pa.table({name: side.rows.columns[name] for name in (side.key, *side.columns)})
        arrays[f"side/{index}"] = _serialized(table)
    save_arrays(folder / files.CONTEXT, arrays)

    source, written = run.saved.checkpoint, write_tables(run, folder, run.config.id_features)
    for key in (key for key in source.metadata["others"] if f"model.{key}".startswith(_DENSE)):
        raise UserError(f"a bundle holds nothing but tensors, and the model's {key} is none")
    keys = [key for key in source.shapes if key.startswith(_DENSE) and key not in written]
    save_file({key.removeprefix(_DENSE): source.whole(key) for key in keys}, folder / files.DENSE)
    shutil.copymode(folder / files.FITTED, folder / files.DENSE)
    _add_item_vectors(folder, manifest)
    return manifest


def write_tables(run: TrainedRun, folder: Path, features: Collection[str]) -> list[str]:
    """Returns their keys in the checkpoint."""
    config, source = files.portable(run.config), run.saved.checkpoint
    encoder = Encoder(config, run.encoder.fitted)
    with torch.device("meta"):
        objective = Objective(config, encoder, RankGroup(alone=True))
    tables = describe_tables(config, encoder, objective.spec)
    keys = {table.feature: f"model.{table.key}" for table in tables}
    keys |= {feature: _DENSE + key for key, feature in own_tables(objective.model).items()}
    for feature in set(keys) & set(features):
        width, is_zch = (
            objective.spec.embedding_dims[feature],
            bool(config.id_features[feature].zch),
        )
        _write_table(
            source, keys[feature], width, is_zch, folder / files.table_file(config, feature)
        )
    return list(keys.values())


def _write_table(source: TensorReader, key: str, width: int, is_zch: bool, path: Path) -> None:
    count = source.shapes[key][0]
    layout: Any = {"weight": ((count, width), np.dtype(np.float32))}
    if is_zch:
        # By raw id, so that nothing is left of the ranks.
        ids, rows = (source.whole(id_map_prefix(key) + name).numpy() for name in (IDS, ROWS))
        order = np.argsort(ids)[: np.count_nonzero(ids != FREE)]
        places = np.full(count, -1)
        places[rows[order]] = np.arange(len(order))
        layout = {
            "weight": ((len(order) + 1, width), layout["weight"][1]),
            "ids": (order.shape, ids.dtype),
        }
    stored = create_arrays(path, layout)
    if is_zch:
        stored["ids"][:] = ids[order]
    for first in range(0, count, 4 * ROWS_AT_A_TIME):
        block = torch.zeros(min(4 * ROWS_AT_A_TIME, count - first), width)
        source.fill(key, Shard((first, 0), block))
        own = places[first:][: len(block)] if is_zch else first + np.arange(len(block))
        stored["weight"][own[own >= 0]] = block.numpy()[own >= 0]


def _add_item_vectors(folder: Path, manifest: files.Manifest) -> None:
    if manifest.config.model.type == "two_tower":
        scorer = Scorer(folder, manifest)
        state = {**scorer.objective.model.state_dict(), ITEM_VECTORS: scorer.compute_item_vectors()}
        save_arrays(folder / "next", {key: value.numpy() for key, value in state.items()})
        (folder / "next").replace(folder / files.DENSE)


def _metrics(scorer: Scorer, rows: Rows, world: World) -> dict[str, Any]:
    results = (
        StepResult(batch, dict, *scorer.objective.score(scorer.inputs(batch), batch))
        for batch in scorer.batches(rows)
    )
    found = evaluate(scorer.objective.tasks, results, world.control)
    return {key: found[key] for key in ("rows", *scorer.config.tasks)}


def _serialized(table: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)
