"""The training loop."""

import math
from contextlib import closing
from typing import Any

from recpatch.config.schema import Config
from recpatch.data.cache import Dataset
from recpatch.data.order import BatchOrder
from recpatch.distributed.world import World
from recpatch.engine.checkpoints import DIVERGED, Checkpoints
from recpatch.engine.doubts import doubt_about_overfitting, doubts_before
from recpatch.engine.early_stopping import EarlyStopper
from recpatch.engine.evaluation import evaluate
from recpatch.engine.meters import Meter
from recpatch.engine.reporter import OnLog, Reporter
from recpatch.engine.run_folder import FORMAT_VERSION
from recpatch.engine.sharded import ShardedModel
from recpatch.errors import UserError
from recpatch.text import format_table


class Trainer:
    def __init__(
        self, config: Config, dataset: Dataset, world: World, on_log: OnLog | None
    ) -> None:
        self.config, self.dataset, self.world = config, dataset, world
        self.rows = dataset.training_rows()
        train = config.train
        seed = config.seed if train.shuffle else None
        self.order = BatchOrder(len(self.rows), train.batch_size, seed)
        self.total_steps = train.max_steps or train.epochs * self.order.steps_per_epoch
        self.eval_every = train.eval_every or self.order.steps_per_epoch
        self.step = 0
        self._eval_losses: dict[int, float] = {}
        self.model = ShardedModel(config, dataset, world, self.total_steps)
        self.stopper = train.early_stopping and EarlyStopper(config, train.early_stopping)
        self.checkpoints = Checkpoints(self.model)
        self.meter = Meter(world)
        self.reporter = Reporter(config, world, self.total_steps, on_log)

    def run(self) -> dict[str, Any]:
        with closing(self.reporter):
            self._introduce()
            last_eval = self._fit()
            best = self._best
            if best and best["step"] != self.step:
                self.reporter.say(f"The best model is that of step {best['step']}")
                self.checkpoints.load(best["step"])
            if not best and (doubt := doubt_about_overfitting(self._eval_losses)):
                self.reporter.say(f"Note: {doubt}.")
            test = self._evaluate("test", best["step"] if best else self.step)
            result = {
                "format_version": FORMAT_VERSION,
                "world_size": self.world.size,
                "steps": self.step,
                **({"best_step": best["step"]} if best else {}),
                "eval": self._metrics_of(best or last_eval),
                "test": self._metrics_of(test),
                "skipped_rows": self.dataset.report.skipped_rows,
                "sharding": self.model.sharding,
                "ranks": self.meter.ranks(self.model.data_wait_s),
            }
            self.reporter.finish(result)
        return result

    @property
    def _best(self) -> dict[str, Any] | None:
        return self.stopper.best if self.stopper else None

    def _introduce(self) -> None:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.dataset.sets.items())
        ranks = f"{self.world.size} rank{'s' * (self.world.size > 1)} ({self.world.device.type})"
        tables = (
            [t.feature, t.rows, t.width, self.model.sharding[t.feature]] for t in self.model.tables
        )
        self.reporter.say(f"Training for {self.total_steps:,} steps on {ranks}. Rows: {sizes}\n")
        if self.model.tables:
            self.reporter.say(format_table(["table", "rows", "width", "sharding"], tables) + "\n")

        for doubt in doubts_before(self.config, self.dataset.encoder, self.world):
            self.reporter.say(f"Note: {doubt}.")

    def _fit(self) -> dict[str, Any] | None:
        """Train to the end, or until early stopping says so. Returns the last evaluation."""
        checkpoint_every = self.config.train.checkpoint_every or self.total_steps
        while True:
            pauses = [(self.step // n + 1) * n for n in (self.eval_every, checkpoint_every)]
            self._train_until(min(*pauses, self.total_steps))
            done, record, is_best = self.step == self.total_steps, None, False
            if done or self.step % self.eval_every == 0:
                record = self._evaluate("eval", self.step)
            if record:
                self._eval_losses[self.step] = record["loss"]
            if record and self.stopper:
                is_best = self.stopper.is_best(record)
                done = done or self.stopper.should_stop
            if done or is_best or self.step % checkpoint_every == 0:
                self.checkpoints.save(self.step, self._best["step"] if self._best else None)
            if done:
                return record

    def _train_until(self, stop: int) -> None:
        self.meter.resume()
        for result in self.model.train(self.rows, self.order, range(self.step, stop)):
            self.step += 1
            self.meter.add(result)
            self.reporter.advance()
            if self.step % self.config.train.log_every == 0 or self.step == self.total_steps:
                values = {**self.meter.take(), "lr": self.model.optimizers.learning_rate}
                self._log(self.step, "train", values | self.model.take_statistics())

    def _evaluate(self, name: str, step: int) -> dict[str, Any] | None:
        if name not in self.dataset.sets:
            return None
        return self._log(step, name, evaluate(self.model, self.dataset, name))

    def _log(self, step: int, split: str, values: dict[str, Any]) -> dict[str, Any]:
        if not math.isfinite(values["loss"]):
            raise UserError(f"the {split} loss is {values['loss']} by step {step}; {DIVERGED}")
        epoch = round(step / self.order.steps_per_epoch, 4)
        return self.reporter.log(step, split, {"epoch": epoch, **values})

    def _metrics_of(self, record: dict[str, Any] | None) -> dict[str, Any] | None:
        return record and {key: record[key] for key in ("rows", *self.config.tasks)}
