"""A config's model, sharded over the world, and the pipeline that runs batches through it."""

import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from recpatch.checkpoint.api import (
    CheckpointWarning,
    load_checkpoint,
    save_checkpoint,
)
from recpatch.config.schema.root import Config
from recpatch.cpu_tuning.allocator import LargeTables
from recpatch.data.batch import Batch, rank_batch
from recpatch.data.features.encoder import Encoder
from recpatch.data.rows import Rows
from recpatch.data.sampler import ContiguousRankSampler, GlobalBatchSampler
from recpatch.distributed.collectives import stack_over_ranks
from recpatch.distributed.rank_group import RankGroup
from recpatch.distributed.world import World
from recpatch.model_parallel.deterministic_ddp import freeze_ddp_buckets
from recpatch.model_parallel.table_access import id_maps, write_table_rows
from recpatch.model_parallel.wrapper import DistributedModelParallel
from recpatch.model_parallel.zch_meter import ZchMeter
from recpatch.models.table_specs import describe_tables
from recpatch.runs.trainer_state import TrainerCheckpoint
from recpatch.sharding.memory_estimate import dense_bytes
from recpatch.sharding.network import Network, PipelinedBatch
from recpatch.sharding.optimizers import Optimizers
from recpatch.sharding.planner import (
    describe_shards,
    make_plan,
    make_sharders,
    placements,
    topology_of,
)
from recpatch.tasks.objective import Objective, StepResult
from recpatch.tasks.retrieval import InBatchTask


def _is_finite(weight: torch.Tensor) -> bool:
    """By its extremes, since a mask would take a quarter of a table's memory again."""
    return not weight.numel() or bool(torch.stack(weight.aminmax()).isfinite().all())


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
        encoder: Encoder,
        world: World,
        total_steps: int,
        before_sharding: Callable[[Network], None] = lambda network: None,
    ) -> None:
        self.config, self.world = config, world
        plans = [None]
        with world.failures.fail_together():
            with torch.device("meta"):
                dense_bytes(
                    config, Objective(config, encoder, RankGroup(alone=True)), topology_of(world)
                )
            torch.manual_seed(config.seed)
            objective = Objective(config, encoder, RankGroup())
            self.tables, sharders = (
                describe_tables(config, encoder, objective.spec),
                make_sharders(config, world.device),
            )
            network = Network(config, self.tables, objective)
            before_sharding(network)
            if world.rank == 0:
                plans = [make_plan(config, self.tables, network, sharders, topology_of(world))]
        dist.broadcast_object_list(plans, group=world.control)

        with LargeTables():
            self.module = DistributedModelParallel(
                network, device=world.device, plan=plans[0], sharders=sharders
            )
        freeze_ddp_buckets(self.module)
        self._seed_ranks_apart(step=0)
        objective.register_forward_hook(lambda *_: world.watchdog.tick())
        self.objective, self.tasks = objective, objective.tasks
        placed = list(zip(self.tables, placements(plans[0], self.tables), strict=True))
        self.sharding = {table.feature: entry.sharding_type for table, entry in placed}
        self.shards = {table.feature: describe_shards(table, entry) for table, entry in placed}
        features = {table.name: table.feature for table in self.tables}
        self._zch_meters = {features[name]: ZchMeter(id_map) for name, id_map in id_maps(network)}
        self.optimizers = Optimizers(config.train, self.module, total_steps)
        self._data_wait_s = 0.0
        self._pipeline = (TrainPipelineSparseDist if self.tables else _PlainSteps)(
            self.module, self.optimizers, world.device
        )

    def write_pretrained(self, pretrained: dict[str, Rows]) -> None:
        for table in (table for table in self.tables if table.feature in pretrained):
            for _, part in pretrained[table.feature].slices():
                rows, vectors = (torch.tensor(part.matrices[key]) for key in ("rows", "vectors"))
                write_table_rows(
                    self.module.module.tables[table.collection], table.name, rows, vectors
                )

    def train(self, rows: Rows, order: GlobalBatchSampler, steps: range) -> Iterator[StepResult]:
        return self._run_steps(rows, order, steps, training=True)

    def score(self, rows: Rows) -> Iterator[StepResult]:
        """Each row once, without learning from it."""
        order = GlobalBatchSampler(len(rows), self.config.train.eval_batch_size)
        return self._run_steps(rows, order, range(order.steps_per_epoch), training=False)

    def compute_item_vectors(self, catalogue: Rows | None) -> None:
        """Two towers need them before they can score."""
        for task in (task for task in self.tasks if isinstance(task, InBatchTask)):
            assert catalogue is not None
            task.item_vectors = None
            order = ContiguousRankSampler(
                len(catalogue), self.config.train.eval_batch_size, self.world.size
            )
            steps = self._run_steps(catalogue, order, range(order.steps_per_epoch), training=False)
            task.item_vectors = torch.cat([step.outputs[task.name] for step in steps])

    def take_statistics(self) -> dict[str, Any]:
        """Collective: what the model and its tables add to a line of the log."""
        zch = {name: meter.take(self.world.control) for name, meter in self._zch_meters.items()}
        return getattr(self.objective.model, "take_statistics", dict)() | (
            {"zch": zch} if zch else {}
        )

    def take_data_wait(self) -> float:
        seconds, self._data_wait_s = self._data_wait_s, 0.0
        return seconds

    def is_finite(self) -> bool:
        return all(_is_finite(weight.data) for weight in self.module.parameters())

    def save(self, path: Path, extra: dict[str, Any]) -> None:
        save_checkpoint(
            path, self.module, self.optimizers.dense, extra=extra, group=self.world.control
        )
        self.world.watchdog.tick()

    def load(self, saved: TrainerCheckpoint) -> list[str]:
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

    def run(self, batches: Iterator[Batch], count: int, *, training: bool) -> Iterator[StepResult]:
        """The pipeline reads ahead, so a caller who wants to go on must take every result."""
        self.module.train(training)
        pipelined = map(PipelinedBatch, batches)
        for _ in range(count):
            with torch.set_grad_enabled(training):
                result = self._pipeline.progress(pipelined)
            self.world.watchdog.tick()
            yield result

    def _run_steps(
        self, rows: Rows, order: GlobalBatchSampler, steps: range, *, training: bool
    ) -> Iterator[StepResult]:
        def batches() -> Iterator[Batch]:
            for step in steps:
                started = time.perf_counter()
                batch = rank_batch(
                    self.config, rows, order.rows(step), self.world.rank, self.world.size, training
                )
                self._data_wait_s += training * (time.perf_counter() - started)
                yield batch

        return self.run(batches(), len(steps), training=training)
