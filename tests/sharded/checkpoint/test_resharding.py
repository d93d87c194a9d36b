"""Train, save, load on other ranks under another plan, train on, and compare with plain PyTorch."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import recpatch
from recpatch import parallel
from recpatch.messages import collecting
from recpatch.sharded.checkpoint import tensors as saved_tensors
from recpatch.sharded.checkpoint.saved import SavedCheckpoint
from tests.support.fast_forks import patch_for_this_call
from tests.support.ranks import on_ranks
from tests.support.runs import mistake
from tests.support.tables import CPU, RATE, Lookup, Table, collection, jagged, plan_for, whole

ROWS, DIM, BATCH = 13, 8, 6
ADAGRAD, ROWWISE = EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
PLANS = ["table_wise", "row_wise", "column_wise", "data_parallel"]


def initial_table():
    return torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(1))


def batch(step):
    return torch.randint(ROWS, (BATCH, 2), generator=torch.Generator().manual_seed(step))


def dense_layers(split):
    torch.manual_seed(0)
    if not split:
        return nn.Sequential(nn.Linear(DIM, 5), nn.Tanh(), nn.Linear(5, 1))
    first = parallel.ColumnParallelLinear(DIM, 5, gather_output=True, per_rank_batch=True)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(5, 1))


class Model(Lookup):
    def __init__(self, tables, split):
        super().__init__(tables)
        self.dense = dense_layers(split)

    def forward(self, features):
        return self.dense(super().forward(features)["f"])


def build(sharding, kind=ADAGRAD, split=False, skip=(), dense=torch.optim.Adam):
    if skip:
        recpatch.patches.apply(skip=skip)
    tables = [Table("t", ["f"], sharding, rows=ROWS, dim=DIM)]
    bags = collection(tables, device=CPU)
    bags.embedding_bags["t"].weight.data.copy_(initial_table())
    planned = plan_for(bags, tables, optimizer=kind, eps=1e-3)
    model = recpatch.DistributedModelParallel(Model(bags, split), device=CPU, **planned)
    dense_parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    keyed = KeyedOptimizerWrapper(dense_parameters, lambda params: dense(params, lr=RATE, eps=1e-3))
    return model, CombinedOptimizer([model.fused_optimizer, keyed])


def take_steps(model, optimizer, steps):
    for step in steps:
        local_ids = batch(step).tensor_split(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        loss = (model(jagged({"f": local_ids.tolist()})) - 1).square().sum()
        (loss * dist.get_world_size() / BATCH).backward()
        optimizer.step()


def train_plain(steps, width_at=lambda step: 1, dense=torch.optim.Adam):
    """Train in plain PyTorch. `width_at(step)` columns share one of Adagrad's sums."""
    table = initial_table().requires_grad_()
    layers = dense_layers(False)
    sums = torch.zeros(ROWS, DIM)
    optimizer = dense(layers.parameters(), lr=RATE, eps=1e-3)
    for step in range(steps):
        optimizer.zero_grad()
        table.grad = None
        (layers(table[batch(step)].sum(dim=1)) - 1).square().mean().backward()
        optimizer.step()
        width = width_at(step)
        sums = (sums + table.grad.square()).view(ROWS, -1, width).mean(dim=2, keepdim=True)
        sums = sums.expand(-1, -1, width).reshape(ROWS, DIM)
        table.data -= RATE * table.grad / (sums.sqrt() + 1e-3)
    return table.data, layers[0].weight.data


def save_after_three(path, *args, **options):
    model, optimizer = build(*args, **options)
    take_steps(model, optimizer, range(3))
    recpatch.save_checkpoint(path, model, optimizer)


def load_and_take_three(path, *args, **options):
    model, optimizer = build(*args, **options)
    with collecting() as logged:
        notes = recpatch.load_checkpoint(path, model, optimizer).notes
    if dist.get_rank() == 0:
        assert set(notes) <= set(logged.warnings)
    take_steps(model, optimizer, range(3, 6))
    return (whole(model, "t.weight"), whole(model, "0.weight")), notes


