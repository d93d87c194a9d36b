"""Score a run for `compare`, deal its rows to the ranks, and check that two runs' are the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from recpatch.config.layout import columns_of
from recpatch.data.batch import NO_ID, Batch
from recpatch.distributed.exchange import route_to, sum_over_ranks
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.features.encoder import Encoder
from recpatch.features.profile import entity_columns
from recpatch.inference.evaluation_data import EvaluationData, NewData
from recpatch.inference.predict import load_model
from recpatch.read.ids import MISSING, class_codes
from recpatch.tasks.evaluation import ScoredSet, Segments, known_or_new, score_set
from recpatch.tasks.head import ModelOutputs
from recpatch.tasks.metrics import RowValues

_LABEL = "the label of "
_SAMPLED_ITEM = "the sampled item"
_WEIGHT = "the weight"


@dataclass(frozen=True)
class GatheredRun:
    """Each rank has one stretch of the rows, in the order of the data, whatever the batches were.

    Attributes:
        values: The metrics of the whole set, on every rank.
        identity: What two runs' rows must agree in, by its description.
        other_ids: If no column is known as the users', the ids of each that may be.
        skipped_rows: The number of bad rows of new data.
    """

    scored: ScoredSet
    values: dict[str, Any]
    known_or_new: Segments
    by_column: Segments
    identity: dict[str, np.ndarray]
    other_ids: dict[str, np.ndarray]
    skipped_rows: int


def score_and_gather(data: EvaluationData, set_name: str, world: World) -> GatheredRun:
    """Every rank must call this."""
    run, group = data.run, world.control
    model = load_model(run, world, full_precision=False)
    identity, other_ids = RowValues(), RowValues()

    def scored_batches() -> Iterator[tuple[Batch, ModelOutputs]]:
        for batch, outputs in data.scored_batches(model, set_name):
            identity.add_columns(_identity_of(run.encoder, batch))
            other_ids.add_columns(_other_ids(run.encoder, batch))
            yield batch, outputs

    with world.timeout(run.layout.train.timeout_s, "train.timeout_s"):
        scored = score_set(model.dense_model, scored_batches(), group)
        values = scored.values()

    def mover(numbers: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        send = route_to(numbers * world.size // scored.rows, group)
        order = send(numbers).argsort()
        return lambda values: send(values)[order]

    move = mover(torch.from_numpy(scored.numbers))

    def gather(local: np.ndarray) -> np.ndarray:
        sent = local.astype(np.uint8) if local.dtype == bool else local
        return move(torch.from_numpy(sent)).numpy().astype(local.dtype)

    metrics = {task: m.map_rows(mover(m.column("numbers"))) for task, m in scored.metrics.items()}
    numbers, entities = gather(scored.numbers), gather(scored.entities)
    return GatheredRun(
        scored=replace(scored, numbers=numbers, entities=entities, metrics=metrics),
        values=values,
        known_or_new=known_or_new(run.encoder, data.profile, entities),
        by_column={
            title: {name: gather(flags) for name, flags in by_name.items()}
            for title, by_name in data.segments_by_column(set_name, scored).items()
        },
        identity={name: gather(identity.column(name).numpy()) for name in identity.column_names},
        other_ids={name: gather(other_ids.column(name).numpy()) for name in other_ids.column_names},
        skipped_rows=data.stream.rows_skipped if isinstance(data, NewData) else 0,
    )


def check_same_rows(a: GatheredRun, b: GatheredRun, set_name: str, tasks: list[str]) -> None:
    """Raise UserError unless each row of one run is the other's too. Every rank must call this."""
    if set_name == "data":
        problem, remedy = "the runs do not make the same rows of this data", ""
        if a.skipped_rows or b.skipped_rows:
            remedy = (
                f"; A skipped {a.skipped_rows:,} bad rows and B {b.skipped_rows:,}, each by the "
                "columns that it reads. Add --set data.on_bad_row=error to see the first"
            )
    else:
        problem = f"the runs' {set_name} sets are not the same rows"
        remedy = "; name a file that neither was trained on, to score both on it"
    if a.scored.rows != b.scored.rows:
        raise UserError(f"{problem}: A has {a.scored.rows:,} and B {b.scored.rows:,}{remedy}")
    for what, of_a in a.identity.items():
        is_label = what in map(_label_of, tasks)
        if what not in b.identity or (what.startswith(_LABEL) and not is_label):
            continue
        differs = np.ones(len(of_a), bool)
        if of_a.shape == b.identity[what].shape:
            differs = (of_a != b.identity[what]).any(axis=1)
        differing = int(sum_over_ranks(torch.tensor(np.count_nonzero(differs)), a.scored.group))
        if not differing:
            continue
        if is_label:
            remedy += ". A task must mean the same in both configs"
        elif what == _SAMPLED_ITEM:
            remedy = "; name a file, for which both runs draw among the items that they share"
        elif what == _WEIGHT:
            remedy = "; add --set evaluation.weighted=false to count each row once in both"
        count = f"{differing:,} of {a.scored.rows:,} rows"
        raise UserError(f"{problem}: {what} differs in {count}{remedy}")


def _other_ids(encoder: Encoder, batch: Batch) -> dict[str, torch.Tensor | None]:
    layout = encoder.layout
    user, item = entity_columns(layout)
    ids: dict[str, torch.Tensor | None] = {}
    for name in () if user else layout.single_id_features:
        feature = layout.sparse_features[name]
        is_plain = name in batch.keys and not feature.is_cross and name not in layout.item_features
        if is_plain and not (item and item.name == feature.column):
            of_rows = batch.padded(name, 1)[: batch.real_rows, 0].cpu()
            ids[feature.column] = of_rows.masked_fill(of_rows == NO_ID, MISSING)
    return ids


def _label_of(task: str) -> str:
    return f"{_LABEL}{task!r}"


def _identity_of(encoder: Encoder, batch: Batch) -> dict[str, torch.Tensor | None]:
    """Return [real rows, columns] for each thing, in a form that no run's fit changes."""
    layout, count = encoder.layout, batch.real_rows
    entities = batch.users_and_items().cpu()
    identity: dict[str, torch.Tensor | None] = {}
    for index, column in enumerate(entity_columns(layout)):
        if column:
            identity[f"column {column.name!r}"] = entities[:, index, None]
    for name in layout.tasks:
        if name not in encoder.tasks:  # A retrieval task's label is the item.
            identity[_label_of(name)] = entities[:, 1:]
            continue
        labels = batch.labels[:count, columns_of(name, layout.label_columns)].cpu()
        if classes := encoder.class_counts(name):
            codes = torch.tensor([*class_codes(list(classes)).tolist(), NO_ID])
            identity[_label_of(name)] = codes[labels.nan_to_num(-1).long()]
        else:
            identity[_label_of(name)] = labels.nan_to_num(torch.inf)
    weights = batch.sample_weights if layout.weighs_metrics else None
    identity[_WEIGHT] = torch.ones(count, 1) if weights is None else weights[:count, None].float()
    if negatives := layout.data.negatives:
        ids = batch.padded(negatives.item, 1)[:count].cpu().numpy()
        is_sampled = batch.numbers_in_set().cpu()[:, None] % (negatives.count + 1) > 0
        identity[_SAMPLED_ITEM] = torch.tensor(encoder.decode_ids(negatives.item, ids)) * is_sampled
    return identity
