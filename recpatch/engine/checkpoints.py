"""A run's saved weights: the newest, and the best."""

import json
import shutil
from pathlib import Path

import torch

from recpatch.distributed.weights import load_weights, save_weights
from recpatch.engine.run_folder import FORMAT_VERSION
from recpatch.engine.sharded import ShardedModel
from recpatch.errors import UserError

DIVERGED = (
    "any earlier checkpoint is kept. Lower the learning rates, set train.clip_grad_norm, or give "
    "large numbers a transform"
)


class Checkpoints:
    """Collective. A checkpoint is complete once its marker is written."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._world = model, model.world
        self._folder = Path(model.config.output_dir, "checkpoints")
        self._newest: int | None = None

    def save(self, step: int, best_step: int | None) -> None:
        if step == self._newest:
            return
        with self._world.failures.shared():
            if not all(_is_finite(weight) for weight in self._model.module.parameters()):
                raise UserError(f"the weights are no longer finite by step {step}; {DIVERGED}")
        save_weights(self._path(step), self._model.module, self._world.control)
        self._newest = step
        with self._world.failures.shared():
            if self._world.rank == 0:
                marker = {"format_version": FORMAT_VERSION, "step": step}
                (self._path(step) / "complete.json").write_text(json.dumps(marker))
                kept = {self._path(step), self._path(best_step or step)}
                for outdated in set(self._folder.glob("step-*")) - kept:
                    shutil.rmtree(outdated)

    def load(self, step: int) -> None:
        load_weights(self._path(step), self._model.module, self._world.control)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08}"


def _is_finite(weight: torch.Tensor) -> bool:
    """By its sum, since a mask would take a quarter of the table's memory again."""
    return bool(weight.data.sum().isfinite())
