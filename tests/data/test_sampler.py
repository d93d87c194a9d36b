import numpy as np
import pytest

from recpatch.data import sampler
from recpatch.data.sampler import GlobalBatchSampler


def epoch(batches, number):
    steps = range(number * batches.steps_per_epoch, (number + 1) * batches.steps_per_epoch)
    return [batches.rows(step) for step in steps]


@pytest.mark.parametrize(
    ("rows", "batch_size"), [(1, 4), (103, 10), (103, 50), (96, 12), (103, 500)]
)
def test_each_epoch_holds_every_row_once_across_windows(monkeypatch, rows, batch_size):
    monkeypatch.setattr(sampler, "_BLOCK_ROWS", 4)
    monkeypatch.setattr(sampler, "_WINDOW_BLOCKS", 3)
    for number in range(3):
        batches = epoch(GlobalBatchSampler(rows, batch_size, seed=5), number)
        assert all(len(batch) == batch_size for batch in batches[:-1])
        assert sorted(np.concatenate(batches)) == list(range(rows))


def test_a_step_depends_on_the_seed_and_not_on_the_steps_before_it():
    walked = GlobalBatchSampler(5000, 100, seed=1)
    first, second = epoch(walked, 0), epoch(walked, 1)
    assert GlobalBatchSampler(5000, 100, seed=1).rows(57).tolist() == second[7].tolist()
    assert first[7].tolist() != second[7].tolist()
    assert first[7].tolist() != GlobalBatchSampler(5000, 100, seed=2).rows(7).tolist()
    assert abs(np.corrcoef(np.concatenate(first), np.arange(5000))[0, 1]) < 0.05


def test_without_a_seed_rows_keep_their_order():
    assert [batch.tolist() for batch in epoch(GlobalBatchSampler(5, 2), 1)] == [[0, 1], [2, 3], [4]]
