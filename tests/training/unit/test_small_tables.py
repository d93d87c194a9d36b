"""On CPUs, the planner copies tiny tables to every rank."""

import pytest

from tests.support.runs import train

pytestmark = pytest.mark.usefixtures("one_cache")


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_copies_learn_what_one_rank_does(shop, tmp_path, optimizer):
    shop["train"]["sparse_optimizer"] = {"type": optimizer}
    alone = train(shop, f"output_dir={tmp_path / 'alone'}")
    train(shop, "train.max_steps=3", "sharding.user=table_wise", ranks=2)
    resumed = train(shop, ranks=3)
    assert set(resumed.result["sharding"].values()) == {"data_parallel"}
    assert resumed.losses == pytest.approx(alone.losses, abs=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        "features.item.hash=40000",
        "features.user.zch=500",
        "features.user.dtype=fp16",
        "sharding.user=row_wise",
    ],
)
def test_other_tables_stay_sharded(shop, change):
    run = train(shop, change, "train.max_steps=1", ranks=2)
    assert "data_parallel" not in run.result["sharding"].values()
