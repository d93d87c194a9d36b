"""New events among stored ones, against Python's own sort."""

import numpy as np
import pytest

from recpatch.data import spill
from recpatch.data.merge import Merge
from recpatch.features.events import Events
from recpatch.features.rows import Bags, Rows
from recpatch.read.ids import MISSING

USERS = np.array([MISSING, -5, 0, 3, 7, 2**62])


def rows_of(names):
    """Event n has a bag of n % 3 copies of n."""
    return Rows({"name": names}, {"bag": Bags.from_lengths(names % 3, names.repeat(names % 3))})


@pytest.mark.parametrize("seed", range(20))
def test_a_merge_is_a_stable_sort_of_the_kept_events_and_the_new(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "BLOCK_ROWS", 4)
    random = np.random.default_rng(seed)
    # An older format's times may have been rounded to the same instant.
    users, times = np.sort(random.choice(USERS, 4, False)), np.sort(random.integers(12, size=9))
    keys = np.sort(np.arange(30) % 4 * 10 + random.permutation(30) % 9)
    stored = Events(rows_of(np.arange(30)), users, times, keys)
    kept = np.flatnonzero(random.random(30) < [1, 0.6, 0.1, 0][seed % 4])
    count = 0 if seed % 5 == 0 and len(kept) else random.integers(1, 25)
    new_users, new_times = random.choice(USERS, count), random.integers(-3, 15, size=count)
    numbers = np.lexsort([new_times, new_users])

    disk = spill.Spill(tmp_path / "job", lambda: None)
    merge = Merge(new_users[numbers], new_times[numbers], disk, stored, kept)
    columns = merge.columns(rows_of(30 + np.arange(count)), numbers, stored.columns.take)

    old = [(users[keys[n] // 10], times[keys[n] % 10], n) for n in kept]
    expected = sorted([*old, *zip(new_users, new_times, 30 + np.arange(count))])
    names = columns.matrices["name"]
    assert list(zip(*merge.events.users_and_times(), names)) == expected
    np.testing.assert_equal(columns.to_arrays(), rows_of(names).to_arrays())
    assert names[merge.places].tolist() == (30 + numbers).tolist()
    assert merge.events.users.tolist() == sorted({user for user, _, _ in expected})
    assert merge.events.times.tolist() == sorted({time for _, time, _ in expected})
