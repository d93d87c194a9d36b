import pytest
import torch
import torch.distributed as dist

from recpatch.distributed.exchange import sum_over_ranks
from tests.support.ranks import on_ranks

VALUES = {
    "one number": torch.tensor(5, dtype=torch.int32),
    "none": torch.empty(0, 3),
    "small": torch.arange(6.0).view(2, 3).T,
    "channels last": torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    "large": torch.arange(10_000.0),
    "sparse": torch.eye(3).to_sparse(),
}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("kind", VALUES)
def test_every_rank_gets_the_sum_in_the_type_of_its_values(kind, ranks):
    def summed():
        return sum_over_ranks(VALUES[kind] * (1 + dist.get_rank()), None).to_dense()

    expected = VALUES[kind].to_dense() * sum(range(1, ranks + 1))
    torch.testing.assert_close(on_ranks(ranks, summed), [expected] * ranks, rtol=0, atol=0)
