"""The host's work in a step with 26 ZCH tables, over that with hashed ones: `[BATCH_SIZE]`.

A batch of 8 leaves almost nothing to compute, so a step's time is that of Python and of starting
kernels, which a GPU would not shorten. The models take turns in one process.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from recpatch.config.loader import load_config
from recpatch.data.loader import TrainingBatches
from recpatch.data.prepare.dataset import Dataset, prepare_dataset
from recpatch.data.prepare.resolve_config import open_source
from recpatch.data.sampler import GlobalBatchSampler
from recpatch.datasets.synthetic import write_criteo
from recpatch.distributed.world import World, join_world
from recpatch.sharding.sharded_model import ShardedModel
from recpatch.sharding.torchrec_setup import torchrec_session
from recpatch.utils.formatting import format_table

NUMBERS = [f"I{n}" for n in range(1, 14)]
IDS = [f"C{n}" for n in range(1, 27)]
TABLES = {
    "hashed": {"hash": 200_000},
    "ZCH": {"zch": 200_000},
    "ZCH, evict_every: 5": {"zch": 200_000, "evict_every": 5},
    "ZCH, 100 rows, which fill": {"zch": 100, "eviction": "lru"},
}
WARM_UP_ROUNDS, ROUNDS, STEPS_A_ROUND = 5, 30, 10


def prepare(data: Path, table: dict, batch_size: int, folder: Path) -> Dataset:
    config = {
        "output_dir": str(folder),
        "data": {"train": str(data), "columns": ["click", *NUMBERS, *IDS], "split": {}},
        "features": {name: {"type": "number", "transform": "log1p"} for name in NUMBERS}
        | {name: {"type": "id", **table} for name in IDS},
        "tasks": {"click": {"type": "binary"}},
        "model": {"type": "deepfm", "embedding_dim": 16, "hidden": [256, 128]},
        "train": {
            "batch_size": batch_size,
            "threads": 1,
            "sparse_optimizer": {"type": "rowwise_adagrad"},
        },
    }
    return prepare_dataset(open_source(load_config(config)))


def timed_rounds(dataset: Dataset, world: World) -> Iterator[float]:
    """Each `next` takes a round of steps, and returns the processor's milliseconds for a step."""
    model, rows = ShardedModel(dataset.encoder, world), dataset.training_rows()
    sampler = GlobalBatchSampler(len(rows), model.config.train.batch_size, 0)
    all_steps = range((WARM_UP_ROUNDS + ROUNDS) * STEPS_A_ROUND)
    batches = TrainingBatches(model.config, rows, sampler, dataset.catalogue)
    steps = model.train(batches.loader(all_steps, world.rank, world.size))
    while True:
        started = time.process_time()
        for _ in range(STEPS_A_ROUND):
            next(steps)
        yield 1000 * (time.process_time() - started) / STEPS_A_ROUND


def main(batch_size: int = 8) -> None:
    with tempfile.TemporaryDirectory() as name, join_world() as world:
        folder = Path(name)
        (data,) = write_criteo(folder, rows=max(4000, 25 * batch_size))
        datasets = [
            prepare(data, table, batch_size, folder / str(number))
            for number, table in enumerate(TABLES.values())
        ]
        with torchrec_session(world, datasets[0].encoder.config):
            timers = [timed_rounds(dataset, world) for dataset in datasets]
            rounds = [[next(timer) for timer in timers] for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    rounds = rounds[WARM_UP_ROUNDS:]
    lines = []
    for number, label in enumerate(TABLES):
        milliseconds = statistics.median(times[number] for times in rounds)
        ratio = statistics.median(times[number] / times[0] for times in rounds)
        lines.append([label, round(milliseconds, 1), round(ratio, 2)])
    print(format_table(["tables", "ms a step", "over hashed"], lines))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
