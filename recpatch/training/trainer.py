"""The training loop. `Trainer._train_until` has the step, from top to bottom."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from recpatch.console import format_table
from recpatch.data.batch import Batch
from recpatch.data.dataset import Dataset
from recpatch.data.source import BatchSource
from recpatch.diagnostics.preflight import (
    config_warnings,
    data_warnings,
    model_warnings,
    overfitting_warning,
)
from recpatch.distributed.exchange import sum_over_ranks
from recpatch.distributed.stop_signal import StopSignal, stopped_by
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.messages import collecting
from recpatch.report.example_users import first_rows_of_users
from recpatch.report.reporter import OnLog, Reporter
from recpatch.runs.checkpoints import CheckpointManager, Progress, TrainerCheckpoint, trainer_state
from recpatch.runs.metrics_log import Record
from recpatch.runs.run_folder import FORMAT_VERSION
from recpatch.sharded.checkpoint.folder import DamagedCheckpoint
from recpatch.tasks.dense_step import can_compile
from recpatch.tasks.evaluation import (
    CURVES,
    Baselines,
    ScoredSet,
    beside_the_rules,
    known_or_new,
    score_set,
    warn_of_unrecorded_ids,
)
from recpatch.tasks.head import ModelOutputs
from recpatch.training.meters import TrainingMeter, profiled
from recpatch.training.model import ShardedModel
from recpatch.training.optimizers import WeightAverage
from recpatch.training.progressive import ProgressiveMetrics
from recpatch.training.schedule import LearningRateSchedule, improvements, plateau_cuts, should_stop
from recpatch.training.warm_start import WarmStart

log = logging.getLogger(__name__)

# Without `train.checkpoint_every`, a run also saves after this long.
_SECONDS_BETWEEN_CHECKPOINTS = 600
# A step that no run reaches.
_NEVER = sys.maxsize
# Smaller weights are written in a few milliseconds, so training waits, and a kill loses less.
_MIN_BACKGROUND_SAVE_BYTES = 2**24
_DIVERGENCE_REMEDY = (
    "any earlier checkpoint is kept. Lower the learning rates, set train.clip_grad_norm, or give "
    "large numbers a transform"
)


class Trainer:
    """Trains one run. Every rank must construct it and call `run`."""

    def __init__(
        self,
        dataset: Dataset,
        batches: BatchSource,
        world: World,
        start: TrainerCheckpoint | WarmStart | None,
        on_log: OnLog | None,
    ) -> None:
        layout = dataset.encoder.layout
        self.layout = layout
        self.dataset = dataset
        self.world = world
        self.batches = batches
        self.steps_per_epoch = layout.train.steps_per_epoch(batches.epoch_rows)
        # If the source does not know its length, this is None until its rows end.
        self.total_steps = layout.train.total_steps(batches.epoch_rows)
        self.eval_every = layout.train.eval_every or self.steps_per_epoch or _NEVER
        self.checkpoint_every = layout.train.checkpoint_every or self.eval_every

        self.model = ShardedModel(dataset.encoder, world, dataset.catalogue)
        self.model.write_pretrained(dataset.pretrained, features=dataset.pretrained)
        if layout.train.compile and not can_compile():
            log.warning("train.compile needs torch 2.13 or later, so this run goes without it")
        elif layout.train.compile:
            batch_rows = min(layout.train.batch_size, batches.epoch_rows or sys.maxsize)
            self.model.dense_model.compile_training(batch_rows)
        self.schedule = LearningRateSchedule(
            layout.train.schedule, self.total_steps, self.model.optimizers.param_groups
        )
        self.average = WeightAverage(self.model.optimizers.dense, layout.train.average_weights)
        self.meter = TrainingMeter(world)
        self.progressive = ProgressiveMetrics(self.model.dense_model, world)
        self.stop_signal = StopSignal(world.control)
        self.checkpoints = CheckpointManager(Path(layout.output_dir), world)
        own_bytes = sum(weight.data.nbytes for weight in self.model.module.parameters())
        weight_bytes = int(sum_over_ranks(torch.tensor(own_bytes), world.control))
        self._saves_in_background = weight_bytes >= _MIN_BACKGROUND_SAVE_BYTES
        # The last save, until the checkpoints that it replaces are deleted.
        self._saving: Future[None] | None = None
        self.progress = Progress()
        # By set, the scores of the model that the result is about, with the baseline's.
        self._final_scores: dict[str, ScoredSet] = {}

        self._show_overview()
        if isinstance(start, TrainerCheckpoint):
            self._resume(start)
        elif start:
            start.load_into(self.model, dataset)
            self.average.discard()
        self._mark_as_saved()
        self.checkpoints.clear_after(self.step)
        self.reporter = Reporter(layout, dataset, world, self.progress, self.total_steps, on_log)

    @property
    def step(self) -> int:
        """The number of steps taken."""
        return self.progress.step

    @property
    def _last_step(self) -> int:
        return _NEVER if self.total_steps is None else self.total_steps

    def run(self) -> dict[str, Any]:
        """Train, test the best model, and write and return the result."""
        timeout = self.world.timeout(self.layout.train.timeout_s, "train.timeout_s")
        with closing(self.reporter), self.stop_signal.listening(), timeout:
            self._warn_of_doubts()
            with profiled(self.layout, self.world, self._last_step - self.step) as profiler_step:
                self._fit(profiler_step)
            best = self._load_best()
            # The eval set was scored with the baseline only if this is the last step's model.
            if "eval" in self.dataset.held_out and "eval" not in self._final_scores:
                self._score("eval", is_final=True)
            test = self._evaluate("test", best["step"] if best else self.step, is_final=True)
            result = self._result(best, test)
            last_set = self._final_scores.get("test") or self._final_scores.get("eval")
            examples = first_rows_of_users(self.layout, last_set) if last_set else []
            self.reporter.finish(result, examples)
        return result

    # Training.

    def _fit(self, profiler_step: Callable[[], None]) -> None:
        try:
            # A resumed run may have been stopped just before an evaluation.
            is_finished = self.step > 0 and self._evaluate_and_save()
            while not is_finished:
                next_eval = _next_multiple(self.step, self.eval_every)
                next_checkpoint = _next_multiple(self.step, self.checkpoint_every)
                self._train_until(min(next_eval, next_checkpoint, self._last_step), profiler_step)
                is_finished = self._evaluate_and_save()
        except (Exception, SystemExit):
            if self._saving:  # Its threads go on even on ranks that are stuck in a step.
                with suppress(Exception):
                    self._saving.result()
            raise

    def _train_until(self, stop: int, profiler_step: Callable[[], None]) -> None:
        self.meter.restart_clock()
        loader = self.batches.loader(range(self.step, stop), self.world.rank, self.world.size)
        if loader.is_last or not loader.steps:
            self.total_steps = self.step + len(loader)
        if not loader.steps:
            if self.meter.has_steps:
                self._log_training()
            return
        pipeline = self.model.train(loader)
        cuts = plateau_cuts(self.layout, self.progress.evaluations)
        for step in loader.steps:
            self.schedule.apply(step, cuts)
            # The pipeline zeroes the gradients, looks the ids up, runs `DenseModel.forward`
            # and the backward pass, which updates the tables, and calls `Optimizers.step`.
            result = next(pipeline)
            self.progress.step += 1
            self.average.update(self.step)
            self.meter.add(result, data_wait_s=loader.take_seconds())
            if loader.has_unseen_rows:
                self.progressive.add(result)
            self.reporter.advance()
            if self.step % self.layout.train.log_every == 0 or self.step == self.total_steps:
                self._log_training()
            profiler_step()
            self._save_if_stopped_or_due()

    def _evaluate_and_save(self) -> bool:
        """Do whichever of them is due at this step, and return whether training is finished."""
        is_last_step = self.step == self.total_steps
        is_eval_step = is_last_step or self.step % self.eval_every == 0
        if is_eval_step and not self.progress.current_evaluation:
            record = self._evaluate("eval", self.step, is_final=is_last_step)
            if record:
                self.progress.evaluations.append(record)
        is_finished = is_last_step or should_stop(self.layout, self.progress.evaluations)
        is_best = self.step in self._improved_at()
        if is_finished or is_best or self.step % self.checkpoint_every == 0:
            self._save(wait=is_finished)
        return is_finished

    def _evaluate(self, set_name: str, step: int, is_final: bool) -> Record | None:
        if set_name not in self.dataset.held_out:
            return None
        scored = self._score(set_name, is_final)
        return {**self._log(step, set_name, scored.values()), CURVES: scored.calibration_curves()}

    def _score(self, set_name: str, is_final: bool) -> ScoredSet:
        def scored_batches() -> Iterator[tuple[Batch, ModelOutputs]]:
            for scored in self.model.score_rows(self.dataset.held_out[set_name]):
                yield scored
                self._save_if_stopped_or_due()

        dataset, beside = self.dataset, None
        if is_final:
            beside = Baselines.of(dataset.encoder, dataset.profile, dataset.held_out[set_name])
        with self.average.in_model():
            self.model.update_item_vectors()
            scored = score_set(self.model.dense_model, scored_batches(), self.world.control, beside)
        if is_final:
            self._final_scores[set_name] = scored
        return scored

    # Checkpoints.

    def _resume(self, saved: TrainerCheckpoint) -> None:
        self.progress = saved.progress
        log.info(f"Resuming from step {self.step:,}")
        self._load(saved)
        self.model.load_state_dict(saved.parts["model"], self.step)
        self.meter.load_state_dict(saved.parts["meter"])
        self.progressive.load_state_dict(saved.parts.get("progressive", {}))

    def _load(self, saved: TrainerCheckpoint) -> None:
        self.model.load(saved.checkpoint)
        self.average.swap()  # It was saved with the average in the model.

    def _save_if_stopped_or_due(self) -> None:
        """Save and exit after a signal to any rank, and save if any rank's timer has run out."""
        # A request arrives a step late, so it names the last save. After a newer one it is void.
        has_ended, is_old = 2 * self._saved_step + 1, 2 * self._saved_step + 2
        if self._saving:
            request = has_ended if self._saving.done() else 0
        else:
            age_s = time.monotonic() - self._saved_at
            request = is_old if age_s > _SECONDS_BETWEEN_CHECKPOINTS else 0
        signal, received = self.stop_signal.exchange(request)
        if received == has_ended:
            self._finish_save()
        if signal or (received == is_old and not self.layout.train.checkpoint_every):
            self._save(wait=bool(signal))
            self.meter.restart_clock()
        if signal:
            # Wait for rank 0 to print, since torchrun ends all ranks once one has exited.
            with self.world.fail_together():
                log.info(f"Stopped, and saved step {self.step:,}. Run it again to go on.")
            raise stopped_by(signal)

    def _save(self, wait: bool) -> None:
        self._finish_save()
        evaluations = len(self.progress.evaluations)
        if self.step == self._saved_step and evaluations == self._saved_evaluations:
            return
        with self.world.fail_together():
            if not self.model.is_finite():
                problem = f"the weights are no longer finite by step {self.step}"
                raise UserError(f"{problem}; {_DIVERGENCE_REMEDY}")
        self.reporter.fsync()
        self.progress.elapsed_s = self.reporter.elapsed_s
        parts = {"model": self.model.state_dict(), "meter": self.meter.state_dict()}
        parts["progressive"] = self.progressive.state_dict()
        extra = trainer_state(self.dataset, self.batches, self.progress, parts)
        wait = wait or not self._saves_in_background
        with self.average.in_model():
            self._saving = self.model.save(self.checkpoints.path(self.step), extra, wait)
        self._mark_as_saved()
        if wait:
            self._finish_save()

    def _finish_save(self) -> None:
        """Wait for the last save, and only then delete older ones. Every rank must call this."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            self.world.watchdog.tick()
            self.checkpoints.prune(self.layout.train.keep_checkpoints, self._improved_at())

    def _mark_as_saved(self) -> None:
        self._saved_step = self.step
        self._saved_evaluations = len(self.progress.evaluations)
        self._saved_at = time.monotonic()

    def _improved_at(self) -> list[int]:
        return [record["step"] for record in improvements(self.layout, self.progress.evaluations)]

    def _load_best(self) -> Record | None:
        """With early stopping, load the best model and return its evaluation."""
        improved = improvements(self.layout, self.progress.evaluations)
        if not improved:
            losses = {record["step"]: record["loss"] for record in self.progress.evaluations}
            if warning := overfitting_warning(losses):
                log.warning(warning)
            return None
        best = improved[-1]
        if best["step"] != self.step:
            try:
                self._load(self.checkpoints.open(best["step"]))
            except DamagedCheckpoint as damage:
                consequence = "the result is that of the last model, not the best"
                log.warning(f"{damage}; {consequence}")
                return None
            self._final_scores.clear()
            log.info(f"The best model is that of step {best['step']}")
        return best

    # Output.

    def _show_overview(self) -> None:
        world, model = self.world, self.model
        counts = {name: f"{len(rows):,}" for name, rows in self.dataset.sets.items()}
        if self.layout.data.stream:
            counts["train"] = "a stream to"
        sizes = ", ".join(f"{count} {name}" for name, count in counts.items())
        ranks = "1 rank" if world.size == 1 else f"{world.size} ranks"
        length = f"for {self.total_steps:,} steps" if self.total_steps else "until the rows end"
        log.info(f"Training {length} on {ranks} ({world.device.type}). Rows: {sizes}\n")
        if model.tables:
            rows = [[t.feature, t.rows, t.width, model.sharding[t.feature]] for t in model.tables]
            log.info(format_table(["table", "rows", "width", "sharding"], rows) + "\n")

    def _warn_of_doubts(self) -> None:
        warnings = list(config_warnings(self.dataset.encoder, self.world))
        if self.world.rank == 0:
            warnings += data_warnings(self.dataset)
        for warning in (*warnings, *model_warnings(self.model.dense_model.model)):
            log.warning(warning)

    def _log_training(self) -> None:
        values = {
            **self.meter.take(),
            "lr": self.model.optimizers.dense_learning_rate,
            **self.model.take_statistics(),
            **self.progressive.take(),
        }
        self._log(self.step, "train", values)

    def _log(self, step: int, split: str, values: dict[str, Any]) -> Record:
        if not math.isfinite(values["loss"]):
            problem = f"the {split} loss is {values['loss']} by step {step}"
            raise UserError(f"{problem}; {_DIVERGENCE_REMEDY}")
        if self.steps_per_epoch:
            values = {"epoch": round(step / self.steps_per_epoch, 4), **values}
        return self.reporter.log(step, split, values)

    def _result(self, best: Record | None, test: Record | None) -> dict[str, Any]:
        def metrics_of(record: Record | None) -> dict[str, Any] | None:
            return {key: record[key] for key in ("rows", *self.layout.tasks)} if record else None

        evaluation = best or self.progress.current_evaluation
        encoder, profile = self.dataset.encoder, self.dataset.profile
        with collecting() as collected:
            if self._final_scores:
                warn_of_unrecorded_ids(encoder, profile)
            for name, scored in self._final_scores.items():
                scored.warn_of_masked_answers(name)
        baselines, rules, segments = {}, {}, {}
        for name, scored in self._final_scores.items():
            baselines[name] = scored.baseline_values()
            if scored.rules:
                rules[name] = beside_the_rules(self.layout, scored)
            segments[name] = scored.segment_values(known_or_new(encoder, profile, scored.entities))
        scored_eval = self._final_scores.get("eval")
        return {
            "format_version": FORMAT_VERSION,
            "world_size": self.world.size,
            "steps": self.step,
            **({"best_step": best["step"]} if best else {}),
            **({"refit": True} if self.layout.train.refit and self.dataset.held_out else {}),
            "eval": metrics_of(scored_eval.values() if scored_eval else None),
            "test": metrics_of(test),
            "baselines": baselines,
            **({"rules": rules} if rules else {}),
            "segments": segments,
            "notes": collected.warnings,
            "skipped_rows": self.dataset.report.skipped_rows,
            "calibration": (test or evaluation or {}).get(CURVES, {}),
            "sharding": self.model.sharding,
            "shards": self.model.shards,
            "ranks": self.meter.rank_summaries(),
        }


def _next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval
