"""`recpatch.no_sync`. tests/patches/test_random_lives.py also draws it, under random plans."""

import gc
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import recpatch
from recpatch import patches
from tests.support.oracle import probe_loss
from tests.support.random_models import SHARDINGS, draw_step
from tests.support.ranks import on_ranks
from tests.support.tables import (
    CPU,
    DistributedModelParallel,
    Lookup,
    Table,
    collection,
    jagged,
    plan_for,
    shard,
    whole,
    zch_collection,
    zch_rows,
)
from tests.support.twins import OPTIMIZERS, Twins


def micro_batches(twins, seed, count=3, variable=False):
    rng, ranks = random.Random(seed), dist.get_world_size()
    options = twins.tables, False, twins.weighted, variable
    return [draw_step(rng, ranks, *options) for _ in range(count)]


def one_table_of_each_plan(pooling):
    shardings = [*SHARDINGS, "table_row_wise", "grid"] if pooling else SHARDINGS
    return [Table(name, ["a", "b"], name, pooling) for name in shardings]


POOLINGS = ["sum", "mean", None]
PAIRS_OF_LOOPS = [("inside", "pipeline"), ("outside", "plain")]


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_micro_batches_make_the_step_of_one_batch_under_every_plan(optimizer, pooling):
    """Each kind of loop meets every optimizer and every pooling."""
    turn = list(OPTIMIZERS).index(optimizer) + POOLINGS.index(pooling)

    def run():
        for how in PAIRS_OF_LOOPS[turn % 2]:
            twins = Twins(one_table_of_each_plan(pooling), optimizer)
            for seed, count in enumerate([3, 2]):
                twins.train(*micro_batches(twins, seed, count), how=how)

    on_ranks(2, run)


def test_variable_batches_with_weights():
    def run():
        tables = [Table(name, ["a", "b"], name, "mean") for name in SHARDINGS[:3]]
        twins = Twins(tables, "sgd", weighted=True)
        twins.train(*micro_batches(twins, 0, variable=True))

    on_ranks(3, run)


@pytest.mark.parametrize("forward_is_inside", [False, True])
def test_no_gradient_is_averaged_under_it_even_in_the_first_step(forward_is_inside):
    def run():
        twins = Twins([Table("t", ["a"], "data_parallel")])
        features = jagged({"a": [[dist.get_rank()]]})
        gradients = []
        for _ in range(2):
            loss = None if forward_is_inside else twins.model(features)[0]
            with recpatch.no_sync(twins.model), mock.patch.object(dist, "all_reduce", None):
                (loss or twins.model(features)[0]).backward()
            gradients.append(float(twins.model.module.head.gain.grad))
        twins.model(features)[0].backward()
        return gradients, float(twins.model.module.head.gain.grad)

    (first, averaged), (second, also_averaged) = on_ranks(2, run)
    assert first[0] != pytest.approx(second[0])
    assert [first[1], second[1]] == pytest.approx([2 * first[0], 2 * second[0]])
    assert averaged == also_averaged == pytest.approx(3 * (first[0] + second[0]) / 2)


def test_a_communication_hook_changes_no_result():
    def run():
        twins = Twins([Table("t", ["a"])])
        twins.model._dmp_wrapped_module.register_comm_hook(None, allreduce_hook)
        for seed in range(3):
            twins.train(*micro_batches(twins, seed))

    on_ranks(2, run)


def test_a_table_that_the_dense_optimizer_trains_accumulates_too():
    def train(accumulates):
        tables = [Table("t", ["a"], "data_parallel")]
        model = shard(collection(tables, device=CPU), tables, learning_rate=None)
        for step in range(3):
            model.zero_grad()
            losses = (model(jagged({"a": [[n + dist.get_rank()]]}))["a"].sum() for n in (0, step))
            if accumulates:
                with recpatch.no_sync(model):
                    next(losses).backward()
            sum(losses).backward()
        return model.module.tables.embedding_bags["t"].weight.grad.clone()

    assert_close(on_ranks(2, train, True), on_ranks(2, train, False))


def test_ddps_own_no_sync_keeps_the_copies_of_a_data_parallel_table_equal():
    def run():
        twins = Twins([Table("t", ["a"], "data_parallel")], "adagrad")
        steps = micro_batches(twins, 0, count=2)
        (lookup,) = twins.model.module.tables._lookups
        for step, context in zip(steps, (lookup.no_sync(), nullcontext())):
            with context:
                twins.model(step[dist.get_rank()].features())[0].backward()
        twins.optimizer.step()
        twins._plain_step(steps)
        twins.assert_same_weights()

    on_ranks(2, run)


