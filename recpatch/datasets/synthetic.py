"""Example data that needs no download."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from recpatch.data.columns.ids import splitmix64
from recpatch.utils.atomic_io import write_new

_BLOCK_ROWS = 2**16
_TAGS = np.array(["books", "games", "garden", "kitchen", "music", "outdoor", "sports", "toys"])


def write_demo(folder: Path, rows: int = 100_000, seed: int = 0) -> list[Path]:
    """A shop's log. Clicks follow from users' tastes, items' tags and appeal, and the price."""
    random = np.random.default_rng(seed)
    users, items = max(10, rows // 200), max(10, rows // 100)
    tags = random.random((items, len(_TAGS))).argsort(axis=1) < random.integers(1, 4, (items, 1))
    price = np.round(random.lognormal(3, 0.8, items), 2)
    appeal, eagerness = random.normal(0, 0.8, items), random.normal(0, 0.8, users)
    taste = random.normal(0, 1.2, (users, len(_TAGS)))

    user = random.integers(users, size=rows)
    popularity = 1 / np.arange(10, items + 10)
    item = random.choice(items, rows, p=popularity / popularity.sum())
    match = (taste[user] * tags[item]).sum(axis=1) / tags[item].sum(axis=1)
    score = match + appeal[item] + eagerness[user] - 0.6 * (np.log(price[item]) - 3) - 1
    events = {
        "user": np.char.add("u", user.astype(str)),
        "item": item,
        "timestamp": 1_700_000_000 + np.sort(random.integers(30 * 86_400, size=rows)),
        "clicked": (random.logistic(size=rows) < score).astype(np.int8),
        "seconds": np.round(np.maximum(0, 20 + 6 * score + random.normal(0, 4, rows)), 1),
    }
    catalogue = {
        "item": np.arange(items),
        "tags": ["|".join(_TAGS[chosen]) for chosen in tags],
        "price": price,
    }
    return write_new(folder, {"items.csv": [_as_csv(catalogue)], "events.csv": [_as_csv(events)]})


def write_criteo(folder: Path, rows: int = 409_600, seed: int = 0) -> list[Path]:
    """In the form of Criteo's raw logs: a label, 13 counts and 26 hex ids, tabs, and no header."""
    sizes = [min(_BLOCK_ROWS, rows - start) for start in range(0, rows, _BLOCK_ROWS)]
    blocks = (_criteo_block(np.random.default_rng([seed, n]), size) for n, size in enumerate(sizes))
    return write_new(folder, {"train.tsv": blocks})


def _criteo_block(random: np.random.Generator, rows: int) -> bytes:
    counts = random.lognormal(1, 1.5, (13, rows)).astype(np.int64)
    ranks = random.zipf(1.1, (26, rows)) % (10 ** (1 + np.arange(26) % 6))[:, None]
    ids = (splitmix64(ranks * 26 + np.arange(26)[:, None]) >> np.uint64(32)).astype(">u4")
    score = (ids[:12] / 2**31 - 1).sum(axis=0) / 2 + np.log1p(counts[:2]).sum(axis=0) / 3 - 2
    columns = [pa.array((random.logistic(size=rows) < score).astype(np.int8))]
    columns += [pa.array(column, mask=random.random(rows) < 0.1) for column in counts]
    for column in ids:
        digits = np.frombuffer(column.tobytes().hex().encode(), "S8")
        columns.append(pa.array(digits, mask=random.random(rows) < 0.02).cast(pa.string()))
    named = {str(index): column for index, column in enumerate(columns)}
    return _as_csv(named, delimiter="\t", include_header=False, quoting_style="none")


def _as_csv(columns: dict[str, Any], **options: Any) -> bytes:
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns), sink, pyarrow.csv.WriteOptions(**options))
    return sink.getvalue().to_pybytes()
