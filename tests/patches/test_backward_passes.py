"""Accumulated, repeated, scaled and undivided gradients."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.comm_ops import set_gradient_division

import recpatch
from recpatch import patches
from tests.support.oracle import assert_matches
from tests.support.proofs import example_of, proves, warning_or_silence, wrong
from tests.support.ranks import on_ranks
from tests.support.tables import Table, collection, jagged, shard, whole

NO_WARNING = "Failed: DID NOT WARN"
ZEROS = {"init_fn": torch.nn.init.zeros_}


def zero_model(sharding, pooling="sum", **options):
    tables = [Table("t", ["a"], sharding, pooling, options=ZEROS)]
    return shard(collection(tables), tables, **options)


def loss_of(model, row=3):
    return model(jagged({"a": [[row]]}))["a"].sum()


@example_of("gradient_accumulation")
def step_of_two_micro_batches():
    model = zero_model("table_wise", optimizer=EmbOptimType.EXACT_ADAGRAD)
    is_patched = patches.status()["gradient_accumulation"].state == "applied"
    with recpatch.no_sync(model) if is_patched else nullcontext():
        loss_of(model).backward()
    loss_of(model).backward()
    return -whole(model, "t.weight")[3, 0].item()


@proves("gradient_accumulation", stock_fails_with="AssertionError: wrong step: Scalars are not")
def test_two_micro_batches_make_one_adagrad_step():
    assert_matches(torch.tensor(step_of_two_micro_batches()), torch.tensor(0.1), "step")


@example_of("gradient_division", ranks=2)
def undivided_gradient(pooling="sum"):
    set_gradient_division(False)
    model = zero_model("data_parallel", pooling)
    loss_of(model).backward()
    (weight,) = model.parameters()
    return weight.grad[3, 0].item()


@proves("gradient_division", cases=[("sum",), (None,)], stock_fails_with=wrong("step"))
def test_without_gradient_division_every_plan_sums_the_ranks_gradients(pooling):
    patches.apply(enable=["data_parallel_optimizer"])
    set_gradient_division(False)
    for sharding in ("data_parallel", "table_wise", "row_wise", "column_wise"):
        model = zero_model(sharding, pooling)
        loss_of(model).backward()
        assert_matches(whole(model, "t.weight")[3], torch.full((8,), -0.2), "step")


@example_of("warn_second_backward", ranks=2)
def second_backward():
    model = zero_model("data_parallel")
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    return warning_or_silence(loss.backward)


@proves("warn_second_backward", stock_fails_with=NO_WARNING)
def test_a_backward_pass_that_ddp_does_not_average_is_warned_of():
    model = zero_model("data_parallel")
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    with pytest.warns(patches.PatchWarning, match="add the losses up"):
        loss.backward()


def test_the_data_parallel_optimizer_averages_every_backward_pass():
    def run():
        patches.apply(enable=["data_parallel_optimizer"])
        model = zero_model("data_parallel")
        loss = loss_of(model, dist.get_rank())
        loss.backward(retain_graph=True)
        loss.backward()
        assert_matches(whole(model, "t.weight")[:2], torch.full((2, 8), -0.1), "steps")

    on_ranks(2, run)


@example_of("warn_repeated_updates")
def accumulate_as_usual():
    model = zero_model("table_wise")
    return warning_or_silence(lambda: [loss_of(model).backward() for _ in range(2)])


@proves("warn_repeated_updates", cases=[("sum",), (None,)], stock_fails_with=NO_WARNING, ranks=1)
def test_accumulating_without_no_sync_is_warned_of(pooling):
    model = zero_model("table_wise", pooling)
    loss_of(model).backward()
    with pytest.warns(patches.PatchWarning, match=r"recpatch\.no_sync"):
        loss_of(model).backward()


def test_accumulating_without_no_sync_is_warned_of_under_the_data_parallel_optimizer():
    def run():
        patches.apply(enable=["data_parallel_optimizer"])
        model = zero_model("data_parallel")
        loss_of(model).backward()
        with pytest.warns(patches.PatchWarning, match=r"recpatch\.no_sync"):
            loss_of(model).backward()

    on_ranks(1, run)


@pytest.mark.parametrize("enable", [[], ["data_parallel_optimizer"]])
def test_sound_loops_get_no_warning(enable):
    def run():
        patches.apply(enable=enable)
        models = [zero_model(sharding) for sharding in ("table_wise", "data_parallel")]
        dense = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

        def train(model):
            for optimizer in (dense, model.fused_optimizer, dense):
                (loss_of(model) + loss_of(model, 5)).backward()
                optimizer.step()
            for _ in range(2):
                with recpatch.no_sync(model):
                    (loss_of(model) + loss_of(model, 5)).backward()
                (loss_of(model) + loss_of(model, 5)).backward()
                dense.step()
            torch.amp.GradScaler("cpu", enabled=False).scale(torch.ones(()))

        return warning_or_silence(lambda: list(map(train, models)))

    assert on_ranks(2, run) == ["silence"] * 2


@example_of("warn_grad_scaler")
def scale_a_loss():
    model = zero_model("table_wise")
    return warning_or_silence(lambda: torch.amp.GradScaler("cpu").scale(loss_of(model)))


@proves(
    "warn_grad_scaler", cases=[("table_wise",), ("data_parallel",)], stock_fails_with=NO_WARNING
)
def test_a_scaled_loss_is_warned_of_on_every_rank(sharding):
    patches.apply(enable=["data_parallel_optimizer"])
    model = zero_model(sharding)
    with pytest.warns(patches.PatchWarning, match="use bfloat16"):
        torch.amp.GradScaler("cpu").scale(loss_of(model))


def test_a_scaler_is_fine_with_tables_that_the_dense_optimizer_trains():
    def run():
        model = zero_model("data_parallel")
        return warning_or_silence(lambda: torch.amp.GradScaler("cpu").scale(loss_of(model)))

    assert on_ranks(1, run) == ["silence"]
