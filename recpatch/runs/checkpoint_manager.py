"""A run's folder of checkpoints: which to go on from, and which to keep."""

import json
import re
import sys
import uuid
from pathlib import Path

from recpatch.checkpoint import folder as files
from recpatch.checkpoint.api import open_checkpoint
from recpatch.distributed.strings import broadcast_string
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.runs.run_folder import is_run, result_of, steps_of_earlier_results
from recpatch.runs.trainer_state import TrainerCheckpoint
from recpatch.utils.atomic_io import writing_to
from recpatch.utils.filesystem import describe_missing
from recpatch.utils.formatting import printable


class CheckpointManager:
    """Collective."""

    def __init__(self, run: Path, world: World) -> None:
        self._run, self._folder, self._world = run, run / "checkpoints", world

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08}"

    def open(self, step: int) -> TrainerCheckpoint:
        if saved := TrainerCheckpoint.of(open_checkpoint(self.path(step), self._world.control)):
            return saved
        raise UserError(f"{self.path(step)} was not saved by the trainer")

    def newest(self) -> TrainerCheckpoint | None:
        """The newest that is whole, with a warning for each that is not."""
        with self._world.failures.fail_together():
            own = json.dumps(self._complete_steps() if self._world.rank == 0 else None)
        problems = []
        for step in reversed(json.loads(broadcast_string(own, group=self._world.control))):
            try:
                saved = self.open(step)
            except files.DamagedCheckpoint as damage:
                problems.append(str(damage))
                continue
            for problem in problems:
                self.warn(f"{problem}; falling back to the checkpoint of step {step}")
            return saved
        if problems:
            remedy = f"restore one, or remove {self._folder} to start afresh"
            raise UserError(f"no checkpoint is whole: {'; '.join(problems)}; {remedy}")
        return None

    def warn(self, text: str) -> None:
        if self._world.rank == 0:
            print(printable(f"Warning: {text}."), file=sys.stderr, flush=True)

    def tidy(self, step: int) -> None:
        """Before going on from `step`. Later ones are damaged; they are set aside, not deleted."""
        with self._world.failures.fail_together(), writing_to(self._folder):
            for number, path in self._by_step().items() if self._world.rank == 0 else ():
                if not files.was_saved(path):
                    files.remove(path)
                elif number > step:
                    path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))

    def prune(self, keep: int, improved_at: list[int]) -> None:
        """Each that stays also keeps the best up to it, in case the run falls back to it."""
        with self._world.failures.fail_together(), writing_to(self._folder):
            if self._world.rank == 0:
                steps = self._complete_steps()
                best = (max((s for s in improved_at if s <= n), default=n) for n in steps[-keep:])
                for step in set(steps[:-keep]) - {*best, *steps_of_earlier_results(self._run)}:
                    files.remove(self.path(step))

    def _by_step(self) -> dict[int, Path]:
        ours = (path for path in self._folder.glob("*") if re.fullmatch(r"step-\d{8,}", path.name))
        return {int(path.name.removeprefix("step-")): path for path in ours}

    def _complete_steps(self) -> list[int]:
        return sorted(step for step, path in self._by_step().items() if files.was_saved(path))


def open_run(folder: Path, world: World) -> TrainerCheckpoint:
    """The model that a finished run's result is about, or the newest of an unfinished one."""
    if not is_run(folder):
        missing = "it has no run.json" if folder.exists() else describe_missing(folder)
        raise UserError(f"{folder} is not a run's folder: {missing}")
    checkpoints = CheckpointManager(folder, world)
    if result := result_of(folder):
        try:
            return checkpoints.open(result.get("best_step", result["steps"]))
        except files.DamagedCheckpoint as damage:
            hint = "train.warm_start also takes the folder of another of its checkpoints"
            raise UserError(f"{damage}. That is the run's final model; {hint}") from None
    if saved := checkpoints.newest():
        return saved
    raise UserError(f"{folder} has no checkpoint yet")
