"""What each step of the cached way costs a rank, at two sizes. The rows are made up.

Each step is a whole call, such as `train` for one step of a tiny model. The last columns give the
growth between the sizes, from which a larger log's cost follows.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

import recpatch
from benchmarks.ranks import on_ranks
from recpatch.cli import main
from recpatch.console import format_table

DAYS, ITEMS = 20, 100_000
HISTORY = {"history": {"user": "user", "time": "time"}}
PAST = {"item": {"type": "id"}, "past": {"type": "history", "of": "item", "max_length": 10}}
HASHED = {name: {"type": "id", "hash": ITEMS} for name in ("user", "item")}
RANKER = {
    "tasks": {"click": {"type": "binary"}},
    "model": {"type": "deepfm", "embedding_dim": 3, "hidden": [4]},
}
SASREC = {
    "tasks": {"next": {"type": "retrieval", "item": "item", "trend": True, "negatives": 16}},
    "model": {"type": "sasrec", "embedding_dim": 8, "layers": 1},
}

# Each with its name. The caller runs one before it asks for the next.
Steps = Iterator[tuple[str, Callable[[], object]]]


def day_of(day: int, rows: int) -> pa.Table:
    """Of a log of so many rows. A user has 20 events on average, each at a time of its own."""
    random, size = np.random.default_rng(day), rows // DAYS
    columns = {
        "user": random.integers(rows // 20, size=size),
        "item": random.zipf(1.1, size) % ITEMS,
        "time": 1_700_000_000 + day * size + np.arange(size),
        "click": random.integers(2, size=size),
    }
    return pa.table(columns)


def write_days(folder: Path, rows: int, days: range) -> list[str]:
    paths = [str(folder / f"day_{day}.parquet") for day in days]
    for day, path in zip(days, paths, strict=True):
        pyarrow.parquet.write_table(day_of(day, rows), path)
    return paths


def training(
    run: Path, model: dict[str, Any], features: dict[str, Any], *overrides: str, **data: Any
) -> Callable[[], object]:
    config = model | {"output_dir": str(run), "data": {"split": {}} | data, "features": features}
    return partial(recpatch.train, config, ["train.max_steps=1", *overrides])


def command(*arguments: str) -> None:
    if main(arguments):
        raise RuntimeError(f"recpatch {arguments[0]} has failed")


def histories(folder: Path, rows: int) -> Steps:
    *days, today, tomorrow = write_days(folder, rows, range(DAYS + 2))
    first, second = folder / "first", folder / "second"
    yield "histories", training(first, RANKER, PAST, train=days, **HISTORY)
    warm = f"train.warm_start={first}"
    yield "a 21st day, warm", training(second, RANKER, PAST, warm, train=today, **HISTORY)
    yield "evaluate a 22nd", partial(recpatch.evaluate, second, tomorrow)


def windows(folder: Path, rows: int) -> Steps:
    *days, today = write_days(folder, rows, range(DAYS + 1))
    first, second = folder / "first", folder / "second"
    yield "windows and a trend", training(first, SASREC, PAST, train=days, **HISTORY)
    warm = f"train.warm_start={first}"
    yield "a 21st day, warm", training(second, SASREC, PAST, warm, train=today, **HISTORY)


def vocabulary(folder: Path, rows: int) -> Steps:
    """Each user has four rows on average, and a text for an id."""
    paths = [str(folder / f"day_{day}.parquet") for day in range(DAYS + 1)]
    for day, path in enumerate(paths):
        users = np.random.default_rng(day).integers(rows // 4, size=rows // DAYS)
        texts = pa.compute.binary_join_element_wise("user-", pa.array(users).cast(pa.string()), "")
        pyarrow.parquet.write_table(pa.table({"user": texts, "click": users % 2}), path)
    first, features = folder / "first", {"user": {"type": "id"}}
    yield "a vocabulary", training(first, RANKER, features, train=paths[:-1])
    warm = f"train.warm_start={first}"
    yield "a 21st day, warm", training(folder / "second", RANKER, features, warm, train=paths[-1])


def negatives(folder: Path, rows: int) -> Steps:
    days, sampled = write_days(folder, rows, range(DAYS)), {"item": "item", "count": 2}
    features = HASHED | {"item": {"type": "id"}}
    yield "two negatives", training(folder / "run", RANKER, features, train=days, negatives=sampled)


def write_csv(path: Path, rows: int) -> str:
    with pyarrow.csv.CSVWriter(path, day_of(0, DAYS).schema) as writer:
        for day in range(DAYS):
            writer.write_table(day_of(day, rows))
    return str(path)


def small_run(folder: Path, seed: int) -> str:
    run, days = folder / f"run-{seed}", write_days(folder, 20_000, range(DAYS, DAYS + 1))
    options = f"seed={seed}", "train.batch_size=32768", "evaluation.user=user"
    on_ranks(1, training(run, RANKER, HASHED, *options, train=days))
    return str(run)


def predict(folder: Path, rows: int) -> Steps:
    run, log = small_run(folder, 0), write_csv(folder / "log.csv", rows)
    yield "one CSV file", partial(command, "predict", run, log, f"--output={folder}/out.parquet")


def compare(folder: Path, rows: int) -> Steps:
    """A rank holds its share of the scores, so try fewer `--rows` than for the other cases."""
    runs, log = [small_run(folder, seed) for seed in (0, 1)], write_csv(folder / "log.csv", rows)
    yield "one CSV file", partial(recpatch.compare, *runs, log)


def megabytes_in(folder: Path) -> float:
    files = {stat.st_ino: stat.st_size for stat in map(Path.stat, folder.rglob("*"))}
    return sum(files.values()) / 2**20


def measure(case: Callable[[Path, int], Steps], rows: int, ranks: int) -> dict[str, list[float]]:
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, step in case(Path(scratch), rows):
            before, costs = megabytes_in(Path(scratch)), on_ranks(ranks, step)
            figures[name] = [
                max(cost.private_mb for cost in costs),
                megabytes_in(Path(scratch)) - before,
                max(cost.cpu_s for cost in costs),
                sum(cost.cpu_s for cost in costs),
                max(cost.silent_s for cost in costs),
            ]
    return figures


CASES = {
    case.__name__: case for case in (histories, windows, vocabulary, negatives, predict, compare)
}
HEADER = "peak MB of a rank", "disk MB", "CPU-s of a rank", "of all", "longest silence"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help=", ".join(CASES))
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    added_rows = arguments.rows[1] - arguments.rows[0]
    for name in arguments.cases:
        few, many = (measure(CASES[name], rows, arguments.ranks) for rows in arguments.rows)
        table = []
        for step in few:
            pairs = [f"{a:,.1f} to {b:,.1f}" for a, b in zip(few[step], many[step], strict=True)]
            memory, _, seconds, *_ = np.subtract(many[step], few[step]) / added_rows
            table.append([step, *pairs, f"{memory * 2**20:.1f}", f"{seconds * 1e6:.2f}"])
        print(format_table([name, *HEADER, "bytes a row", "us a row"], table), flush=True)