def test_zero_grad_discards_what_has_accumulated():
    def run():
        twins = Twins([Table("s", ["a"]), Table("d", ["a"], "data_parallel")], "adagrad")
        discarded, step = micro_batches(twins, 0, count=2)
        with recpatch.no_sync(twins.model):
            twins.model(discarded[dist.get_rank()].features())[0].backward()
        twins.train(step)

    on_ranks(2, run)


def test_a_collection_that_the_last_micro_batch_skips_is_updated_with_the_others():
    def run():
        tables = [Table(name, [name], "table_wise", shift=n) for n, name in enumerate("ab")]
        model = torch.nn.ModuleList(shard(collection([table]), [table]) for table in tables)
        before = whole(model[1], "b.weight")
        with recpatch.no_sync(model):
            model[1](jagged({"b": [[3]]}))["b"].sum().backward()
        model[0](jagged({"a": [[3]]}))["a"].sum().backward()
        assert (before - whole(model[1], "b.weight"))[3, 0].item() == pytest.approx(0.1)

    on_ranks(2, run)


def test_position_weights_get_their_gradient():
    def train(accumulates):
        torch.manual_seed(0)
        tables = [Table("t", ["a"], "table_wise")]
        bags = collection(tables, weighted=True)
        module = FeatureProcessedEmbeddingBagCollection(bags, {"a": PositionWeightedModule(3)})
        planned = plan_for(bags, tables, optimizer=EmbOptimType.EXACT_ADAGRAD)
        sharder = FeatureProcessedEmbeddingBagCollectionSharder(*planned["sharders"])
        plan = ShardingPlan(planned["plan"].plan)
        model = DistributedModelParallel(Lookup(module), device=CPU, plan=plan, sharders=[sharder])
        rows = [[1, 2], [2, 1, 5]]
        if accumulates:
            with recpatch.no_sync(model):
                model(jagged({"a": [rows.pop(0)]}))["a"].sin().sum().backward()
        model(jagged({"a": rows}))["a"].sin().sum().backward()
        (weights,) = (p for name, p in model.named_parameters() if "position" in name)
        assert weights.grad.all()
        return whole(model, "t.weight"), weights.grad

    assert_close(on_ranks(1, train, True), on_ranks(1, train, False))


@pytest.mark.parametrize("pooling", ["sum", None])
def test_a_zch_row_does_not_get_the_gradient_of_the_id_that_it_was_taken_from(pooling):
    def run():
        zeros = {"init_fn": lambda weight: weight.data.zero_()}
        table = Table("t", ["a"], pooling=pooling, rows=2, options=zeros)
        model = shard(zch_collection([table]), [table])
        with recpatch.no_sync(model):
            (5 * model(jagged({"a": [[10] * 2]}))["a"].sum()).backward()
        model(jagged({"a": [[20] * 3]}))["a"].sum().backward()
        assert zch_rows(model, table) == {20: 0}
        assert whole(model, "t.weight")[0, 0].item() == pytest.approx(-0.3)

    on_ranks(1, run)


def test_what_it_keeps_does_not_grow_with_the_table():
    def bytes_in_tensors():
        gc.collect()
        tensors = (value for value in gc.get_objects() if type(value) is torch.Tensor)
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def kept_bytes(rows):
        tables = [Table("t", ["a"], rows=rows)]
        model = shard(collection(tables), tables, optimizer=EmbOptimType.EXACT_ADAGRAD)
        probe_loss(model(jagged({"a": [[1]]})), 0).backward()
        before = bytes_in_tensors()
        with recpatch.no_sync(model):
            probe_loss(model(jagged({"a": [[1, 2], [3]]})), 0).backward()
        return bytes_in_tensors() - before

    assert 0 < on_ranks(1, kept_bytes, 10)[0] == on_ranks(1, kept_bytes, 100_000)[0]


def test_it_refuses_to_run_without_its_patch():
    def run():
        patches.apply(skip=["gradient_accumulation"])
        with pytest.raises(recpatch.UserError, match="needs the patch gradient_accumulation"):
            recpatch.no_sync(torch.nn.Linear(1, 1)).__enter__()

    on_ranks(0, run)


@pytest.mark.parametrize("as_view", [False, True])
def test_a_parameter_that_the_last_micro_batch_leaves_out_is_averaged(as_view):
    class Heads(torch.nn.Module):
        def forward(self, index):
            return self.gains[index] * (dist.get_rank() + 1)

    def run():
        patches.apply()
        heads = Heads()
        heads.gains = torch.nn.ParameterList([torch.ones(()), torch.ones(())])
        model = torch.nn.parallel.DistributedDataParallel(
            heads, find_unused_parameters=True, gradient_as_bucket_view=as_view
        )
        with recpatch.no_sync(model):
            model(0).backward()
        model(1).backward()
        return [gain.grad.item() for gain in heads.gains]

    assert on_ranks(2, run) == [[1.5, 1.5]] * 2
