"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from recpatch.checkpoint.folder import DamagedCheckpoint
from recpatch.config.schema.root import Config
from recpatch.data.prepare.dataset import Dataset
from recpatch.data.sampler import GlobalBatchSampler
from recpatch.diagnostics.training_warnings import config_warnings, doubt_about_overfitting
from recpatch.distributed.stop_signal import StopSignal, stopped_by
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.reporting.reporter import OnLog, Reporter
from recpatch.runs.checkpoint_manager import CheckpointManager
from recpatch.runs.metrics_log import Record
from recpatch.runs.progress import Progress
from recpatch.runs.run_folder import FORMAT_VERSION
from recpatch.runs.trainer_state import TrainerCheckpoint, describe_run
from recpatch.sharding.sharded_model import ShardedModel
from recpatch.tasks.evaluation import CURVES, evaluate
from recpatch.tasks.objective import StepResult
from recpatch.training.early_stopping import improvements, should_stop
from recpatch.training.meters import Meter
from recpatch.training.profiler import profiled
from recpatch.training.warm_start import WarmStart
from recpatch.utils.formatting import format_table

_SECONDS_BETWEEN_CHECKPOINTS = 600
_DIVERGED = (
    "any earlier checkpoint is kept. Lower the learning rates, set train.clip_grad_norm, or give "
    "large numbers a transform"
)


