"""Evaluate a set of rows over all ranks, by segment too, and bound two models' difference."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from recpatch.config.layout import Layout
from recpatch.data.batch import Batch
from recpatch.distributed.auc import places_over_ranks
from recpatch.distributed.exchange import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.errors import UserError
from recpatch.features.encoder import Encoder
from recpatch.features.profile import Profile, entity_columns
from recpatch.features.rows import Rows
from recpatch.read.ids import MISSING, positions_among
from recpatch.tasks.dense_model import DenseModel
from recpatch.tasks.head import ModelOutputs
from recpatch.tasks.metrics import Metric, MetricValues, RetrievalMetrics, RowValues
from recpatch.tasks.pointwise import PointwiseHead
from recpatch.tasks.retrieval import RetrievalHead
from recpatch.tasks.rules import POPULAR, Rules

log = logging.getLogger(__name__)

# The key of the calibration curves, in saved evaluations too. No task can have an empty name.
CURVES = ""

ScoredBatches = Iterable[tuple[Batch, ModelOutputs]]
# By what the rows are grouped, and then by each segment's name, a flag for each of a rank's rows.
Segments = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class ScoredSet:
    """What a pass over a set leaves on one rank. Every rank must call the methods that give values.

    Attributes:
        loss: The mean over all ranks.
        rows: The number of rows on all ranks.
        numbers: The numbers of this rank's rows in the set, in rising order.
        entities: The codes of their users and items.
        metrics: By task. Each has the `numbers` of its rows as a column.
        baselines: The same for the baseline, if that was asked for.
        rules: For retrieval, the same by simple rule. The baseline is one of them.
        is_repeat: Whether each row's user has had its item, if the rules can tell.
    """

    group: Group
    loss: float
    rows: int
    numbers: np.ndarray
    entities: np.ndarray
    metrics: dict[str, Metric]
    baselines: dict[str, Metric]
    rules: dict[str, RetrievalMetrics]
    is_repeat: np.ndarray | None
    # The log, the result and a segment that has all rows ask for the same values.
    _computed: dict[Metric, MetricValues] = field(default_factory=dict, init=False)

    def values(self) -> dict[str, Any]:
        """Return `loss`, `rows`, and each task's metrics under its name."""
        return {"loss": self.loss, "rows": self.rows, **self._compute(self.metrics)}

    def baseline_values(self) -> dict[str, MetricValues]:
        return self._compute(self.baselines)

    def values_of(self, metric: Metric) -> MetricValues:
        """Return a metric's values over the whole set, which are computed only once."""
        if metric not in self._computed:
            self._computed[metric] = metric.compute(self.group)
        return dict(self._computed[metric])

    def warn_of_masked_answers(self, set_name: str) -> None:
        flags = [m.column("masked") for m in self.metrics.values() if m.has_column("masked")]
        if flags and (count := int(sum_over_ranks(flags[0].sum(), self.group))):
            log.warning(
                f"mask_seen hides the answers of {count:,} of {self.rows:,} {set_name} rows "
                f"({count / self.rows:.1%}), whose user has had the item; they count as misses"
            )

    def calibration_curves(self) -> dict[str, list[dict[str, float]]]:
        curves = {task: m.calibration_curve(self.group) for task, m in self.metrics.items()}
        return {task: curve for task, curve in curves.items() if curve}

    def segment_values(self, segments: Segments) -> dict[str, dict[str, Any]]:
        """Return the `rows`, `metrics` and `baseline` of each segment that has rows."""
        results: dict[str, dict[str, Any]] = {}
        for title, flags_by_name in segments.items():
            for name, flags in flags_by_name.items():
                rows = int(sum_over_ranks(torch.tensor(np.count_nonzero(flags)), self.group))
                if rows:
                    part = flags if rows < self.rows else None
                    results.setdefault(title, {})[name] = {
                        "rows": rows,
                        "metrics": self._compute(self.metrics, part),
                        "baseline": self._compute(self.baselines, part),
                    }
        return results

    def of_segment(self, metric: Metric, flags: np.ndarray) -> Metric:
        """Keep the flagged rows of one of the metrics. One rank may call this alone."""
        return take_rows(metric, np.flatnonzero(flags[self.positions_of(metric)]))

    def positions_of(self, metric: Metric) -> np.ndarray:
        return np.searchsorted(self.numbers, metric.column("numbers").numpy())

    def _compute(
        self, metrics: dict[str, Metric], flags: np.ndarray | None = None
    ) -> dict[str, MetricValues]:
        if flags is None:
            return {task: self.values_of(metric) for task, metric in metrics.items()}
        return {task: self.of_segment(m, flags).compute(self.group) for task, m in metrics.items()}


