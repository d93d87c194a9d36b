import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from recpatch import gather_metrics
from tests.support.ranks import on_ranks

GIVEN = [
    ({"loss": torch.tensor(1.0, requires_grad=True), "rows": 2**60 + 1}, 1),
    ({"loss": np.float32(4.0), "auc": 0.75, "rows": torch.tensor([2])}, torch.tensor(3.0)),
    ({"loss": math.nan, "idle": 7}, 0),
]


def test_summaries_cover_the_ranks_that_have_a_key():
    nothing, found, _ = on_ranks(3, lambda: gather_metrics(*GIVEN[dist.get_rank()], dst=1))
    assert nothing is None
    assert found.per_rank[1] == {"loss": 4.0, "auc": 0.75, "rows": 2}
    assert (found.mean["loss"], found.mean["auc"]) == (3.25, 0.75)
    assert math.isnan(found.mean["idle"])
    assert found.sum == {"loss": 5.0, "rows": 2**60 + 3, "auc": 0.75, "idle": 7}
    assert (found.min["loss"], found.max["loss"]) == (1.0, 4.0)
    lines = [line.split() for line in str(found).splitlines()]
    assert lines[0] == ["rank", "loss", "rows", "auc", "idle"]
    assert lines[2] == ["1", "4", "2", "0.75", "-"]
    assert [line[0] for line in lines[4:]] == ["mean", "sum", "min", "max"]


def test_every_rank_of_a_subgroup_can_get_the_result():
    def gather():
        group, rank = dist.new_group([0, 2]), dist.get_rank()
        return None if rank == 1 else gather_metrics({"x": rank}, dst=None, group=group).mean

    assert on_ranks(3, gather) == [{"x": 1.0}, None, {"x": 1.0}]


def test_a_nan_that_has_weight_shows_in_every_summary():
    found = on_ranks(2, lambda: gather_metrics({"x": [1.0, math.nan][dist.get_rank()]}))[0]
    assert all(
        math.isnan(summary["x"]) for summary in (found.mean, found.sum, found.min, found.max)
    )


def test_without_a_process_group():
    assert gather_metrics({"x": 2}, weight=5).mean == {"x": 2.0}


@pytest.mark.parametrize(
    ("values", "weight", "cause"),
    [
        ({"x": torch.ones(2)}, 1, "'x' must be a number"),
        ({"x": "1"}, 1, "'x' must be"),
        ({}, -1, "weight must"),
        ([1], 1, "a dict"),
    ],
)
def test_one_ranks_bad_value_raises_on_all(values, weight, cause):
    def gather():
        with pytest.raises(ValueError, match=f"on rank 1: .*{cause}"):
            gather_metrics(*((values, weight) if dist.get_rank() else ({"x": 1}, 1)))

    on_ranks(2, gather)
