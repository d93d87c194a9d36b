"""The time and the private memory of encoding Criteo-shaped rows and reading one epoch of them."""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from recpatch.config.loader import load_config
from recpatch.data.collate import rank_batch
from recpatch.data.prepare.dataset import prepare_dataset
from recpatch.data.prepare.resolve_config import open_source
from recpatch.data.sampler import GlobalBatchSampler
from recpatch.datasets.synthetic import write_criteo
from recpatch.utils.formatting import format_table

CONFIG = Path(__file__).parents[1] / "configs/criteo_dlrm.yaml"


def private_mb() -> float:
    """Without mapped files, whose pages the system shares and takes back."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(folder: str) -> tuple[float, float]:
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(private_mb())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    config = load_config(CONFIG, [f"data.root={folder}", f"output_dir={folder}/run"])
    rows = prepare_dataset(open_source(config)).sets["train"]
    order = GlobalBatchSampler(len(rows), config.train.batch_size, seed=0)
    for step in range(order.steps_per_epoch):
        rank_batch(config, rows, order.rows(step), 0, 1)
    done.set()
    return time.perf_counter() - started, max(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000, help="and then ten times as many")
    counts, found = [parser.parse_args().rows * factor for factor in (1, 10)], []
    for count in counts:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, fresh:
            write_criteo(Path(scratch), count)
            found.append(fresh.submit(measure, scratch).result())
    rows = [
        [f"{count:,}", round(s, 1), round(mb)] for count, (s, mb) in zip(counts, found, strict=True)
    ]
    rows.append(["ratio", *(round(large / small, 2) for small, large in zip(*found, strict=True))])
    print(format_table(["rows", "seconds", "peak private memory (MB)"], rows))
