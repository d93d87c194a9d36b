"""`recpatch compare`: the difference between two runs' metrics on the same rows."""

import json
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from recpatch.config.changes import differing_values
from recpatch.config.entities import user_column
from recpatch.config.layout import Layout
from recpatch.config.schema.tasks import Direction
from recpatch.console import printable
from recpatch.distributed.auc import owners_of
from recpatch.distributed.exchange import send_rows, sum_over_ranks
from recpatch.distributed.failures import fail_together
from recpatch.distributed.groups import Group
from recpatch.distributed.world import World
from recpatch.errors import UserError, suggest
from recpatch.features.statistics import is_among
from recpatch.inference.evaluation_data import EvaluationData
from recpatch.messages import collecting
from recpatch.read.ids import MISSING
from recpatch.runs.trained_record import with_trained_rows
from recpatch.runs.trained_run import TrainedRun
from recpatch.tasks.evaluation import (
    MIN_UNITS,
    NO_VALUE,
    ScoredSet,
    Segments,
    difference_margins,
    resampling_units,
    warn_unless_finite,
)
from recpatch.training.session import torchrec_session

log = logging.getLogger(__name__)

# A difference of less than this share of the metric may be rounding, however sure it is.
_ROUNDING = 1e-6
# Ids stand in for the users only if they are many, and none has a large share of the rows.
_MIN_STAND_INS = 30
_MAX_SHARE_OF_ONE = 0.1


def shared_tasks(a: TrainedRun, b: TrainedRun) -> list[str]:
    """Return the tasks to compare. Raises UserError if the configs rule a comparison out."""
    tasks_a, tasks_b = a.layout.tasks, b.layout.tasks
    tasks = [n for n, task in tasks_a.items() if n in tasks_b and tasks_b[n].type == task.type]
    if not tasks:
        of_a, of_b = (
            ", ".join(f"{name} ({task.type})" for name, task in of_run.items())
            for of_run in (tasks_a, tasks_b)
        )
        raise UserError(f"the runs share no task of one name and type: A has {of_a}, B has {of_b}")
    return tasks


def share_negatives(a: TrainedRun, b: TrainedRun) -> None:
    """Have both runs draw `data.negatives` among the items that both were trained on."""
    if not (a.layout.data.negatives and b.layout.data.negatives):
        return
    of_a, of_b = (run.catalogue.codes[run.catalogue.counts > 0] for run in (a, b))
    shared = of_a[is_among(of_a, of_b)]
    if len(shared) < 2:
        raise UserError("data.negatives needs two items that both runs were trained on")
    for run in (a, b):
        is_shared = is_among(run.catalogue.codes, shared)[: len(run.catalogue.trained_counts)]
        run.catalogue = replace(run.catalogue, trained_counts=is_shared.astype(np.int64))


def compare_runs(
    data_a: EvaluationData,
    data_b: EvaluationData,
    tasks: list[str],
    world: World,
    allow_trained_rows: bool,
) -> dict[str, Any]:
    """Every rank must call this, and gets the result."""
    shared_sets = [name for name in data_a.set_names if name in data_b.set_names]
    if not shared_sets:
        sets = f"A has only its {data_a.set_names[0]} set and B its {data_b.set_names[0]} set"
        raise UserError(f"{sets}; name a file that neither was trained on, to score both on it")
    set_name, gathered = shared_sets[-1], []
    for name, data in (("A", data_a), ("B", data_b)):
        if not allow_trained_rows:
            data.run.saved.context = with_trained_rows(data.run.saved, data.run.layout, world)
            data.watch_for_trained_rows()
        with torchrec_session(world, data.run.layout):
            from recpatch.inference.paired_rows import check_same_rows, score_and_gather

            gathered.append(score_and_gather(data, set_name, world))
        if not allow_trained_rows:
            _refuse_trained_rows(name, data, set_name, world)
    a, b = gathered
    with fail_together(world.control):
        check_same_rows(a, b, set_name, tasks)
        # NaN scores would let B pass a release gate. In A they get a note, so B can replace it.
        with collecting() as problems:
            warn_unless_finite(b.scored.loss)
        if problems.warnings:
            raise UserError(f"for B, {problems.warnings[0]}")

    layout_a, layout_b = data_a.run.layout, data_b.run.layout
    user = user_column(layout_a) or user_column(layout_b)
    segments = _joint_known_or_new(a.known_or_new, b.known_or_new) | a.by_column | b.by_column
    segments_a, segments_b = a.scored.segment_values(segments), b.scored.segment_values(segments)
    directions = _metrics_to_compare(layout_a, layout_b, tasks, a.values, b.values)

    users = (a if user_column(layout_a) else b).scored.entities[:, 0]
    user_name = user.name if user and _count(users != MISSING, world.control) else None
    if not user and (user_name := _likeliest_users(ids := b.other_ids | a.other_ids, a.scored)):
        users = ids[user_name]
    _, units = resampling_units(users, a.scored.numbers, world.control)
    pair = _Pair(a.scored, b.scored, users, directions)
    of_all_rows = pair.compare(a.values, b.values, np.ones(len(users), bool))
    of_segments = pair.compare_segments(segments_a, segments_b, segments)

    def as_json() -> str:
        with collecting() as collected:
            _warn_of_limits(data_a, data_b, a.scored.loss, tasks)
            _warn_of_resampling(user_name, units, is_guess=not user)
        result = {
            "a": str(data_a.run.folder),
            "b": str(data_b.run.folder),
            "set": set_name,
            "gate": _gating_metric(layout_a, layout_b, directions),
            **of_all_rows,
            "resampled": {"user": user_name, "units": units},
            "segments": of_segments,
            "config": differing_values(layout_a, layout_b),
            "notes": collected.warnings,
        }
        return json.dumps(result)

    return json.loads(world.on_first_rank(as_json))


