"""Gather each rank's metrics, and summarise them over the ranks."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

from recpatch.distributed.groups import Group, check_member, global_rank, members
from recpatch.distributed.strings import all_gather_strings
from recpatch.utils.formatting import format_table


@dataclass(frozen=True, repr=False)
class GatheredMetrics:
    """The result of `gather_metrics`, which prints as a table.

    The summaries of a metric cover the ranks that reported it.

    Attributes:
        ranks: The global ranks of the group, in the group's order.
        per_rank: The metrics of each of `ranks`.
        mean: The mean of each metric, weighted by the ranks' weights.
        sum: The unweighted sum of each metric.
        min: The lowest value of each metric.
        max: The highest value of each metric.
    """

    ranks: list[int]
    per_rank: list[dict[str, float]]
    mean: dict[str, float]
    sum: dict[str, float]
    min: dict[str, float]
    max: dict[str, float]

    def __repr__(self) -> str:
        by_label = dict(zip(map(str, self.ranks), self.per_rank, strict=True))
        by_label.update(mean=self.mean, sum=self.sum, min=self.min, max=self.max)
        names = list(self.mean)
        rows = [[label, *map(metrics.get, names)] for label, metrics in by_label.items()]
        return format_table(["rank", *names], rows)


class _Sample(NamedTuple):
    """One rank's value of a metric, with that rank's weight."""

    value: float
    weight: float


def gather_metrics(
    values: Mapping[str, SupportsFloat],
    weight: SupportsFloat = 1.0,
    dst: int | None = 0,
    group: Group = None,
) -> GatheredMetrics | None:
    """Gather the metrics of all ranks, with their mean, sum, minimum and maximum.

    Every rank of `group` must call this. It also works without a process group.

    Args:
        values: This rank's metrics by name, as numbers or one-element tensors. Ranks may report
            different names.
        weight: This rank's weight in the mean, such as its number of rows. A NaN from a rank of
            weight 0 is left out of the summaries.
        dst: The global rank that gets the result, or None for every rank.
        group: The process group. The default is all ranks.

    Returns:
        The gathered metrics on `dst`, and None on the other ranks.

    Raises:
        ValueError: On every rank, if any rank's `values` is not a mapping from str to numbers,
            or its `weight` is negative or not finite. Also if `dst` or this rank is not in
            `group`.
    """
    if dst is not None:
        check_member("dst", dst, group)
    # Every rank reads every report, so that one rank's bad value raises on all of them.
    local_report = json.dumps(_make_report(values, weight))
    reports = [json.loads(text) for text in all_gather_strings(local_report, group)]
    ranks = members(group)
    for rank, report in zip(ranks, reports, strict=True):
        if "error" in report:
            raise ValueError(f"gather_metrics on rank {rank}: {report['error']}")
    if dst is not None and global_rank() != dst:
        return None
    return _summarise(ranks, reports)


def _make_report(values: Mapping[str, SupportsFloat], weight: SupportsFloat) -> dict[str, Any]:
    """Return the values and the weight as plain numbers, or else what is wrong with them."""
    try:
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise ValueError("values must be a dict with str keys")
        numbers = {name: _to_number(repr(name), value) for name, value in values.items()}
        rank_weight = _to_number("weight", weight)
        if not 0 <= rank_weight < math.inf:
            raise ValueError(f"weight must be finite and at least 0, not {rank_weight}")
    except ValueError as error:
        return {"error": str(error)}
    return {"values": numbers, "weight": rank_weight}


def _to_number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str | bytes):  # float() would parse it.
            raise TypeError
        # An integer stays one, so that large counts add up exactly.
        return int(number) if isinstance(number, int) else float(number)
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(f"{name} must be a number or a scalar tensor, not {value!r:.80}") from None


def _summarise(ranks: list[int], reports: list[dict[str, Any]]) -> GatheredMetrics:
    by_name: dict[str, list[_Sample]] = {}
    for report in reports:
        for name, value in report["values"].items():
            samples = by_name.setdefault(name, [])
            # A rank without rows reports NaN as its mean, which must not spoil the summaries.
            if report["weight"] > 0 or not math.isnan(value):
                samples.append(_Sample(value, report["weight"]))
    return GatheredMetrics(
        ranks=ranks,
        per_rank=[report["values"] for report in reports],
        mean={name: _weighted_mean(samples) for name, samples in by_name.items()},
        sum={name: _reduce(sum, samples) for name, samples in by_name.items()},
        min={name: _reduce(min, samples) for name, samples in by_name.items()},
        max={name: _reduce(max, samples) for name, samples in by_name.items()},
    )


def _weighted_mean(samples: list[_Sample]) -> float:
    total_weight = sum(sample.weight for sample in samples)
    if total_weight == 0:
        return math.nan
    weighted_sum = sum(sample.value * sample.weight for sample in samples if sample.weight > 0)
    return weighted_sum / total_weight


def _reduce(reduction: Callable[[list[float]], float], samples: list[_Sample]) -> float:
    values = [sample.value for sample in samples]
    # Python's min and max would keep or drop a NaN depending on its position.
    if not values or any(math.isnan(value) for value in values):
        return math.nan
    return reduction(values)
