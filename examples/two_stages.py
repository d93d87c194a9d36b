"""Retrieve 100 items with one bundle, and rank them with another.

    recpatch data demo data/demo
    python examples/two_stages.py data/demo runs/two_stages

Each user's last click is held out of both models. HR@10 is how often it is among the first ten.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import recpatch

CANDIDATES = 100

FEATURES = {
    "user": {"type": "id"},
    "item": {"type": "id"},
    "tags": {"type": "id", "separator": "|", "pooling": "mean"},
    "price": {"type": "number", "transform": "log1p"},
    "clicks": {"type": "history", "of": "item", "max_length": 20},
}
RETRIEVER = {
    "tasks": {"next": {"type": "retrieval", "item": "item", "negatives": 256}},
    "model": {"type": "two_tower", "embedding_dim": 16},
}
RANKER = {
    "data": {"negatives": {"item": "item", "count": 4}},
    "tasks": {
        # The log has no such column: its rows are the clicks, and the negatives are not.
        "click": {"type": "binary"},
        "long_visit": {"type": "binary", "column": "seconds", "at_least": 30},
    },
    "model": {"type": "mmoe", "embedding_dim": 16, "hidden": [64, 32]},
}


def train_and_load(stage: dict[str, Any], data: Path, clicks: Path, folder: Path) -> Any:
    files = {
        "train": str(clicks),
        "join": [{"path": str(data / "items.csv"), "key": "item"}],
        "history": {"user": "user", "time": "timestamp"},
        "split": {"by": "last"},
    }
    run, bundle = folder / "run", folder / "bundle"
    recpatch.train(
        {
            **stage,
            "output_dir": str(run),
            "data": files | stage.get("data", {}),
            "features": FEATURES,
            "train": {"batch_size": 512, "epochs": 3, "log_every": 100},
        }
    )
    subprocess.run([sys.executable, "-m", "recpatch", "export", run, bundle], check=True)
    return recpatch.load(bundle)


def rank(ranker: Any, queries: pa.Table, candidates: pa.ListArray) -> list[np.ndarray]:
    """Score all pairs of a query and a candidate in one call, and sort each query's candidates."""
    pairs = queries.take(candidates.value_parent_indices())
    pairs = pairs.append_column("item", candidates.flatten())
    scores = ranker.predict(pairs)["click"].to_numpy()
    by_query = np.split(scores, candidates.offsets.to_numpy()[1:-1])
    return [
        np.array(items)[np.argsort(-of_items)]
        for items, of_items in zip(candidates.to_pylist(), by_query, strict=True)
    ]


def main(data: Path, folder: Path) -> None:
    events = pyarrow.csv.read_csv(data / "events.csv")
    clicks = events.filter(pc.field("clicked") == 1).drop_columns("clicked")
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(clicks, folder / "clicks.csv")
    retriever = train_and_load(RETRIEVER, data, folder / "clicks.csv", folder / "retriever")
    ranker = train_and_load(RANKER, data, folder / "clicks.csv", folder / "ranker")

    # A query's time keeps the held-out click out of its history.
    aggregations = [("item", "last"), ("timestamp", "last"), ("item", "count")]
    last = clicks.group_by("user", use_threads=False).aggregate(aggregations)
    last = last.filter(pc.field("item_count") >= 3)
    queries = pa.table({"user": last["user"], "timestamp": last["timestamp_last"]})
    retrieved = retriever.predict(queries, k=CANDIDATES)["next"].combine_chunks()
    lists = {"retrieval": retrieved.to_pylist(), "both stages": rank(ranker, queries, retrieved)}
    for name, found in lists.items():
        targets = last["item_last"].to_pylist()
        hits = [target in items[:10] for target, items in zip(targets, found, strict=True)]
        print(f"HR@10 of {name}: {np.mean(hits):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