class Trainer:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        world: World,
        start: TrainerCheckpoint | WarmStart | None,
        on_log: OnLog | None,
    ) -> None:
        self.config, self.dataset, self.world = config, dataset, world
        self.rows, train = dataset.training_rows(), config.train
        seed = config.seed if train.shuffle else None
        self.order = GlobalBatchSampler(len(self.rows), train.batch_size, seed)
        self.total_steps = train.total_steps(len(self.rows))
        self.eval_every = train.eval_every or self.order.steps_per_epoch
        self.model = ShardedModel(config, dataset.encoder, world, self.total_steps)
        self.model.write_pretrained(dataset.pretrained)
        self.meter, self.wishes = Meter(world), StopSignal(world.control)
        self.checkpoints = CheckpointManager(Path(config.output_dir), world)
        self.progress, self._opening = Progress(), []
        if isinstance(start, TrainerCheckpoint):
            self._opening = self._resume(start)
        elif start:
            self._opening = start.load_into(self.model, dataset)
        self._note_saved()
        self.checkpoints.tidy(self.step)
        self.reporter = Reporter(config, dataset, world, self.progress, self.total_steps, on_log)

    @property
    def step(self) -> int:
        return self.progress.step

    def run(self) -> dict[str, Any]:
        timeout = self.world.timeout(self.config.train.timeout_s, "train.timeout_s")
        with closing(self.reporter), self.wishes.listening(), timeout:
            self._introduce()
            with profiled(self.config, self.world, self.total_steps - self.step) as after_step:
                self._fit(after_step)
            best = self._load_best()
            test = self._evaluate("test", best["step"] if best else self.step)
            result = {
                "format_version": FORMAT_VERSION,
                "world_size": self.world.size,
                "steps": self.step,
                **({"best_step": best["step"]} if best else {}),
                "eval": self._metrics_of(best or self.progress.evaluation),
                "test": self._metrics_of(test),
                "skipped_rows": self.dataset.report.skipped_rows,
                "calibration": (test or best or self.progress.evaluation or {}).get(CURVES, {}),
                "sharding": self.model.sharding,
                "shards": self.model.shards,
                "ranks": self.meter.ranks(),
            }
            self.reporter.finish(result)
        return result

    def _resume(self, saved: TrainerCheckpoint) -> list[str]:
        self.progress = saved.progress
        notes = self.model.load(saved)
        self.model.restore(saved.parts["model"], self.step)
        self.meter.restore(saved.parts["meter"])
        return [f"Resuming from step {self.step:,}", *(f"Note: {note}." for note in notes)]

    def _introduce(self) -> None:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.dataset.sets.items())
        ranks = f"{self.world.size} rank{'s' * (self.world.size > 1)} ({self.world.device.type})"
        tables = (
            [t.feature, t.rows, t.width, self.model.sharding[t.feature]] for t in self.model.tables
        )
        self.reporter.say(f"Training for {self.total_steps:,} steps on {ranks}. Rows: {sizes}\n")
        if self.model.tables:
            self.reporter.say(format_table(["table", "rows", "width", "sharding"], tables) + "\n")
        for line in self._opening:
            self.reporter.say(line)
        for doubt in config_warnings(self.config, self.dataset.encoder, self.world):
            self.reporter.say(f"Note: {doubt}.")

    def _fit(self, after_step: Callable[[], None]) -> None:
        """Train to the end, or until early stopping says so."""
        checkpoint_every = self.config.train.checkpoint_every or self.eval_every
        while not (self.step and self._pause(checkpoint_every)):
            pauses = [(self.step // n + 1) * n for n in (self.eval_every, checkpoint_every)]
            self._train_until(min(*pauses, self.total_steps), after_step)

    def _pause(self, checkpoint_every: int) -> bool:
        """Evaluate and save, if that is due and not done. Returns whether training is over."""
        evaluations, is_last = self.progress.evaluations, self.step == self.total_steps
        if (is_last or self.step % self.eval_every == 0) and not self.progress.evaluation:
            evaluations += filter(None, [self._evaluate("eval", self.step)])
        is_over = is_last or should_stop(self.config, evaluations)
        if is_over or self.step in self._improved_at() or self.step % checkpoint_every == 0:
            self._save()
        return is_over

    def _train_until(self, stop: int, after_step: Callable[[], None]) -> None:
        self.meter.resume()
        for result in self.model.train(self.rows, self.order, range(self.step, stop)):
            self.progress.step += 1
            self.meter.add(result, self.model.take_data_wait())
            self.reporter.advance()
            if self.step % self.config.train.log_every == 0 or self.step == self.total_steps:
                values = {**self.meter.take(), "lr": self.model.optimizers.learning_rate}
                self._log(self.step, "train", values | self.model.take_statistics())
            after_step()
            self._heed_wishes()

    def _heed_wishes(self) -> None:
        is_due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        # A wish names the checkpoint that it finds too old, since it arrives a step late.
        too_old = self._saved[0] + 1
        signal, wished = self.wishes.exchange(too_old * is_due)
        if signal or (wished == too_old and not self.config.train.checkpoint_every):
            self._save()
            self.meter.resume()
        if signal:
            with self.world.failures.fail_together():  # A rank that exits has the others ended.
                self.reporter.say(f"Stopped, and saved step {self.step:,}. Run it again to go on.")
            raise stopped_by(signal)

    def _save(self) -> None:
        if self._saved == (self.step, len(self.progress.evaluations)):
            return
        with self.world.failures.fail_together():
            if not self.model.is_finite():
                raise UserError(
                    f"the weights are no longer finite by step {self.step}; {_DIVERGED}"
                )
        self.reporter.fsync()
        self.progress.elapsed_s = self.reporter.elapsed_s
        parts = {"model": self.model.state(), "meter": self.meter.state()}
        extra = describe_run(self.config, self.dataset, self.progress, parts)
        self.model.save(self.checkpoints.path(self.step), extra)
        self.checkpoints.prune(self.config.train.keep_checkpoints, self._improved_at())
        self._note_saved()

    def _note_saved(self) -> None:
        self._saved, self._saved_at = (self.step, len(self.progress.evaluations)), time.monotonic()

    def _improved_at(self) -> list[int]:
        return [record["step"] for record in improvements(self.config, self.progress.evaluations)]

    def _load_best(self) -> Record | None:
        evaluations = self.progress.evaluations
        if not (improved := improvements(self.config, evaluations)):
            if doubt := doubt_about_overfitting({r["step"]: r["loss"] for r in evaluations}):
                self.reporter.say(f"Note: {doubt}.")
            return None
        if (step := improved[-1]["step"]) != self.step:
            try:
                self.model.load(self.checkpoints.open(step))
            except DamagedCheckpoint as damage:
                self.checkpoints.warn(
                    f"{damage}; the result is that of the last model, not the best"
                )
                return None
            self.reporter.say(f"The best model is that of step {step}")
        return improved[-1]

    def _evaluate(self, name: str, step: int) -> Record | None:
        if name not in self.dataset.sets:
            return None

        def results() -> Iterator[StepResult]:
            for result in self.model.score(self.dataset.sets[name]):
                yield result
                self._heed_wishes()

        self.model.compute_item_vectors(self.dataset.catalogue)
        values = evaluate(self.model.tasks, results(), self.world.control)
        curves = values.pop(CURVES)
        return {**self._log(step, name, values), CURVES: curves}

    def _log(self, step: int, split: str, values: dict[str, Any]) -> Record:
        if not math.isfinite(values["loss"]):
            raise UserError(f"the {split} loss is {values['loss']} by step {step}; {_DIVERGED}")
        epoch = round(step / self.order.steps_per_epoch, 4)
        return self.reporter.log(step, split, {"epoch": epoch, **values})

    def _metrics_of(self, record: Record | None) -> dict[str, Any] | None:
        return record and {key: record[key] for key in ("rows", *self.config.tasks)}
