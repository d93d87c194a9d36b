"""A config's model, sharded over all ranks, and the pipeline that runs batches through it."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from recpatch.cpu_tuning.allocator import LargeTables
from recpatch.data.batch import Batch, split_rows
from recpatch.data.collate import rank_batch
from recpatch.data.negatives import catalogue_batch, with_query_items
from recpatch.data.sampler import GlobalBatchSampler
from recpatch.data.source import BatchLoader
from recpatch.distributed.exchange import stack_over_ranks
from recpatch.distributed.groups import RankGroup
from recpatch.distributed.world import World
from recpatch.features.catalogue import Catalogue
from recpatch.features.encoder import Encoder
from recpatch.features.rows import Rows
from recpatch.models.build import describe_tables
from recpatch.patches.internal.accumulation import trust_ids, update_in_backward
from recpatch.patches.internal.tables import reporting_progress
from recpatch.sharded.access import WithoutDdp, freeze_ddp_buckets, write_table_rows
from recpatch.sharded.checkpoint.api import load_checkpoint, save_checkpoint
from recpatch.sharded.checkpoint.saved import SavedCheckpoint
from recpatch.sharded.wrapper import DistributedModelParallel
from recpatch.sharded.zch.meter import ZchMeter
from recpatch.tasks.dense_model import DenseModel, StepResult
from recpatch.tasks.head import ModelOutputs
from recpatch.training.memory import measure_dense_model
from recpatch.training.network import Network, PipelinedBatch
from recpatch.training.optimizers import Optimizers
from recpatch.training.plan import (
    describe_shards,
    make_plan,
    make_sharders,
    placements,
    topology_of,
)

Batches = BatchLoader | list[Batch]


class ShardedModel:
    """Every rank must construct it and call each of its methods.

    Args:
        encoder: Holds the config, and the sizes of the vocabularies.
        world: The ranks.
        catalogue: With the items' features, if the model has an item tower.
        trains: Whether a training step must fit in memory.
        before_sharding: Is called with the unsharded network.
    """

    def __init__(
        self,
        encoder: Encoder,
        world: World,
        catalogue: Catalogue | None = None,
        *,
        trains: bool = True,
        before_sharding: Callable[[Network], None] = lambda network: None,
    ) -> None:
        self.layout = encoder.layout
        self.world = world
        self.catalogue = catalogue or encoder.catalogue
        with world.fail_together():
            unsplit = measure_dense_model(encoder, topology_of(world), trains)
            _seed(self.layout.seed, world)
            self.dense_model = DenseModel(encoder, RankGroup())
            self.tables = describe_tables(encoder)
            self.network = Network(self.layout, self.tables, self.dense_model)
            before_sharding(self.network)
            sharders = make_sharders(self.layout, world.device)

        plan = world.on_first_rank(
            lambda: make_plan(
                unsplit, self.tables, self.network, sharders, topology_of(world), trains
            )
        )
        with LargeTables(), reporting_progress(world.watchdog.sign_of_life):
            self.module = DistributedModelParallel(
                self.network,
                device=world.device,
                plan=plan,
                sharders=sharders,
                data_parallel_wrapper=WithoutDdp() if world.size == 1 else None,
            )
        freeze_ddp_buckets(self.module)
        update_in_backward(self.module)  # A step has one backward pass.
        trust_ids(self.module)  # The encoder has checked them, which saves a collective a step.
        _seed_ranks_apart(self.layout.seed, step=0, world=world)
        self.dense_model.register_forward_hook(lambda *_: world.watchdog.tick())
        self.optimizers = Optimizers(self.layout.train, self.module)
        self._pipeline = Pipeline(self.module, self.optimizers, world, has_tables=bool(self.tables))

        # By feature: the sharding type, and where each shard is.
        self.sharding: dict[str, str] = {}
        self.shards: dict[str, list[dict[str, Any]]] = {}
        for table, placement in zip(self.tables, placements(plan, self.tables), strict=True):
            self.sharding[table.feature] = placement.sharding_type
            self.shards[table.feature] = describe_shards(table, placement)
        features = {table.name: table.feature for table in self.tables}
        self._zch_meter = ZchMeter(self.network, features, world.control)

    # Running batches.

    def train(self, batches: Batches) -> Iterator[StepResult]:
        """Each `next` on the result takes one training step."""
        return self._pipeline.run(batches, training=True)

    def score(self, batches: Batches) -> Iterator[tuple[Batch, ModelOutputs]]:
        """Yield each batch with the model's outputs, without learning from it."""
        add_items = partial(with_query_items, self.layout, self.catalogue)
        return self._pipeline.run(batches, training=False, transform=add_items)

    def score_rows(self, rows: Rows) -> Iterator[tuple[Batch, ModelOutputs]]:
        """Score each row once, on one of the ranks."""
        sampler = GlobalBatchSampler(len(rows), self.layout.train.eval_batch_size)
        rank, size = self.world.rank, self.world.size

        def make_batch(step: int) -> Batch:
            return rank_batch(self.layout, rows, sampler.rows(step), rank, size, training=False)

        return self.score(BatchLoader(make_batch, range(sampler.steps_per_epoch)))

    def update_item_vectors(self) -> None:
        """Run the item tower, if there is one. Call this before scoring with new weights."""
        head, catalogue = self.dense_model.item_tower_head, self.catalogue
        if head is None:
            return
        head.use_items(None)  # Frees the old ones first.
        shares = split_rows(range(len(catalogue)), self.world.size)
        own = shares[self.world.rank]
        size = max(self.layout.train.eval_batch_size, head.least_items_at_once)
        # The first share is the largest, and all ranks must run equally many batches.
        parts = [own[start : start + size] for start in range(0, len(shares[0]), size)]

        def make_batch(index: int) -> Batch:
            return catalogue_batch(self.layout, catalogue, np.array(parts[index], np.int64))

        scored = self.score(BatchLoader(make_batch, range(len(parts))))
        vectors = [outputs["items"][: len(parts[i])] for i, (_, outputs) in enumerate(scored)]
        events = catalogue.rows.events
        head.use_items(torch.cat(vectors), events.trend if events else None)

    # Weights.

    def write_pretrained(self, pretrained: dict[str, Rows], features: Collection[str]) -> None:
        """Copy the pretrained vectors of these features into their tables."""
        for table in self.tables:
            if table.feature not in features:
                continue
            collection = self.network.tables[table.collection]
            for _, part in pretrained[table.feature].slices():
                rows = torch.tensor(part.matrices["rows"])
                vectors = torch.tensor(part.matrices["vectors"])
                write_table_rows(collection, table.name, rows, vectors)

    def is_finite(self) -> bool:
        """Whether this rank's weights hold no NaN and no infinity."""
        return all(_is_finite(weight.data) for weight in self.module.parameters())

    def save(self, path: Path, extra: dict[str, Any], wait: bool) -> Future[None]:
        dense, control = self.optimizers.dense, self.world.control
        return save_checkpoint(path, self.module, dense, extra=extra, wait=wait, group=control)

    def load(self, checkpoint: SavedCheckpoint) -> None:
        """Load the weights and the optimizers' state, and warn of each thing converted."""
        dense, control = self.optimizers.dense, self.world.control
        with self.optimizers.keeping_options():
            load_checkpoint(checkpoint, self.module, dense, group=control)

    # State other than the weights.

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs beside the weights and the optimizers' state."""
        return {
            "zch": self._zch_meter.totals(),
            "random": _gather_random_states(self.world),
        }

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self._zch_meter.restart(state["zch"])
        _seed_ranks_apart(self.layout.seed, step, self.world)
        _restore_random_states(state["random"], self.world)

    def take_statistics(self) -> dict[str, Any]:
        """Return what the model and its tables add to a record of the log, and reset that."""
        zch = self._zch_meter.take()
        model: Any = self.dense_model.model
        statistics = model.take_statistics() if hasattr(model, "take_statistics") else {}
        return {**statistics, "zch": zch} if zch else statistics

    def reset_statistics(self) -> None:
        self._zch_meter.restart({})


