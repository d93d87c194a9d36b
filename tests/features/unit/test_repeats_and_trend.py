"""What `repeat` and `trend` read, against plain loops."""

from math import log, log1p
from types import SimpleNamespace

import numpy as np

from recpatch.config.layout import IS_TARGET
from recpatch.features.events import NOW, TIMES
from recpatch.features.repeats import Repeats
from recpatch.features.rows import Rows
from recpatch.features.trend import HALF_LIVES, Trend
from recpatch.read.ids import MISSING
from recpatch.read.times import NO_TIME, instants_of
from tests.support import seams

COUNT = 300
random = np.random.default_rng(0)
USERS, ITEMS = random.integers(8, size=COUNT), random.integers(-1, 12, size=COUNT)
ITEMS[ITEMS < 0] = MISSING
SECONDS, BOUGHT = 50_000.0 * random.integers(40, size=COUNT), random.integers(2, size=COUNT)


def test_trend_counts_the_events_before_the_last_edge():
    times, kinds = SECONDS.astype(np.int64) // 5000, np.column_stack([np.ones(COUNT), BOUGHT])
    in_order = (of[np.argsort(times, kind="stable")] for of in (3 * ITEMS, times, kinds))
    trend = Trend.of(*in_order, last_trained=290, held_out_starts=[300, 350])
    trend = Trend.from_arrays(trend.to_arrays())
    trained = np.sum(times <= 290)
    # By a row's time, the time before which it knows all events.
    knows = {0: 0, 10: 10, 205: 200, 290: 290, 300: 300, 340: 300, 390: 350, NO_TIME: 400}
    codes = 3 * np.arange(13)
    found = trend.features(codes[:, None], trend.periods(np.array([*knows])))
    expected = np.zeros((len(codes), len(knows), 2, len(HALF_LIVES)))
    for column, edge in enumerate(knows.values()):
        for item, time, kind in zip(ITEMS, times, kinds):
            if item != MISSING and time < edge:
                age = np.sum((times >= time) & (times < edge)) / trained
                expected[item, column] += np.outer(kind, 0.5 ** (age / HALF_LIVES))
    np.testing.assert_allclose(found, np.log1p(10 * expected).reshape(found.shape), atol=1e-5)


def features_by_loop(past, item, now):
    """`past` has each event's time, item and whether it is a target, oldest first."""
    visits = sorted({time for time, _, _ in past}, reverse=True)
    own = [(visits.index(t), now - t, target) for t, other, target in past if other == item]
    back, age, is_target = own[-1]
    times, items, _ = zip(*past)
    stays = [min(1800, b - a) for a, b, i in zip(times, [*times[1:], now], items) if i == item]
    distinct = len({*items} - {MISSING})
    return [
        log(len(own)),
        log1p(len(own) / len(visits)),
        log1p(sum(0.5**back for back, _, _ in own)),
        log1p(sum(0.5 ** (back / 8) for back, _, _ in own)),
        log1p(sum(0.5 ** (age / 86_400 / 30) for _, age, _ in own)),
        log1p(sum(target for _, _, target in own)),
        is_target,
        back == 0,
        log1p(back),
        log1p([other for _, other, _ in reversed(past)].index(item)) / 2,
        log1p(age / 60) / 4,
        log(times.count(visits[back])) / 2,
        log1p(own[0][0]),
        log1p(own[0][1] / 60) / 4,
        log1p(sum(stays) / 60) / 2,
        log(len(visits)) / 2,
        log(distinct) / 2,
        2 - 2 * distinct / len(past),
        log1p((now - times[-1]) / 60) / 4,
    ]


def test_repeats_describe_each_item_of_a_rows_past():
    columns = Rows({"item": ITEMS, TIMES: SECONDS, IS_TARGET: BOUGHT}, {})
    events = seams.events_of(USERS, instants_of(SECONDS), columns)
    users, seconds = np.append(USERS[:40], [1, 99]), np.append(SECONDS[:40], [SECONDS.max(), 0])
    instants = instants_of(seconds)
    instants[-2] = NO_TIME
    rows = Rows({"spans": events.before(users, instants), NOW: instants[:, None]}, {}, events)
    found = Repeats.of(SimpleNamespace(event_item="item"), rows)

    pairs, expected = [], []
    for row, (user, now, instant) in enumerate(zip(users, seconds, instants)):
        is_past = (user == USERS) & ((now > SECONDS) | (instant == NO_TIME))
        past = sorted(zip(SECONDS[is_past], ITEMS[is_past], BOUGHT[is_past]), key=lambda e: e[0])
        for item in sorted({item for _, item, _ in past} - {MISSING}):
            pairs.append((row, item))
            expected.append(features_by_loop(past, item, now))
    assert [*zip(found.rows, found.items)] == pairs
    np.testing.assert_allclose(found.features, expected, atol=1e-5)
