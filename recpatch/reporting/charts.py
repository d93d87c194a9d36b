"""A run's charts, each as an SVG element."""

import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from recpatch.runs.metrics_log import Record, scalars
from recpatch.utils.formatting import printable

# By name, the positions and the values.
Series = dict[str, tuple[list[float], list[float]]]

_MOST_POINTS, _MOST_NAMED_LINES = 500, 8
_COLOURS = {"train": "C0", "eval": "C1", "test": "C2"}
_NOT_METRICS = ("step", "epoch", "elapsed_s", "rows")
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "recpatch",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
}


def curves(records: list[Record]) -> Iterator[str]:
    held_out = (record for record in records if record["split"] != "train")
    names = {"loss": None} | {
        n: None for r in held_out for n, _ in scalars(r) if n not in _NOT_METRICS
    }
    by_split = {split: _series(records, split) for split in _COLOURS}
    for name in names:
        yield _lines(
            name, {split: found[name] for split, found in by_split.items() if name in found}
        )


def calibration(tasks: dict[str, list[dict[str, float]]]) -> Iterator[str]:
    for task, groups in tasks.items():
        rates = [[group[key] for group in groups] for key in ("predicted", "actual")]

        def draw(axes: Any, rates: list[list[float]] = rates) -> None:
            ends = [np.min(rates), np.max(rates)]
            axes.plot(ends, ends, color="0.7", linestyle="--", linewidth=1)
            axes.plot(*rates, marker="o", markersize=4)
            axes.set(xlabel="predicted rate, by tenths of the rows", ylabel="actual rate")

        yield _chart(task, draw)


def throughput(records: list[Record], ranks: list[dict[str, Any]]) -> Iterator[str]:
    speeds = _series(records, "train").get("rows_per_s", ([], []))
    yield _lines("rows a second, all ranks", {"train": speeds}, from_zero=True)
    for key, title in (
        ("rows_per_s", "rows a second"),
        ("data_wait_s", "seconds waiting for data"),
    ):

        def draw(axes: Any, key: str = key) -> None:
            axes.bar([rank["rank"] for rank in ranks], [rank[key] for rank in ranks], width=0.6)
            axes.set(xlabel="rank", xlim=(-0.7, len(ranks) - 0.3))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

        yield _chart(title, draw)


def zch(records: list[Record]) -> Iterator[str]:
    found = _series(records, "train")
    for key in ("occupancy", "hit_rate", "evictions"):
        ours = [name for name in found if name.startswith("zch/") and name.endswith(f"/{key}")]
        if ours:
            tables = {name[len("zch/") : -len(key) - 1]: found[name] for name in ours}
            yield _lines(key.replace("_", " "), tables, from_zero=True)


def _series(records: list[Record], split: str) -> Series:
    found: Series = {}
    for record in (record for record in records if record["split"] == split):
        for name, value in scalars(record):
            steps, values = found.setdefault(name, ([], []))
            steps.append(record["step"])
            values.append(value)
    return found


def _lines(title: str, series: Series, from_zero: bool = False) -> str:
    def draw(axes: Any) -> None:
        drawn = []
        for name, points in series.items():
            # Long runs are averaged down, or the page would grow with them.
            count = min(len(points[0]), _MOST_POINTS) or 1
            steps, values = ([part.mean() for part in np.array_split(p, count)] for p in points)
            marker = "o" if len(steps) < 30 else None
            drawn += axes.plot(steps, values, marker=marker, markersize=4, color=_COLOURS.get(name))
        if list(series) != ["train"] and len(series) <= _MOST_NAMED_LINES:
            axes.legend(drawn, list(map(_short, series)))
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.set_ylim(
            bottom=0 if from_zero else None, top=axes.get_ylim()[1] * 1.05 if from_zero else None
        )

    return _chart(title, draw)


def _chart(title: str, draw: Callable[[Any], None]) -> str:
    svg = io.StringIO()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About glyphs, which the browser has and matplotlib not.
        figure = Figure(figsize=(4.2, 2.9))
        axes = figure.add_axes((0.16, 0.16, 0.8, 0.73))
        axes.set_title(_short(title))
        axes.grid(axis="y", color="0.92")
        axes.set_axisbelow(True)
        draw(axes)
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= 44 else f"{name[:20]}…{name[-23:]}"
