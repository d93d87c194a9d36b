"""A config's model, sharded over the world, and the pipeline that runs batches through it."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from recpatch.config.schema import Config
from recpatch.data.batch import make_batch
from recpatch.data.cache import Dataset
from recpatch.data.order import BatchOrder
from recpatch.data.rows import Rows
from recpatch.distributed.checkpoint.entry import (
    CheckpointWarning,
    load_checkpoint,
    save_checkpoint,
)
from recpatch.distributed.exchange import stack_over_ranks
from recpatch.distributed.model_parallel import DistributedModelParallel
from recpatch.distributed.steady_rounding import round_steadily
from recpatch.distributed.table_access import ZchMeter, id_maps, write_table_rows
from recpatch.distributed.team import Team
from recpatch.distributed.world import World
from recpatch.engine.memory import dense_bytes
from recpatch.engine.network import Network, PipelinedBatch
from recpatch.engine.objective import Objective, StepResult
from recpatch.engine.optimizers import Optimizers
from recpatch.engine.planning import make_plan, make_sharders, placements, topology_of
from recpatch.engine.saved_run import SavedRun
from recpatch.engine.tables import describe_tables


class _PlainSteps:
    """For a model without tables, in which the pipeline would find nothing to overlap."""

    def __init__(
        self, model: torch.nn.Module, optimizers: Optimizers, device: torch.device
    ) -> None:
        self._model, self._optimizers, self._device = model, optimizers, device

    def progress(self, batches: Iterator[PipelinedBatch]) -> StepResult:
        if self._model.training:
            self._optimizers.zero_grad()
        loss, result = self._model(next(batches).to(self._device, non_blocking=True))
        if self._model.training:
            loss.backward()
            self._optimizers.step()
        return result


class ShardedModel:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        world: World,
        total_steps: int,
        before_sharding: Callable[[Network], None] = lambda network: None,
    ) -> None:
        self.config, self.world = config, world
        encoder, plans = dataset.encoder, [None]
        with world.failures.shared():
            with torch.device("meta"):
                dense_bytes(
                    config, Objective(config, encoder, Team(alone=True)), topology_of(world)
                )
            torch.manual_seed(config.seed)
            objective = Objective(config, encoder, Team())
            self.tables, sharders = (
                describe_tables(config, encoder, objective.spec),
                make_sharders(),
            )
            network = Network(config, self.tables, objective)
            before_sharding(network)
            if world.rank == 0:
                plans = [make_plan(config, self.tables, network, sharders, topology_of(world))]
        dist.broadcast_object_list(plans, group=world.control)

        self.module = DistributedModelParallel(
            network, device=world.device, plan=plans[0], sharders=sharders
        )
        round_steadily(self.module)
        self._seed_ranks_apart(step=0)
        objective.register_forward_hook(lambda *_: world.watchdog.tick())
        self.tasks, self._dense = objective.tasks, objective.model
        placed = zip(self.tables, placements(plans[0], self.tables), strict=True)
        self.sharding = {table.feature: entry.sharding_type for table, entry in placed}
        for table in (table for table in self.tables if table.feature in dataset.pretrained):
            for _, part in dataset.pretrained[table.feature].slices():
                rows, vectors = (
                    torch.from_numpy(part.matrices[key]) for key in ("rows", "vectors")
                )
                write_table_rows(network.tables[table.collection], table.name, rows, vectors)
        features = {table.name: table.feature for table in self.tables}
        self._zch_meters = {features[name]: ZchMeter(id_map) for name, id_map in id_maps(network)}
        self.optimizers = Optimizers(config.train, self.module, total_steps)
        self._data_wait_s = 0.0
        self._pipeline = (TrainPipelineSparseDist if self.tables else _PlainSteps)(
            self.module, self.optimizers, world.device
        )

    def train(self, rows: Rows, order: BatchOrder, steps: range) -> Iterator[StepResult]:
        self.module.train()
        return self._run(rows, order, steps, training=True)

    def score(self, rows: Rows, order: BatchOrder) -> Iterator[StepResult]:
        """One epoch of `order`, without learning from it."""
        self.module.eval()
        return self._run(rows, order, range(order.steps_per_epoch), training=False)

    def take_statistics(self) -> dict[str, Any]:
        """Collective: what the model and its tables add to a line of the log."""
        zch = {name: meter.take(self.world.control) for name, meter in self._zch_meters.items()}
        return getattr(self._dense, "take_statistics", dict)() | ({"zch": zch} if zch else {})

    def take_data_wait(self) -> float:
        seconds, self._data_wait_s = self._data_wait_s, 0.0
        return seconds

    def is_finite(self) -> bool:
        """By sums, since a mask would take a quarter of a table's memory again."""
        return all(weight.data.sum().isfinite() for weight in self.module.parameters())

    def save(self, path: Path, extra: dict[str, Any]) -> None:
        save_checkpoint(
            path, self.module, self.optimizers.dense, extra=extra, group=self.world.control
        )
        self.world.watchdog.tick()

    def load(self, saved: SavedRun) -> list[str]:
        """Returns a note on each thing that had to be converted."""
        with self.optimizers.keeping_options(), warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)
            dense, control = self.optimizers.dense, self.world.control
            return load_checkpoint(saved.checkpoint, self.module, dense, group=control).notes

    def state(self) -> dict[str, Any]:
        """Collective: what training needs beside the weights and the optimizers' state."""
        control = self.world.control
        return {
            "zch": {name: meter.totals(control) for name, meter in self._zch_meters.items()},
            "random": {
                kind: stack_over_ranks(generator.get_state(), control)
                for kind, generator in self._generators().items()
            },
        }

    def restore(self, state: dict[str, Any], step: int) -> None:
        self.optimizers.steps = step
        self.restart_statistics(state["zch"] if self.world.rank == 0 else {})
        self._seed_ranks_apart(step)
        for kind, generator in self._generators().items():
            if len(state["random"].get(kind, ())) == self.world.size:
                generator.set_state(state["random"][kind][self.world.rank].clone())

    def restart_statistics(self, totals: dict[str, list[int]]) -> None:
        for name, meter in self._zch_meters.items():
            meter.restart(*([totals[name]] if name in totals else []))

    def _generators(self) -> dict[str, torch.Generator]:
        found = {"cpu": torch.default_generator}
        if self.world.device.type == "cuda":
            found["cuda"] = torch.cuda.default_generators[self.world.device.index]
        return found

    def _seed_ranks_apart(self, step: int) -> None:
        """Or they would all drop the same units out."""
        torch.manual_seed((self.config.seed + 1 + self.world.rank + (step << 24)) % 2**63)

    def _run(
        self, rows: Rows, order: BatchOrder, steps: range, *, training: bool
    ) -> Iterator[StepResult]:
        """The pipeline reads ahead, so the caller must take every result."""
        batches = self._batches(rows, order, steps, training)
        for _ in steps:
            with torch.set_grad_enabled(training):
                result = self._pipeline.progress(batches)
            self.world.watchdog.tick()
            yield result

    def _batches(
        self, rows: Rows, order: BatchOrder, steps: Iterable[int], training: bool
    ) -> Iterator[PipelinedBatch]:
        for step in steps:
            started = time.perf_counter()
            batch = make_batch(
                self.config, rows, order.rows(step), self.world.rank, self.world.size, training
            )
            self._data_wait_s += training * (time.perf_counter() - started)
            yield PipelinedBatch(batch)
