"""Write a bundle's model as ONNX, and hold onnxruntime's results against the bundle's."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from recpatch.bundle.onnx_graph import Graph, bag_features, feeds
from recpatch.bundle.scorer import Scorer
from recpatch.config.schema.root import Config
from recpatch.data.batch import Batch, collate
from recpatch.data.columns.ids import MISSING
from recpatch.data.features.parsing import no_labels
from recpatch.data.rows import Bags, Rows
from recpatch.errors import UserError

_TOLERANCE = 1e-4
# The graph is made from a batch of another size than any of these.
_CHECKED_BATCHES = (1, 2, 61, 500)


def check_exportable(config: Config) -> None:
    if config.retrieval:
        raise UserError("--onnx is for ranking models; for retrieval, see `recpatch vectors`")
    for package in (name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)):
        raise UserError(f"--onnx needs {package}: pip install onnx onnxscript onnxruntime")


def write_onnx(scorer: Scorer, path: Path) -> float:
    """Returns the largest difference found, relative to the value where that is above 1."""
    import onnxruntime

    example, rows = feeds(scorer, _made_up_batch(scorer, 13)), torch.export.Dim("batch")
    free = {name: torch.export.Dim(f"ids_{n}") for n, name in enumerate(bag_features(scorer))}
    bags = [free.get(name.partition("/")[2]) for name in example]
    try:
        with _quiet():
            program = torch.onnx.export(
                Graph(scorer, list(example)).eval(),
                tuple(map(torch.from_numpy, example.values())),
                input_names=list(example),
                output_names=list(scorer.config.tasks),
                dynamic_shapes=(
                    tuple({0: rows} if ids is None else {0: rows, 1: ids} for ids in bags),
                ),
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise UserError(f"torch cannot turn this model into ONNX: {cause:.400}") from None
    assert program is not None
    program.save(path)
    session, worst = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    for batch in (_made_up_batch(scorer, size) for size in _CHECKED_BATCHES):
        expected = scorer.objective.predict(scorer.inputs(batch), batch, 0).numpy()
        try:
            found = np.stack(session.run(None, feeds(scorer, batch)), axis=1)
        except Exception as error:  # onnxruntime's own have no common base.
            problem = f"the ONNX model fails on {len(expected)} rows: {error!s:.300}"
            raise UserError(f"{problem}. In a model, use x.shape[0] and not len(x)") from None
        gap = float((np.abs(found - expected) / np.maximum(np.abs(expected), 1)).max())
        if not gap <= _TOLERANCE:
            raise UserError(f"onnxruntime's results differ from the bundle's by {gap:.2g}")
        worst = max(worst, gap)
    return worst


def _made_up_batch(scorer: Scorer, count: int) -> Batch:
    """With missing and unknown ids, and with empty and full lists. The data need not be at hand."""
    config, random = scorer.config, np.random.default_rng(count)

    def ids(name: str, size: int) -> np.ndarray:
        table = scorer.tables[config.table_of(name)]
        drawn = random.integers(len(table.weight), size=size)
        if table.ids is not None:
            known = drawn < len(table.ids)
            drawn[known] = table.ids.numpy()[drawn[known]]
        return drawn

    single = np.array([ids(name, count) for name in config.single_id_features], np.int64)
    single = np.where(random.random(single.shape) < 0.1, MISSING, single).reshape(-1, count).T
    longest = dict.fromkeys(bag_features(scorer), 3 + count % 5)
    longest |= {name: feature.max_length for name, feature in config.sequence_features.items()}
    bags = {}
    for name, most in longest.items():
        lengths = np.append(most, random.integers(most + 1, size=count - 1))
        has_weights = getattr(config.features[name], "weights", None)
        weights = random.random(lengths.sum(), np.float32) + 0.5 if has_weights else None
        bags[name] = Bags.from_lengths(lengths, ids(name, lengths.sum()), weights)
    numbers = random.standard_normal((count, len(config.number_columns)), np.float32)
    rows = Rows({"ids": single, "numbers": numbers, **no_labels(config, count)}, bags)
    return collate(config, rows, count, count, training=False)


@contextmanager
def _quiet() -> Iterator[None]:
    muted = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(muted)