def _refuse_trained_rows(name: str, data: EvaluationData, set_name: str, world: World) -> None:
    counts = data.trained_rows(set_name)
    with fail_together(world.control):
        for place, count in counts.items():
            parents = ", or a run that it began from," if data.run.layout.train.warm_start else ""
            raise UserError(
                f"{name} ({data.run.folder}){parents} was trained on about {count:,} rows of "
                f"{place}, which flatters it; name data that neither run has seen. If these are "
                "new events that only look the same, add --allow-trained-rows"
            )


def _count(flags: np.ndarray, group: Group) -> int:
    return int(sum_over_ranks(torch.tensor(np.count_nonzero(flags)), group))


def _likeliest_users(ids: dict[str, np.ndarray], scored: ScoredSet) -> str | None:
    """Return the column with the most ids, among those whose ids have several rows each."""
    sizes = {}
    for name, of_rows in sorted(ids.items()):
        own = torch.from_numpy(of_rows[of_rows != MISSING])
        own = send_rows(own, owners_of(own, scored.group), scored.group)
        _, counts = np.unique(own.numpy(), return_counts=True)
        local = [len(counts), len(own), np.count_nonzero(counts > _MAX_SHARE_OF_ONE * scored.rows)]
        distinct, rows, large = sum_over_ranks(torch.tensor(local), scored.group).tolist()
        if distinct >= _MIN_STAND_INS and not large and rows >= 1.5 * distinct:
            sizes[name] = distinct
    return max(sizes, key=sizes.__getitem__, default=None)


def _gating_metric(
    a: Layout, b: Layout, directions: dict[str, dict[str, Direction | None]]
) -> str | None:
    """Return TASK/METRIC: the one that B stops by, or else A, or else the first task's first."""
    judged = [(task, name) for task, of in directions.items() for name, way in of.items() if way]
    stopping = [
        layout.stopping_metrics()[layout.train.early_stopping.metric][0]
        for layout in (b, a)
        if layout.train.early_stopping
    ]
    return next(("/".join(keys) for keys in (*stopping, *judged) if keys in judged), None)


class _Pair:
    """Two runs' scores of the same rows, of which each rank has some. Every rank must call it."""

    def __init__(
        self,
        a: ScoredSet,
        b: ScoredSet,
        users: np.ndarray,
        directions: dict[str, dict[str, Direction | None]],
    ) -> None:
        self._a = a
        self._b = b
        self._users = users
        self._directions = directions

    def compare(
        self, values_a: dict[str, Any], values_b: dict[str, Any], flags: np.ndarray
    ) -> dict[str, Any]:
        """Compare the metrics of the flagged rows.

        `judged` names those with a direction and an interval. `better` and `worse` are among them.
        """
        result: dict[str, Any] = {
            "rows": _count(flags, self._a.group),
            "metrics": {},
            "better": [],
            "worse": [],
            "judged": [],
        }
        for task, directions in self._directions.items():
            of_a = self._a.of_segment(self._a.metrics[task], flags)
            of_b = self._b.of_segment(self._b.metrics[task], flags)
            rows = self._a.positions_of(of_a)
            users, numbers = self._users[rows], self._a.numbers[rows]
            margins = difference_margins(of_a, of_b, users, numbers, self._a.group)
            result["metrics"][task] = {}
            for name, direction in directions.items():
                entry = _entry(values_a[task][name], values_b[task][name], margins.get(name))
                result["metrics"][task][name] = entry
                if direction is None or entry["low"] is None:
                    continue
                result["judged"].append(f"{task}/{name}")
                if verdict := _verdict(entry, direction):
                    result[verdict].append(f"{task}/{name}")
        return result

    def compare_segments(
        self, values_a: dict[str, Any], values_b: dict[str, Any], segments: Segments
    ) -> dict[str, dict[str, Any]]:
        results: dict[str, dict[str, Any]] = {title: {} for title in values_a}
        for title, by_name in values_a.items():
            for name in by_name:
                metrics = by_name[name]["metrics"], values_b[title][name]["metrics"]
                results[title][name] = self.compare(*metrics, segments[title][name])
        return results