@pytest.mark.parametrize("saved_as", PLANS)
def test_any_plan_on_two_ranks_goes_on_under_any_plan_on_three(tmp_path, saved_as):
    def save_in_small_blocks():
        patch_for_this_call(saved_tensors, "BLOCK_BYTES", 64)
        save_after_three(tmp_path, saved_as, split=True)

    on_ranks(2, save_in_small_blocks)

    def load_under_each_plan():
        return [load_and_take_three(tmp_path, plan, split=True) for plan in PLANS]

    results = on_ranks(3, load_under_each_plan)[0]
    results += on_ranks(1, load_and_take_three, tmp_path, "row_wise")
    for weights, notes in results:
        torch.testing.assert_close(weights, train_plain(6))
        assert notes == []


@pytest.mark.parametrize(
    ("before", "after", "widths"),
    [
        (("column_wise", ROWWISE), ("table_wise", ROWWISE), (8, 8)),
        (("row_wise", ROWWISE), ("column_wise", ROWWISE), (8, 8)),
        (("column_wise", ADAGRAD), ("data_parallel", ROWWISE), (1, 8)),
        (("data_parallel", ROWWISE), ("row_wise", ADAGRAD), (8, 1)),
    ],
)
def test_sums_are_averaged_over_the_same_columns_with_a_note(tmp_path, before, after, widths):
    on_ranks(2, save_after_three, tmp_path, *before)
    weights, notes = on_ranks(2, load_and_take_three, tmp_path, *after)[0]
    torch.testing.assert_close(weights, train_plain(6, lambda step: widths[step >= 3]))
    expected = [True] if widths[0] != widths[1] else []
    assert ["tables.embedding_bags.t.weight had" in note for note in notes] == expected


@pytest.mark.parametrize("plans", [("data_parallel", "row_wise"), ("table_wise", "data_parallel")])
def test_a_table_moves_between_the_dense_optimizer_and_the_kernel(tmp_path, plans):
    options = {"skip": ["data_parallel_optimizer"], "dense": torch.optim.Adagrad}
    on_ranks(2, lambda: save_after_three(tmp_path, plans[0], **options))
    weights, notes = on_ranks(3, lambda: load_and_take_three(tmp_path, plans[1], **options))[0]
    torch.testing.assert_close(weights, train_plain(6, dense=torch.optim.Adagrad))
    assert notes == []


