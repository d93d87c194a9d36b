import resource
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from recpatch.patches import PatchWarning, initial_values
from tests.support.proofs import proves
from tests.support.ranks import on_ranks
from tests.support.tables import Table, collection, shard, whole, zch_collection

KINDS = [(collection, "sum"), (collection, None), (zch_collection, "sum"), (zch_collection, None)]


def start(table, build=collection, seed=0):
    torch.manual_seed(seed)
    return whole(shard(build([table]), [table]), f"{table.name}.weight")


@proves("initial_values", cases=[(kind,) for kind in range(len(KINDS))])
def test_shards_do_not_repeat_each_other(kind):
    build, pooling = KINDS[kind]
    assert len(start(Table("t", ["a"], pooling=pooling), build).unique(dim=0)) == 12


@proves("initial_values", ranks=3)
def test_xavier_sees_the_whole_shape():
    table = Table("t", ["a"], rows=3000, dim=16, options={"init_fn": torch.nn.init.xavier_uniform_})
    assert start(table).std() == pytest.approx((2 / 3016) ** 0.5, rel=0.02)


@proves("initial_values", cases=[("row_wise",), ("column_wise",)])
def test_an_init_fn_may_copy_a_whole_table(sharding):
    pretrained = torch.arange(96.0).view(12, 8)
    options = {"init_fn": lambda weight: weight.data.copy_(pretrained)}
    assert_close(start(Table("t", ["a"], sharding, options=options)), pretrained)


def use_blocks_for_small_tables():
    initial_values.WHOLE_TABLE_LIMIT, initial_values.BLOCK_SIZE = 100, 56


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize(
    "init_fn", [None, torch.nn.init.kaiming_normal_, torch.nn.init.orthogonal_]
)
def test_values_and_later_draws_are_the_same_under_any_plan(init_fn, in_blocks):
    def build():
        if in_blocks:
            use_blocks_for_small_tables()
        found = []
        for sharding in ("row_wise", "table_wise", "column_wise", "data_parallel"):
            table = Table("t", ["a"], sharding, rows=31, options={"init_fn": init_fn})
            found.append((start(table), torch.rand(3)))
        return found

    results = [
        found for ranks in (1, 2, 3) for of_rank in on_ranks(ranks, build) for found in of_rank
    ]
    assert len(results[0][0].unique(dim=0)) == 31
    for found in results:
        assert_close(found, results[0], rtol=0, atol=0)


def test_values_follow_the_first_ranks_seed_and_the_tables_name():
    def build():
        table, rank = Table("t", ["a"]), dist.get_rank()
        assert_close(start(table, seed=rank), start(table, seed=0))
        assert not torch.equal(start(table, seed=1), start(table, seed=0))
        assert not torch.equal(start(Table("u", ["a"])), start(table))

    on_ranks(2, build)


def test_blocks_keep_the_scale_and_the_rows_of_the_whole_table():
    def build():
        use_blocks_for_small_tables()
        xavier = {"init_fn": partial(torch.nn.init.xavier_normal_, gain=2)}
        values = start(Table("t", ["a"], rows=2000, options=xavier))
        assert values.std() == pytest.approx(2 * (2 / 2008) ** 0.5, rel=0.03)
        pretrained = torch.arange(320.0).view(40, 8)

        def copy_and_pad(weight):
            weight.data.copy_(pretrained.double().float()).mul_(2)
            weight[9].zero_()
            weight.data[-2:] = 1

        expected = torch.empty(40, 8)
        copy_and_pad(expected)
        assert_close(start(Table("t", ["a"], rows=40, options={"init_fn": copy_and_pad})), expected)

    on_ranks(2, build)


def test_an_init_fn_that_only_gets_blocks_is_warned_about():
    def build():
        use_blocks_for_small_tables()
        options = {"init_fn": torch.nn.init.orthogonal_}
        with pytest.warns(PatchWarning, match="'t' is too large to build whole.*blocks of 7 rows"):
            start(Table("t", ["a"], rows=40, options=options))

    on_ranks(1, build)


def test_a_large_table_is_never_built_whole():
    def build():
        table = Table(
            "t", ["a"], rows=3 * 2**20, dim=32, options={"init_fn": torch.nn.init.xavier_uniform_}
        )
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        shard(collection([table]), [table])
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

    shard_mb, table_mb = 128, 384
    assert all(shard_mb * 0.9 < grown < table_mb * 0.6 for grown in on_ranks(3, build))
