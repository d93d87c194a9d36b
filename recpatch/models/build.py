"""Build a config's dense model."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from recpatch.config.root import Config
from recpatch.data.features.encoder import Encoder
from recpatch.distributed.rank_group import RankGroup
from recpatch.models.interface import ModelSpec, SequenceSpec, TaskSpec
from recpatch.parallel import BatchNorm1d, Dropout
from recpatch.parallel.base import ParallelModule


def make_spec(encoder: Encoder, group: RankGroup) -> ModelSpec:
    config = encoder.config
    extra = config.model.extra_columns
    embedded = [*config.sparse_features, *config.sequence_features]
    sequence_tables = config.sequence_tables
    item = config.retrieval.item if config.retrieval else ""
    return ModelSpec(
        embedding_dims={name: config.dim_of(name) + extra for name in embedded},
        numbers=config.number_columns,
        tasks={name: _task_spec(encoder, name) for name in config.pointwise_tasks},
        sequences={
            n: SequenceSpec(f.of, f.max_length) for n, f in config.sequence_features.items()
        },
        unpooled=tuple(n for n in config.sparse_features if config.table_of(n) in sequence_tables),
        group=group,
        item=item,
        item_count=encoder.table_rows(item) if item else 0,
        usual_dim=config.model.embedding_dim + extra,
        raw_columns=dict(config.model.raw_columns),
    )


def build_model(config: Config, spec: ModelSpec) -> nn.Module:
    model = config.model.build(spec)
    if not isinstance(model, nn.Module):
        problem = f"build must return a torch.nn.Module, not {type(model).__name__}"
        raise config.error(("model", "type"), problem)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        problem = "lazy layers cannot be distributed; take their sizes from the spec"
        raise config.error(("model", "type"), problem)
    if any(isinstance(m, ParallelModule) and not m.sums_losses for m in model.modules()):
        remedy = "per_rank_batch=True or mode='per_rank'"
        problem = f"each rank has its own rows, so parallel layers need {remedy}"
        raise config.error(("model", "type"), problem)
    _use_global_batch_layers(model, spec.group)
    has_batch_norm = any(isinstance(m, _BatchNorm) for m in model.modules())
    if config.train.micro_batch_size and has_batch_norm:
        problem = "batch norm needs the whole batch at once; remove one of them"
        raise config.error(("train", "micro_batch_size"), problem)
    return model


def _use_global_batch_layers(model: nn.Module, group: RankGroup) -> None:
    """Turn torch's dropout and batch norm into ours, in place, so that all references follow."""
    for layer in model.modules():
        if type(layer) is nn.Dropout:
            ours: Any = Dropout(group=group)
        elif type(layer) is nn.BatchNorm1d:
            ours = BatchNorm1d(0, group=group)
        else:
            continue
        layer.__class__ = type(ours)
        layer.__dict__ = vars(ours) | vars(layer)


def _task_spec(encoder: Encoder, name: str) -> TaskSpec:
    task = encoder.tasks[name]
    mean, std = encoder.label_moments(name)
    shift, scale = task.output_scaling(mean, std)
    class_counts = encoder.class_counts(name)
    # A class without training rows counts as half a row, so that its logit is finite.
    counts = [max(count, 0.5) for count in class_counts.values()]
    total = sum(counts)
    return TaskSpec(
        task.type,
        mean,
        std,
        tuple(task.output_shape),
        float(shift),
        float(scale),
        classes=tuple(class_counts),
        frequencies=tuple(count / total for count in counts),
    )
