"""Example data that needs no download."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from recpatch.errors import UserError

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
    return _write_new(folder, {"items.csv": catalogue, "events.csv": events})


def _write_new(folder: Path, tables: dict[str, dict[str, object]]) -> list[Path]:
    paths = [folder / name for name in tables]
    for path in filter(Path.exists, paths):
        raise UserError(f"{path} exists already; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, columns in zip(paths, tables.values(), strict=True):
            unfinished = path.with_name(f".{path.name}")
            pyarrow.csv.write_csv(pa.table(columns), unfinished)
            unfinished.rename(path)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error}") from None
    return paths