def _is_finite(weight: torch.Tensor) -> bool:
    """Look at the extremes, since a mask would take a quarter of a table's memory again."""
    return not weight.numel() or bool(torch.stack(weight.aminmax()).isfinite().all())


class Pipeline:
    def __init__(
        self, module: nn.Module, optimizers: Optimizers, world: World, has_tables: bool
    ) -> None:
        self._module = module
        self._optimizers = optimizers
        self._world = world
        self._progress: Callable[[Iterator[PipelinedBatch]], Any] = self._run_next
        if has_tables and world.size > 1:
            # It overlaps the exchange of ids with the step before. It rewrites the model, so there
            # is one for all runs.
            self._progress = TrainPipelineSparseDist(module, optimizers, world.device).progress

    def run(
        self,
        batches: Batches,
        *,
        training: bool,
        transform: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> Iterator[Any]:
        """Yield, for each batch, the second value that `DenseModel.forward` returns.

        The pipeline reads ahead, so take every result before starting another run.
        """
        self._module.train(training)

        def finish(batch: Batch) -> Batch:
            return _pinned(transform(batch), self._world.device)

        if isinstance(batches, BatchLoader):
            finished = batches.made_ahead(finish)
        else:
            finished = (finish(batch) for batch in batches)
        inputs = map(PipelinedBatch, finished)
        with closing(finished):
            for _ in range(len(batches)):
                with torch.set_grad_enabled(training):
                    result = self._progress(inputs)
                self._world.watchdog.tick()
                yield result

    def _run_next(self, inputs: Iterator[PipelinedBatch]) -> Any:
        """With no ids to exchange, TorchRec's pipeline would only add to the host's work."""
        batch = next(inputs).to(self._world.device, non_blocking=True)
        if not self._module.training:
            return self._module(batch)[1]
        self._optimizers.zero_grad()
        loss, result = self._module(batch)
        loss.backward()
        self._optimizers.step()
        return result


def _pinned(batch: Batch, device: torch.device) -> Batch:
    """Only from pinned memory does a copy to a GPU run beside the computation."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # A new thread would open a context on the first GPU.
        return batch.map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


def _seed_ranks_apart(seed: int, step: int, world: World) -> None:
    """With one seed, all ranks would draw the same noise for their rows."""
    _seed((seed + 1 + world.rank + (step << 24)) % 2**63, world)


def _seed(seed: int, world: World) -> None:
    """`torch.manual_seed` would also seed the other GPUs, whose state a run does not put back."""
    torch.default_generator.manual_seed(seed)
    if world.device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _gather_random_states(world: World) -> dict[str, torch.Tensor]:
    """Return all ranks' states, by device type. Every rank must call this."""
    return {
        device_type: stack_over_ranks(generator.get_state(), world.control)
        for device_type, generator in _generators(world).items()
    }


def _restore_random_states(states: dict[str, torch.Tensor], world: World) -> None:
    """Restore them only if they are of as many ranks."""
    for device_type, generator in _generators(world).items():
        if len(states.get(device_type, ())) == world.size:
            generator.set_state(states[device_type][world.rank].clone())


def _generators(world: World) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if world.device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[world.device.index]
    return generators
