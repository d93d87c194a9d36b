"""Warn of what is allowed, but probably not meant."""

from collections.abc import Iterator

import torch

from recpatch.data.features.encoder import Encoder
from recpatch.distributed.world import World

# How far the last eval loss may be above the lowest, as a fraction of that.
_OVERFITTING_MARGIN = 0.02


def config_warnings(encoder: Encoder, world: World) -> Iterator[str]:
    config = encoder.config
    if world.device.type == "cpu" and (gpus := torch.cuda.device_count()):
        yield f"the {gpus} GPUs here go unused: they need NCCL, and each rank needs its own"
    if config.history_features and config.data.split.interleaves_sets:
        yield "the histories of training rows hold held-out items; split by time or by last"
    for name, task in config.pointwise_tasks.items():
        mean, _ = encoder.label_moments(name)
        if task.has_constant_labels(mean):
            yield f"every training label of {name!r} is the same, so there is nothing to learn"
        absent = [label for label, count in encoder.class_counts(name).items() if not count]
        if absent:
            yield f"no training row has {len(absent)} of the classes of {name!r}: {absent!s:.80}"
        if config.data.negatives:
            continue  # The labels come from the sampling, and not from a column.
        label_columns = {use.name for use in task.used_columns()}
        for feature_name, feature in config.features.items():
            if label_columns.intersection(feature.value_columns):
                yield f"the feature {feature_name!r} gives away the label of {name!r}"


def overfitting_warning(eval_loss_by_step: dict[int, float]) -> str | None:
    if not eval_loss_by_step:
        return None
    step = min(eval_loss_by_step, key=eval_loss_by_step.__getitem__)
    lowest = eval_loss_by_step[step]
    last = eval_loss_by_step[max(eval_loss_by_step)]
    if last - lowest <= _OVERFITTING_MARGIN * abs(lowest):
        return None
    return f"the eval loss was lowest at step {step}; train for less, or set train.early_stopping"
