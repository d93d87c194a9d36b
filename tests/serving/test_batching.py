"""Whatever else is in its batch, a request gets what it would get alone."""

import random

import pytest

from tests.serving.oracle import answers_alone, up_to_rounding
from tests.support.bundles import SAMPLES


def check_together(sample, server, bodies):
    """Return the statuses, and the number of calls of `predict` that succeeded."""
    expected = answers_alone(SAMPLES / sample / "bundle", bodies)
    calls_before = server.metric("recpatch_batch_rows_count")
    for body, answer, alone in zip(bodies, server.post_together(bodies), expected, strict=True):
        assert answer == up_to_rounding(alone), body
    calls = server.metric("recpatch_batch_rows_count") - calls_before
    return [status for status, _ in expected], calls


def test_requests_share_calls_and_a_bad_one_fails_alone(server_of):
    bodies = [{"rows": [{"user": f"u{n % 5}", "item": n % 7, "price": str(n)}]} for n in range(64)]
    bodies[20]["rows"][0]["price"] = "cheap"
    statuses, calls = check_together(".", server_of("."), bodies)
    assert statuses == [200] * 20 + [422] + [200] * 43
    assert calls < 32


@pytest.mark.parametrize("option", ["exclude", "candidates", "recent"])
def test_requests_with_different_lists_share_calls(option, server_of):
    rng = random.Random(0)
    bodies = [
        {"rows": [{"user": f"u{n % 5}"}], option: [f"i{i}" for i in rng.sample(range(13), n % 6)]}
        for n in range(64)
    ]
    statuses, calls = check_together("two_tower", server_of("two_tower"), bodies)
    assert set(statuses) == {200}
    assert calls < 32


ROWS_THAT_WOULD_CHANGE_EACH_OTHER = {
    "a date and a count": [{"user": "u1", "time": time} for time in (20240131, 1700050000)],
    "a misspelt key and the right one": [{"usr": "u1"}, {"user": "u1"}],
    "an inexact float and text": [{"user": 2.0**53}, {"user": "u1"}],
}


@pytest.mark.parametrize("case", ROWS_THAT_WOULD_CHANGE_EACH_OTHER)
def test_rows_that_would_change_each_other_stay_apart(case, server_of):
    bodies = [{"rows": [row]} for row in ROWS_THAT_WOULD_CHANGE_EACH_OTHER[case]] * 8
    check_together("two_tower", server_of("two_tower"), bodies)


USERS = ["u1", "u2", "u3", 100, 101.0, "102", "stranger", None, "", True, 2**70, ["u1"]]
ITEMS = ["i0", "i3", "i6", "i8", 0, 3, "4", "", "NA", " i6 ", "i3|i6", "unknown"]
TIMES = [1700000020, 1700050000, 1700050000.5, "1700000020", "2024-01-01 07:30:00", 20240131, None]
VALUES = {
    "user": USERS,
    "item": ITEMS,
    "time": TIMES,
    "price": [1, 2.5, 30, "4", None, True, "cheap"],
    "past": [["i1", "i3"], [0, 3], [], None, "i6|i8", ["i1", 3, None]],
    "mine": [["i6"], ["i3", "i8", "i0"], [4, 0], [], None, "i6|i8"],
    "request.exclude": [["i6"]],
}


def random_request(rng, keys, options):
    rows = [
        {key: rng.choice(VALUES[key]) for key in keys} for _ in range(rng.choice([1] * 5 + [0, 3]))
    ]
    body = {"rows": rows}
    for name, value in options.items():
        body[name] = rng.sample(ITEMS, rng.randrange(4)) if value is list else value
    return body


@pytest.mark.parametrize(
    ("sample", "needed", "option_names"),
    [
        ("two_tower", ["user"], ["exclude", "candidates", "recent"]),
        (".", ["user", "item"], ["recent"]),
        ("zch", ["user", "item"], []),
    ],
)
def test_random_requests(sample, needed, option_names, server_of):
    rng = random.Random(0)
    bodies = []
    for _ in range(12):
        keys = needed + rng.sample(list(VALUES)[2:], rng.randrange(3))
        options = {name: rng.choice([None, list, list, "mine"]) for name in option_names}
        if "mine" in options.values():
            keys.append("mine")
        if sample == "two_tower":
            options["k"] = rng.choice([None, 2, 20])
        bodies += [random_request(rng, keys, options) for _ in range(25)]
    rng.shuffle(bodies)
    statuses, calls = check_together(sample, server_of(sample), bodies)
    assert set(statuses) == {200, 422}
    assert calls < statuses.count(200)