def take_rows(metric: Metric, rows: np.ndarray) -> Metric:
    indices = torch.from_numpy(rows)
    return metric.map_rows(lambda column: column[indices])


class Baselines(NamedTuple):
    """What scores a set's rows without the model."""

    profile: Profile
    rules: Rules | None

    @classmethod
    def of(cls, encoder: Encoder, profile: Profile, rows: Rows) -> "Baselines":
        """`rows` are as for `Rules`."""
        layout = encoder.layout
        return cls(profile, Rules(layout, encoder.catalogue, rows) if layout.retrieval else None)


def score_set(
    dense_model: DenseModel,
    batches: ScoredBatches,
    group: Group,
    beside: Baselines | None = None,
) -> ScoredSet:
    """Every rank must call this."""
    metrics = {head.name: head.new_metric() for head in dense_model.tasks}
    baselines: dict[str, Any] = {}
    of_rules: dict[str, RetrievalMetrics] = {}
    for head in dense_model.tasks:
        if beside and isinstance(head, PointwiseHead):
            baselines[head.name] = head.new_baseline_metric()
        elif beside and beside.rules and isinstance(head, RetrievalHead):
            of_rules = {name: head.new_metric() for name in beside.rules.names}
            baselines[head.name] = of_rules[POPULAR]
    local = RowValues()
    loss_sum: Any = 0.0
    local_rows = 0
    for batch, outputs in batches:
        loss_sum = loss_sum + dense_model.evaluate(outputs, batch, metrics).double()
        local_rows += batch.real_rows
        local.add_columns({"numbers": batch.numbers_in_set(), "entities": batch.users_and_items()})
        for head in dense_model.tasks:
            if beside and isinstance(head, PointwiseHead):
                head.evaluate_baseline(batch, baselines[head.name], beside.profile)
            elif beside and beside.rules and isinstance(head, RetrievalHead):
                head.evaluate_rules(beside.rules, batch, of_rules)
                local.add_columns({"is_repeat": beside.rules.are_repeats(batch)})
    local_sums = torch.tensor([float(loss_sum), local_rows], dtype=torch.float64)
    loss, rows = sum_over_ranks(local_sums, group).tolist()
    if not rows:
        raise UserError("there are no rows to evaluate")
    numbers, entities = local.column("numbers").numpy(), local.column("entities").numpy()
    is_repeat = local.column("is_repeat").numpy() if local.has_column("is_repeat") else None
    return ScoredSet(
        group, loss / rows, int(rows), numbers, entities, metrics, baselines, of_rules, is_repeat
    )


def beside_the_rules(layout: Layout, scored: ScoredSet) -> dict[str, Any]:
    """Return a set's entry in a result's `rules`. Every rank must call this."""
    (model,) = scored.metrics.values()
    metrics, group = {"model": model, **scored.rules}, scored.group
    values = {name: scored.values_of(metric) for name, metric in metrics.items()}
    parts = {"all": {"rows": scored.rows, **values}}
    if scored.is_repeat is not None:
        for part, flags in (("repeats", scored.is_repeat), ("new", ~scored.is_repeat)):
            if rows := int(sum_over_ranks(torch.tensor(np.count_nonzero(flags)), group)):
                parts[part] = {"rows": rows}
                for name, metric in metrics.items():
                    of_part = cast(RetrievalMetrics, scored.of_segment(metric, flags))
                    parts[part][name] = of_part.compute_by_row(group)

    stopping = layout.train.early_stopping
    deciding = layout.stopping_metrics()[stopping.metric][0][-1] if stopping else "loss"
    if values["model"].get(deciding) is None:
        deciding = next(iter(values["model"]))
    best = max(scored.rules, key=lambda name: values[name][deciding] or 0)

    margins = difference_margins(metrics[best], model, scored.entities[:, 0], scored.numbers, group)
    margin = margins.get(deciding)
    return {"metric": deciding, "best": best, "margin": margin, **parts}


NO_VALUE = "(missing)"


