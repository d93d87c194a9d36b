"""What is allowed, but probably not meant."""

from collections.abc import Iterator

import torch

from recpatch.config.schema.root import Config
from recpatch.data.features.encoder import Encoder
from recpatch.distributed.world import World


def config_warnings(config: Config, encoder: Encoder, world: World) -> Iterator[str]:
    if world.device.type == "cpu" and (gpus := torch.cuda.device_count()):
        yield f"the {gpus} GPUs here go unused: they need NCCL, and each rank needs its own"
    is_mixed = config.data.split.by == "row" and (config.data.split.eval or config.data.split.test)
    if is_mixed and any(feature.type == "history" for feature in config.features.values()):
        yield "the histories of training rows hold held-out items; split by time or by last"
    columns = {name: getattr(feature, "column", None) for name, feature in config.features.items()}
    for name, task in config.labelled_tasks.items():
        if config.tasks[name].type == "binary" and encoder.label_moments(name)[0] in (0, 1):
            yield f"every training label of {name!r} is the same, so there is nothing to learn"
        for feature in (
            n
            for n, column in columns.items()
            if column == task.column and not config.data.negatives
        ):
            yield f"the feature {feature!r} gives away the label of {name!r}"


def doubt_about_overfitting(eval_losses: dict[int, float]) -> str | None:
    if not eval_losses:
        return None
    best, last = min(eval_losses, key=eval_losses.__getitem__), max(eval_losses)
    if eval_losses[last] - eval_losses[best] <= 0.02 * abs(eval_losses[best]):
        return None
    return f"the eval loss was lowest at step {best}; train for less, or set train.early_stopping"
