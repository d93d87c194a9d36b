"""A config's model, sharded over the world, and the pipeline that runs batches through it."""

import time
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from recpatch.config.schema import Config
from recpatch.data.batch import make_batch
from recpatch.data.encoder import Encoder
from recpatch.data.order import BatchOrder
from recpatch.data.rows import Rows
from recpatch.distributed.model_parallel import DistributedModelParallel
from recpatch.distributed.world import World
from recpatch.engine.network import Network, PipelinedBatch, StepResult
from recpatch.engine.optimizers import Optimizers, fused_params
from recpatch.engine.planning import make_plan, make_sharders, sharding_types, topology_of
from recpatch.engine.tables import describe_tables

_SMALLEST_EVAL_BATCH = 256


class ShardedModel:
    def __init__(
        self,
        config: Config,
        encoder: Encoder,
        world: World,
        total_steps: int,
        before_sharding: Callable[[Network], None] = lambda network: None,
    ) -> None:
        self.config, self.encoder, self.world = config, encoder, world
        plans = [None]
        with world.failures.shared():
            self.tables = describe_tables(config, encoder)
            fused = fused_params(config.train, self.tables[0])
            sharders = make_sharders(fused)
            torch.manual_seed(config.seed)
            network = Network(config, encoder, self.tables, world.size)
            before_sharding(network)
            if world.rank == 0:
                plans = [make_plan(config, self.tables, network, sharders, topology_of(world))]
        dist.broadcast_object_list(plans, group=world.control)

        self.module = DistributedModelParallel(
            network, device=world.device, plan=plans[0], sharders=sharders
        )
        # From here on the ranks draw apart, or they would all drop the same units out.
        torch.manual_seed((config.seed + 1 + world.rank) % 2**63)
        self.tasks = network.objective.tasks
        self.sharding = sharding_types(plans[0], self.tables)
        self.optimizers = Optimizers(config.train, self.module, total_steps)
        self.data_wait_s = 0.0
        self._pipeline = TrainPipelineSparseDist(self.module, self.optimizers, world.device)

    def train(self, rows: Rows, order: BatchOrder, steps: range) -> Iterator[StepResult]:
        self.module.train()
        return self._run(rows, order, steps, training=True)

    def score(self, rows: Rows) -> Iterator[StepResult]:
        """Every row once, in order, without learning from it."""
        self.module.eval()
        order = BatchOrder(len(rows), max(self.config.train.batch_size, _SMALLEST_EVAL_BATCH))
        return self._run(rows, order, range(order.steps_per_epoch), training=False)

    def _run(
        self, rows: Rows, order: BatchOrder, steps: range, *, training: bool
    ) -> Iterator[StepResult]:
        """The pipeline reads ahead, so the caller must take every result."""
        batches = self._batches(rows, order, steps, training)
        for _ in steps:
            with torch.set_grad_enabled(training):
                result = self._pipeline.progress(batches)
            yield result

    def _batches(
        self, rows: Rows, order: BatchOrder, steps: Iterable[int], timed: bool
    ) -> Iterator[PipelinedBatch]:
        for step in steps:
            started = time.perf_counter()
            batch = make_batch(
                self.config, rows, order.rows(step), self.world.rank, self.world.size
            )
            self.data_wait_s += timed * (time.perf_counter() - started)
            yield PipelinedBatch(batch)