@pytest.mark.parametrize("plans", [("data_parallel", "row_wise"), ("row_wise", "data_parallel")])
def test_a_table_keeps_its_rate_when_it_becomes_or_stops_being_data_parallel(tmp_path, plans):
    def run():
        model, optimizer = build(plans[0])
        for group in model.fused_optimizer.param_groups:
            group["lr"] = RATE / 2
        take_steps(model, optimizer, range(3))
        recpatch.save_checkpoint(tmp_path / "ours", model, optimizer)
        optimizer.save_param_groups(True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        dcp.save(state, checkpoint_id=tmp_path / "plain")
        take_steps(model, optimizer, range(3, 6))
        expected = whole(model, "t.weight"), whole(model, "0.weight")
        for name in ("ours", "plain"):
            weights, notes = load_and_take_three(tmp_path / name, plans[1])
            torch.testing.assert_close(weights, expected)
            assert notes == []

    on_ranks(2, run)


def test_groups_that_a_plain_checkpoint_has_mixed_up_are_not_loaded(tmp_path):
    def run():
        model, optimizer = build("table_wise")  # Only one rank has a fused group.
        take_steps(model, optimizer, range(3))
        optimizer.save_param_groups(True)
        optimizer.param_groups[0]["lr"] = 7.0
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        dcp.save(state, checkpoint_id=tmp_path)
        return load_and_take_three(tmp_path, "row_wise")

    weights, (note,) = on_ranks(2, run)[0]
    torch.testing.assert_close(weights, train_plain(6))
    assert "has no options that can be read, and keeps its own" in note


def test_a_table_that_torchs_optimizer_trained_does_not_lose_its_state_unasked(tmp_path):
    def save(name, dense):
        model, optimizer = build("data_parallel", skip=["data_parallel_optimizer"], dense=dense)
        take_steps(model, optimizer, range(3))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        dcp.save(state, checkpoint_id=tmp_path / name)
        recpatch.patches.apply()

    def run():
        warnings.simplefilter("ignore")
        save("adam", torch.optim.Adam)
        model, optimizer = build("data_parallel")
        with pytest.raises(
            recpatch.UserError, match=r"state of adam for .*t\.weight.*strict=False"
        ):
            recpatch.load_checkpoint(tmp_path / "adam", model, optimizer)
        assert torch.equal(whole(model, "t.weight"), initial_table())
        (note,) = recpatch.load_checkpoint(tmp_path / "adam", model, optimizer, strict=False).notes
        assert "is that of adam, so adagrad starts afresh" in note

        def with_momentum(params, lr, eps):
            return torch.optim.SGD(params, lr, momentum=0.9)

        save("sgd", with_momentum)
        model, optimizer = build("data_parallel", EmbOptimType.EXACT_SGD, dense=with_momentum)
        (note,) = recpatch.load_checkpoint(tmp_path / "sgd", model, optimizer).notes
        assert "t.weight had momentum_buffer, which a fused optimizer lacks" in note

    on_ranks(1, run)


def test_another_optimizer_starts_afresh_with_a_note(tmp_path):
    on_ranks(1, save_after_three, tmp_path, "row_wise")
    load = partial(load_and_take_three, tmp_path, "row_wise", dense=torch.optim.Adagrad)
    (note,) = on_ranks(1, load)[0][1]
    assert "is that of adam, so adagrad starts afresh" in note


def test_an_unsharded_model_and_torchs_own_reader_load_it(tmp_path):
    on_ranks(3, lambda: save_after_three(tmp_path, "column_wise", split=True))

    def load():
        model = Model(collection([Table("t", ["f"], rows=ROWS, dim=DIM)], device=CPU), False)
        recpatch.load_checkpoint(tmp_path, model)
        state = {"model.tables.embedding_bags.t.weight": torch.empty(ROWS, DIM)}
        dcp.load(state, checkpoint_id=tmp_path)
        weights = model.tables.embedding_bags["t"].weight.data, model.dense[0].weight.data
        return weights, *state.values()

    ((weights, read),) = on_ranks(0, load)
    torch.testing.assert_close(weights, train_plain(3))
    assert torch.equal(read, weights[0])


@pytest.mark.new_ranks
def test_no_rank_reads_more_than_the_blocks_of_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_tensors, "BLOCK_BYTES", 4 * DIM)
    on_ranks(1, save_after_three, tmp_path, "table_wise")

    def rows_read():
        row_counts = []
        read_block = SavedCheckpoint.read_block

        def count_and_read(self, key, box):
            if key.endswith("t.weight"):
                row_counts.append(box.sizes[0])
            return read_block(self, key, box)

        SavedCheckpoint.read_block = count_and_read
        recpatch.load_checkpoint(tmp_path, *build("row_wise"))
        return sum(row_counts)

    assert on_ranks(3, rows_read) == [5, 5, 3]


def test_a_schedule_goes_on_where_it_was(tmp_path):
    def run(steps, load=False):
        model, optimizer = build("table_wise")
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=8, value=0.1)]
        optimizer = WarmupOptimizer(optimizer, stages, lr=RATE)
        if load:
            recpatch.load_checkpoint(tmp_path, model, optimizer)
        take_steps(model, optimizer, steps)
        recpatch.save_checkpoint(tmp_path, model, optimizer)
        return whole(model, "t.weight")

    expected = on_ranks(1, run, range(6))[0]
    on_ranks(2, run, range(3))
    torch.testing.assert_close(on_ranks(3, run, range(3, 6), True)[0], expected)


