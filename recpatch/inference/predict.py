"""`recpatch eval` and `recpatch predict`, on every rank."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from recpatch.checkpoint.api import CheckpointWarning, load_checkpoint
from recpatch.config.schema.root import Config
from recpatch.config.schema.training import FULL_PRECISION, SparseOptimizer
from recpatch.data.features.encoder import Encoder
from recpatch.data.io.writers import table_writer
from recpatch.distributed.collectives import send_rows
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.inference.input_stream import InputChunk, InputStream
from recpatch.runs.trained_run import TrainedRun
from recpatch.sharding.sharded_model import ShardedModel
from recpatch.tasks.evaluation import CURVES, evaluate
from recpatch.tasks.objective import StepResult
from recpatch.tasks.predictions import PredictionColumns
from recpatch.utils.formatting import slow_progress


def evaluate_run(run: TrainedRun, data: InputStream | None, world: World) -> dict[str, Any]:
    """The metrics of `data`, or else of the run's own eval and test sets."""
    results: dict[str, Iterator[StepResult]]
    if data:
        model = _load(run, world, is_exact=False)
        results = {"data": (result for part in data.stretches() for result in _score(model, part))}
    else:
        with world.failures.fail_together():
            sets = run.dataset(lambda status: world.failures.check()).sets
            if list(sets) == ["train"]:
                raise UserError(f"{run.folder} has neither an eval nor a test set; name a file")
        model = _load(run, world, is_exact=False)
        results = {name: model.score(rows) for name, rows in sets.items() if name != "train"}
    with world.timeout(run.config.train.timeout_s, "train.timeout_s"):
        found = {
            name: evaluate(model.tasks, of_set, world.control) for name, of_set in results.items()
        }
    return {
        name: {k: v for k, v in of_set.items() if k != CURVES} for name, of_set in found.items()
    }


def predict(run: TrainedRun, data: InputStream, output: Path, k: int | None, world: World) -> None:
    keep = data.keep
    columns, show = PredictionColumns(run.encoder), slow_progress()
    with ExitStack() as stack:
        with world.failures.fail_together():
            k = columns.checked(k)
            run.check_output(output, data.found)
            write = stack.enter_context(table_writer(output)) if world.rank == 0 else None
        model = _load(run, world, is_exact=True)
        model.objective.predicting = k
        stack.enter_context(world.timeout(run.config.train.timeout_s, "train.timeout_s"))
        for part in data.stretches():
            values, skipped = _gather(_score(model, part), part, columns.width(k), world)
            with world.failures.fail_together():
                if write:
                    write(_beside(data.kept(part.chunk), columns.of(values, k, skipped)))
                    show(f"Predicted {data.rows_read:,} rows")
        with world.failures.fail_together():
            if write and not data.rows_read:
                write(_beside(dict.fromkeys(keep, pa.array([], pa.string())), columns.of(None, k)))
            stack.close()


def _load(run: TrainedRun, world: World, is_exact: bool) -> ShardedModel:
    config = _for_scoring(run.config, world.size, is_exact)
    model = ShardedModel(config, Encoder(config, run.encoder.fitted), world, total_steps=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the optimizer state", CheckpointWarning)
        load_checkpoint(run.saved.checkpoint, model.module, group=world.control)
    model.compute_item_vectors(run.context.catalogue)
    return model


def _for_scoring(config: Config, ranks: int, is_exact: bool) -> Config:
    """Without the tables' optimizer state, and with room for a rank that gets more ZCH ids."""
    features = dict(config.features)
    for name, feature in config.id_features.items():
        if feature.zch:
            share = feature.zch / ranks
            rows = math.ceil(1.05 * share + 8 * math.sqrt(share) + 16) * ranks
            features[name] = feature.model_copy(update={"zch": rows})
    stateless = SparseOptimizer.model_validate({"type": "sgd"})
    exact = FULL_PRECISION if is_exact else {}
    train = config.train.model_copy(update={"sparse_optimizer": stateless, **exact})
    return config.model_copy(update={"features": features, "train": train})


def _score(model: ShardedModel, part: InputChunk) -> Iterator[StepResult]:
    return model.run(iter(part.batches), len(part.batches), training=False)


def _gather(
    results: Iterator[StepResult], part: InputChunk, width: int, world: World
) -> tuple[np.ndarray, np.ndarray]:
    """On the first rank: all rows' values in order, and which rows were passed over."""
    own = [result.predictions.cpu() for result in results]
    values = torch.cat([torch.empty(0, width, dtype=torch.float64), *own])
    numbered = torch.cat([torch.from_numpy(part.own)[:, None], values], dim=1)
    arrived = send_rows(
        numbered, torch.zeros(len(numbered), dtype=torch.int64), world.control
    ).numpy()
    ordered, skipped = np.full((len(part.chunk), width), np.nan), np.ones(len(part.chunk), bool)
    rows = arrived[:, 0].astype(np.int64)
    ordered[rows], skipped[rows] = arrived[:, 1:], False
    return ordered, skipped


def _beside(kept: dict[str, pa.Array], predictions: dict[str, pa.Array]) -> pa.Table:
    def free(name: str) -> str:
        return free(f"{name}_input") if name in predictions or name in kept else name

    renamed = {free(name) if name in predictions else name: v for name, v in kept.items()}
    return pa.table(renamed | predictions)
