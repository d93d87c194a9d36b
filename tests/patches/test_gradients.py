"""Gradients and updates that stock TorchRec loses or changes."""

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from recpatch import patches
from tests.patches.test_warnings import NO_WARNING, warns_once
from tests.support.oracle import Sample, assert_matches, check_steps
from tests.support.proofs import example_of, no_error, proves, warning_or_silence, wrong
from tests.support.ranks import on_ranks
from tests.support.tables import (
    CPU,
    DistributedModelParallel,
    Lookup,
    Table,
    collection,
    device,
    jagged,
    overwrite,
    plan_for,
    row_numbers,
    shard,
    whole,
    zch_collection,
)

NO_OPERATOR = "NotImplementedError: .*fbgemm::jagged_unique_indices"


@example_of("variable_batch_sequences")
def row_that_is_read_twice():
    table = Table("t", ["a"], "table_wise", None)
    model = shard(collection([table]), [table])
    overwrite(model, table, row_numbers(table))
    model(jagged({"a": [[3]]}, inverse={"a": [0, 0]}))["a"].sum().backward()
    return whole(model, "t.weight")[3, 0].item()


@proves(
    "variable_batch_sequences",
    cases=[("table_wise",), ("row_wise",), ("column_wise",), ("data_parallel",)],
    stock_fails_with=wrong("weights in table 't'"),
)
def test_sequences_train_on_a_variable_batch(sharding):
    tables = [Table("t", ["a", "b"], sharding, None)]
    samples = [
        Sample({"a": [[1, 2], [9]], "b": [[4]]}, inverse={"a": [0, 1, 0], "b": [0, 0, 0]}),
        Sample({"a": [[2]], "b": [[], [7, 7], [5]]}, inverse={"a": [0, 0, 0], "b": [1, 0, 1]}),
    ]
    check_steps(shard(collection(tables), tables), tables, [samples])


def shard_with_dedup(build):
    tables = [Table("t", ["a"], pooling=None)]
    module = build(tables)
    planned = plan_for(module, tables)
    (sharder,) = planned["sharders"]
    getattr(sharder, "_e_sharder", sharder)._use_index_dedup = True
    return DistributedModelParallel(Lookup(module), device=device(), **planned), tables


@example_of("index_dedup", stock_crashes_with=NO_OPERATOR)
def look_up_with_dedup():
    model, _ = shard_with_dedup(collection)
    return no_error(lambda: model(jagged({"a": [[1, 1]]})))


@proves("index_dedup", cases=[(collection,), (zch_collection,)], stock_fails_with=NO_OPERATOR)
def test_index_dedup_on_a_cpu(build):
    check_steps(*shard_with_dedup(build), [Sample({"a": [[1, 1, 2], [2]]})])


def step_in_backward(optimizer, options, gradient, *, pooling="sum", fused=None):
    """Return row 1 of a table of zeros after a step: sharded if `fused` is given, else plain."""
    table = Table("t", ["a"], "table_wise", pooling, options={"init_fn": torch.nn.init.zeros_})
    module = collection([table], device=CPU)
    _apply_optimizer_in_backward(optimizer, module.parameters(), dict(options))
    model = Lookup(module)
    if fused is not None:
        planned = plan_for(module, [table])
        planned["sharders"][0].fused_params.clear()
        planned["sharders"][0].fused_params.update(fused)
        model = DistributedModelParallel(model, device=device(), **planned)
    (model(jagged({"a": [[1]]}))["a"].sum() * gradient).backward()
    return whole(model, "t.weight")[1]


@example_of("optimizer_defaults")
def adagrad_step():
    return -step_in_backward(torch.optim.Adagrad, {"lr": 0.1}, 1e-8, fused={})[0].item()


@proves(
    "optimizer_defaults",
    ranks=1,
    cases=[(torch.optim.Adagrad, "sum"), (RowWiseAdagrad, "sum"), (torch.optim.SGD, None)],
    stock_fails_with=wrong("step"),
)
def test_an_optimizer_in_the_backward_pass_keeps_its_defaults(optimizer, pooling):
    gradient = 1.0 if optimizer is torch.optim.SGD else 1e-8
    expected = step_in_backward(optimizer, {}, gradient, pooling=pooling)
    actual = step_in_backward(optimizer, {}, gradient, pooling=pooling, fused={})
    assert_matches(actual, expected, "step")


def test_options_that_were_given_win_over_the_defaults():
    def check():
        patches.apply()
        for options, fused in (
            ({"lr": 0.1, "eps": 3e-8}, {}),
            ({}, {"learning_rate": 0.1, "eps": 3e-8}),
        ):
            row = step_in_backward(torch.optim.Adagrad, options, 1e-8, fused=fused)
            assert row[0].item() == pytest.approx(-0.025)

    on_ranks(1, check)


def look_up_gated(build, gate):
    tables = [Table("t", ["a"])]
    features = jagged({"b": [[2]], "a": [[1]]}, {"b": [[1.0]], "a": [[1.0]]})
    features._weights = features.weights() * gate
    shard(build(tables, weighted=True), tables)(features)


@example_of("warn_learned_weights")
def gated_lookup():
    return warning_or_silence(lambda: look_up_gated(collection, torch.ones((), requires_grad=True)))


@proves(
    "warn_learned_weights", cases=[(collection,), (zch_collection,)], stock_fails_with=NO_WARNING
)
def test_weights_that_need_a_gradient(build):
    assert warning_or_silence(lambda: look_up_gated(build, torch.ones(()))) == "silence"
    with warns_once("does not train; make it the feature processor"):
        look_up_gated(build, torch.ones((), requires_grad=True))