def test_plain_optimizers_get_their_state_and_options_and_the_extra_comes_back(tmp_path):
    def run():
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        twin = copy.deepcopy(model)
        optimizers = [
            [
                torch.optim.SGD(m[0].parameters(), lr, momentum=0.9),
                torch.optim.AdamW(m[2].parameters(), lr),
            ]
            for m, lr in ((model, 0.05), (twin, 1.0))
        ]
        model(torch.randn(5, 3)).sum().backward()
        for optimizer in optimizers[0]:
            optimizer.step()
        extra = {
            "epoch": 3,
            7: (torch.arange(3), [None, "é", float("inf")]),
            "empty": torch.empty(0),
        }
        recpatch.save_checkpoint(tmp_path, model, optimizers[0], extra=extra)
        loaded = recpatch.load_checkpoint(tmp_path, twin, optimizers[1])
        assert repr(loaded.extra) == repr(extra)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
        for saved, restored in zip(*([o.state_dict() for o in both] for both in optimizers)):
            torch.testing.assert_close(restored["state"], saved["state"], rtol=0, atol=0)
            assert restored["param_groups"] == saved["param_groups"]

    on_ranks(0, run)


def test_going_back_to_before_the_first_step_repeats_the_run(tmp_path):
    def after_two_steps(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
        return model.weight.clone()

    def run():
        damped = partial(torch.optim.SGD, momentum=0.9, dampening=0.5)
        for kind in (torch.optim.Adam, torch.optim.NAdam, torch.optim.Rprop, damped):
            model = nn.Linear(3, 2)
            optimizer = kind(model.parameters(), lr=RATE)
            recpatch.save_checkpoint(tmp_path, model, optimizer)
            expected = after_two_steps(model, optimizer)
            recpatch.load_checkpoint(tmp_path, model, optimizer)
            assert torch.equal(after_two_steps(model, optimizer), expected)

    on_ranks(1, run)


def test_a_sharded_model_inside_another_module(tmp_path):
    def run(load, sharding):
        model, optimizer = build(sharding)
        outer = nn.ModuleDict({"inner": model, "beside": nn.Linear(2, 2)})
        if load:
            assert not recpatch.load_checkpoint(tmp_path, outer, optimizer).notes
        take_steps(model, optimizer, range(3, 6) if load else range(3))
        recpatch.save_checkpoint(tmp_path, outer, optimizer)
        return whole(model, "t.weight")

    on_ranks(2, run, False, "table_wise")
    torch.testing.assert_close(on_ranks(3, run, True, "row_wise")[0], train_plain(6)[0])


def test_state_by_row_is_cut_like_its_parallel_layer_and_other_shapes_are_refused(tmp_path):
    def run(kind, steps):
        torch.manual_seed(0)
        layer = parallel.VocabParallelEmbedding(ROWS, DIM)
        optimizer = kind(layer.parameters(), lr=RATE)
        if steps.start:
            recpatch.load_checkpoint(tmp_path, layer, optimizer)
        for step in steps:
            optimizer.zero_grad()
            layer(batch(step)).square().sum().backward()
            optimizer.step()
        recpatch.save_checkpoint(tmp_path, layer, optimizer)
        return parallel.full_state_dict(layer)

    expected = on_ranks(1, run, RowWiseAdagrad, range(6))[0]
    on_ranks(2, run, RowWiseAdagrad, range(3))
    torch.testing.assert_close(on_ranks(3, run, RowWiseAdagrad, range(3, 6))[0], expected)
    assert "depends on how it is split" in mistake(run, torch.optim.Adafactor, range(1), ranks=2)


def test_what_is_not_loaded_as_it_was_is_noted(tmp_path):
    def run():
        warnings.simplefilter("ignore")
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.2}]
        recpatch.save_checkpoint(tmp_path / "bare", nn.parallel.DistributedDataParallel(model))
        recpatch.save_checkpoint(tmp_path / "groups", model, torch.optim.Adagrad(groups))
        optimizer = torch.optim.Adagrad(model.half().parameters(), 0.3, initial_accumulator_value=1)
        notes = recpatch.load_checkpoint(tmp_path / "bare", model, optimizer).notes
        assert optimizer.state[model.bias]["sum"].tolist() == [1, 1]
        notes += recpatch.load_checkpoint(tmp_path / "groups", model, optimizer).notes
        assert optimizer.param_groups[0]["lr"] == 0.3
        return " ".join(notes)

    (notes,) = on_ranks(1, run)
    for part in ("bias, weight was not saved", "torch.float32 to torch.float16", "several sets"):
        assert part in notes