def _entry(a: float | None, b: float | None, margin: float | None) -> dict[str, float | None]:
    entry = {"a": a, "b": b, "difference": None, "low": None, "high": None}
    if a is not None and b is not None:
        entry["difference"] = b - a
        if margin is not None:
            entry["low"] = b - a - margin
            entry["high"] = b - a + margin
    return entry


def _verdict(entry: dict[str, Any], direction: Direction) -> str | None:
    if entry["low"] <= 0 <= entry["high"]:
        return None
    if abs(entry["difference"]) <= _ROUNDING * abs(entry["a"]):
        return None
    return "better" if (entry["difference"] > 0) == (direction == "max") else "worse"


def _metrics_to_compare(
    a: Layout, b: Layout, tasks: list[str], values_a: dict[str, Any], values_b: dict[str, Any]
) -> dict[str, dict[str, Direction | None]]:
    """By task, return the direction of each metric that both runs have and define alike."""

    def definition(layout: Layout, task: str, metric: str) -> object:
        options = layout.pointwise_tasks.get(task)
        if options is None:
            user = user_column(layout)
            return user.name if user and metric.startswith("user_") else None
        if own := (options.metrics or {}).get(metric):
            return own.function, own.group_by
        return options.group_column if metric == "grouped_auc" else None

    metrics: dict[str, dict[str, Direction | None]] = {}
    for task in tasks:
        directions = a.metric_directions(task)
        metrics[task] = {
            name: directions.get(name)
            for name in values_a[task]
            if name in values_b[task] and definition(a, task, name) == definition(b, task, name)
        }
    return metrics


def _joint_known_or_new(of_a: Segments, of_b: Segments) -> Segments:
    """Runs that were trained on other rows may know other ids."""
    segments = {}
    for title in {**of_a, **of_b}:
        a, b = of_a.get(title) or of_b[title], of_b.get(title) or of_a[title]
        segments[title] = {
            "known": a["known"] & b["known"],
            "known to A only": a["known"] & b["new"],
            "known to B only": a["new"] & b["known"],
            "new": a["new"] & b["new"],
            NO_VALUE: a[NO_VALUE] | b[NO_VALUE],
        }
    return segments


def _warn_of_limits(a: EvaluationData, b: EvaluationData, loss_a: float, tasks: list[str]) -> None:
    with collecting() as of_a:
        a.warn_of_limits()
        warn_unless_finite(loss_a)
    with collecting() as of_b:
        b.warn_of_limits()
    for name, own, other in (("A", of_a, of_b), ("B", of_b, of_a)):
        for warning in own.warnings:
            log.warning(warning if warning in other.warnings else f"for {name}, {warning}")
    others = [name for name in {**a.run.layout.tasks, **b.run.layout.tasks} if name not in tasks]
    if others:
        log.warning(f"the runs do not share these tasks, which are left out: {', '.join(others)}")


def _warn_of_resampling(user: str | None, units: int, is_guess: bool) -> None:
    remedy = "name the users' column with --set evaluation.user=COLUMN"
    if units < MIN_UNITS:
        problem = f"an interval needs {MIN_UNITS} users or rows to resample, and there are {units}"
        log.warning(f"{problem}. If {user!r} holds no users, {remedy}" if user else problem)
    elif user is None:
        log.warning(f"the intervals are too narrow if a user has several rows; if so, {remedy}")
    elif is_guess:
        log.warning(f"{user!r} is taken for the users, whose rows are alike; else {remedy}")


def fails_gate(result: dict[str, Any], names: list[str]) -> bool:
    """Return whether B is surely worse. Raises UserError if the chosen metrics cannot tell.

    Each metric may raise a false alarm, so without `names` only one counts.
    """
    gating = _chosen_metrics(names, result["metrics"]) if names else {result["gate"]} - {None}
    if worse := sorted(gating & set(result["worse"])):
        log.info(printable(f"B fails the gate, by {', '.join(worse)}."))
        return True
    unjudged = gating - set(result["judged"])
    if unjudged or not gating:
        raise UserError(
            f"--fail-if-worse cannot judge {', '.join(sorted(unjudged)) or 'these runs'}: it needs "
            "a metric with a 95% interval, in which either more or less is better"
        )
    log.info(printable(f"B passes the gate, by {', '.join(sorted(gating))}."))
    return False


def _chosen_metrics(names: list[str], by_task: dict[str, Any]) -> set[str]:
    """Return TASK/METRIC for each metric that `names` means."""
    metrics = {f"{task}/{metric}": metric for task in by_task for metric in by_task[task]}
    for name in names:
        if name not in (*metrics, *metrics.values()):
            raise UserError(f"--metric: the runs share no {name!r}; {suggest(name, metrics)}")
    return {full for full, metric in metrics.items() if {full, metric} & set(names)}
