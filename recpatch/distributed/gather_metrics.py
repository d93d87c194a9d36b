"""Bring each rank's numbers together."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

from recpatch.distributed.groups import Group, check_member, global_rank, members
from recpatch.distributed.strings import all_gather_strings
from recpatch.utils.formatting import format_table


@dataclass(frozen=True, repr=False)
class GatheredMetrics:
    """Each summary of a key covers the ranks that gave that key. Prints as a table."""

    ranks: list[int]
    per_rank: list[dict[str, float]]
    mean: dict[str, float]
    sum: dict[str, float]
    min: dict[str, float]
    max: dict[str, float]

    def __repr__(self) -> str:
        rows = dict(zip(map(str, self.ranks), self.per_rank, strict=True))
        rows.update(mean=self.mean, sum=self.sum, min=self.min, max=self.max)
        return format_table(
            ["rank", *self.mean],
            ([label, *map(values.get, self.mean)] for label, values in rows.items()),
        )


def gather_metrics(
    values: Mapping[str, SupportsFloat],
    weight: SupportsFloat = 1.0,
    dst: int | None = 0,
    group: Group = None,
) -> GatheredMetrics | None:
    """Summarise every rank's `values` on global rank `dst`, or on all ranks if it is None.

    `weight`, such as the rank's row count, weighs the mean. Other ranks get None.
    """
    if dst is not None:
        check_member("dst", dst, group)
    # Every rank reads every report, so that one rank's bad value raises on all of them.
    reports = [json.loads(text) for text in all_gather_strings(_report(values, weight), group)]
    ranks = members(group)
    for rank, report in zip(ranks, reports, strict=True):
        if "error" in report:
            raise ValueError(f"gather_metrics on rank {rank}: {report['error']}")
    if dst is not None and global_rank() != dst:
        return None

    by_key: dict[str, list[tuple[float, float]]] = {}
    for report in reports:
        for key, value in report["values"].items():
            pairs = by_key.setdefault(key, [])
            # The mean of no rows is NaN, and says nothing about the other ranks.
            if report["weight"] > 0 or not math.isnan(value):
                pairs.append((value, report["weight"]))
    return GatheredMetrics(
        ranks=ranks,
        per_rank=[report["values"] for report in reports],
        mean={key: _weighted_mean(pairs) for key, pairs in by_key.items()},
        sum={key: _reduce(sum, pairs) for key, pairs in by_key.items()},
        min={key: _reduce(min, pairs) for key, pairs in by_key.items()},
        max={key: _reduce(max, pairs) for key, pairs in by_key.items()},
    )


def _report(values: Mapping[str, SupportsFloat], weight: SupportsFloat) -> str:
    try:
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            raise ValueError("values must be a dict with str keys")
        numbers = {key: _number(repr(key), value) for key, value in values.items()}
        share = _number("weight", weight)
        if not 0 <= share < math.inf:
            raise ValueError(f"weight must be finite and at least 0, not {share}")
    except ValueError as error:
        return json.dumps({"error": str(error)})
    return json.dumps({"values": numbers, "weight": share})


def _number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str | bytes):
            raise TypeError
        return int(number) if isinstance(number, int) else float(number)
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(f"{name} must be a number or a scalar tensor, not {value!r:.80}") from None


def _weighted_mean(pairs: list[tuple[float, float]]) -> float:
    total = sum(weight for _, weight in pairs)
    return sum(value * weight for value, weight in pairs if weight) / total if total else math.nan


def _reduce(reduce: Callable[[list[float]], float], pairs: list[tuple[float, float]]) -> float:
    values = [value for value, _ in pairs]
    # Python's min and max keep or drop a NaN by its position.
    return math.nan if not values or any(map(math.isnan, values)) else reduce(values)