def known_or_new(encoder: Encoder, profile: Profile, entities: np.ndarray) -> Segments:
    """Group rows by whether training had their user, and by whether it had their item."""
    segments = {}
    for column, codes in zip(entity_columns(encoder.layout), entities.T, strict=True):
        known = profile.known_ids(column) if column else None
        if column and known is not None:
            is_known = positions_among(known, codes) != MISSING
            is_missing = codes == MISSING
            segments[f"{column.name} (known or new)"] = {
                "known": is_known,
                "new": ~is_known & ~is_missing,
                NO_VALUE: is_missing,
            }
    return segments


def warn_of_unrecorded_ids(encoder: Encoder, profile: Profile) -> None:
    """Name the columns whose training ids the run did not record."""
    if encoder.layout.data.stream:  # It never does, since the lists would have no bound.
        return
    for column in filter(None, entity_columns(encoder.layout)):
        if profile.lacks_older_ids(column):
            log.warning(
                f"a run that this one was warm-started from has no list of its {column.name}, "
                "so ids that only that run had count as new"
            )
        if profile.known_ids(column) is None:
            log.warning(
                f"the run has no list of the training rows' {column.name}, "
                "so its known and new ids cannot be told apart"
            )


def warn_unless_finite(loss: float) -> None:
    """A ranking metric such as the AUC does not reveal NaN or infinite scores."""
    if not math.isfinite(loss):
        log.warning(
            f"the loss is {loss}, so some scores are not finite and no metric can be trusted; "
            "`recpatch predict` shows the rows, which may hold numbers far from those of training"
        )


# With fewer users or rows than this, resampling says little.
MIN_UNITS = 10
# More are pooled into so many, which leaves the spread as it is and a resample cheap.
_MAX_UNITS = 1009
_RESAMPLES = 400
# From this many rows on, fewer resamples are drawn. The interval widens to make up for it.
_MANY_ROWS = 200_000
_RESAMPLES_OF_MANY_ROWS = 100
# A metric gets an interval if it is defined in this share of the resamples.
_MIN_DEFINED_SHARE = 0.9
_RESAMPLES_AT_ONCE = 100


def resampling_units(
    users: np.ndarray, numbers: np.ndarray, group: Group
) -> tuple[np.ndarray, int]:
    """Number all ranks' users from 0, and count them. A row without one is a unit of its own."""
    has_user, units = users != MISSING, np.empty(len(users), np.int64)
    units[has_user], user_count = places_over_ranks(users[has_user], group)
    of_others, other_count = places_over_ranks(numbers[~has_user], group)
    units[~has_user] = user_count + of_others
    return units, user_count + other_count


def difference_margins(
    a: Metric, b: Metric, users: np.ndarray, numbers: np.ndarray, group: Group
) -> dict[str, float]:
    """Return half of the interval's width for each metric that has one. Every rank must call this.

    Both metrics hold the same rows, which have these users and numbers. A resample draws users
    with all of their rows, since those are alike, and both models are scored on it.
    """
    units, unit_count = resampling_units(users, numbers, group)
    units, unit_count = units % _MAX_UNITS, min(unit_count, _MAX_UNITS)
    if unit_count < MIN_UNITS:
        return {}
    resample_a, resample_b = (of.resampler(units, unit_count, group) for of in (a, b))
    rows = sum_over_ranks(torch.tensor(len(units)), group)
    total = _RESAMPLES if rows < _MANY_ROWS else _RESAMPLES_OF_MANY_ROWS
    random = np.random.default_rng(0)
    differences: dict[str, list[np.ndarray]] = {}
    for _ in range(0, total, _RESAMPLES_AT_ONCE):
        draws = random.integers(unit_count, size=(_RESAMPLES_AT_ONCE, unit_count))
        counts = np.array([np.bincount(draw, minlength=unit_count) for draw in draws], np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            of_a, of_b = resample_a(counts), resample_b(counts)
            for name in of_a.keys() & of_b.keys():
                differences.setdefault(name, []).append(of_b[name] - of_a[name])

    # The spread is itself an estimate, from few units and from few resamples.
    degrees_of_freedom = 1 / (1 / (unit_count - 1) + 1 / (total - 1))
    factor = t_quantile(degrees_of_freedom) * (unit_count / (unit_count - 1)) ** 0.5
    margins = {}
    for name, parts in differences.items():
        values = np.concatenate(parts)
        defined = values[np.isfinite(values)]
        if len(defined) >= _MIN_DEFINED_SHARE * total:
            margins[name] = factor * float(defined.std(ddof=1))
    return margins


def t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% point of Student's t, by the first terms of Fisher's expansion."""
    z = 1.959964
    first, second = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
    return z + first / degrees_of_freedom + second / degrees_of_freedom**2
