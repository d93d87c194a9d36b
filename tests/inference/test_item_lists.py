"""`exclude`, `candidates`, `recent` and `similar`, against whole rankings that are cut by hand."""

import numpy as np
import pandas as pd
import pytest

from recpatch import UserError
from tests.support.commands import cli
from tests.support.recommenders import (
    ALL,
    ITEMS,
    KINDS,
    assert_same_rankings,
    export,
    make_log,
    predicted,
    rankings,
    recommender,
    with_bundle,
)
from tests.support.runs import train

LOG = make_log(200, range(20), ITEMS)
USERS = [{"user": user} for user in ("u0", "u1", "u2", "stranger", "u0")]


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory):
    config = recommender(tmp_path_factory.mktemp("lists"), LOG)
    run = train(config, *KINDS[request.param], ranks=2)
    return run, export(run)


def first(ranking, k, is_allowed):
    return dict([(item, score) for item, score in ranking.items() if is_allowed(item)][:k])


def test_exclude_and_candidates_apply_before_the_cut(trained):
    run, folder = trained
    whole = with_bundle(folder, lambda bundle: rankings(bundle.predict(USERS, k=ALL)))
    sold_out = [*list(whole[0])[:3], "no such item"]
    shortlists = [ITEMS[:25], None, [], ITEMS[5:7] * 2, ["no such item", *ITEMS[20:]]]
    rows = [{**row, "short": short} for row, short in zip(USERS, shortlists)]
    expected = [
        first(
            ranking, 5, lambda i, short=short: i not in sold_out and (short is None or i in short)
        )
        for ranking, short in zip(whole, shortlists)
    ]
    assert list(map(len, expected))[:3] == [5, 5, 0]
    options = "--k", 5, "--exclude", ",".join(sold_out), "--candidates", "short"
    assert_same_rankings(predicted(run, rows, *options, ranks=3), expected)

    def check(bundle):
        found = bundle.predict(rows, k=5, exclude=sold_out, candidates="short")
        assert_same_rankings(rankings(found), expected)
        found = bundle.predict(rows, k=5, exclude="short", candidates=np.array(ITEMS[::2]))
        swapped = [
            first(ranking, 5, lambda i, short=short: i in ITEMS[::2] and i not in (short or ()))
            for ranking, short in zip(whole, shortlists)
        ]
        assert_same_rankings(rankings(found), swapped)
        assert rankings(bundle.predict(USERS, candidates=[])) == [{}] * len(USERS)

    with_bundle(folder, check)


def test_recent_events_follow_the_history_and_count_as_seen(trained):
    run, folder = trained
    rows, whole = [], []
    for row, clicks in zip(USERS, (ITEMS[:2], [], ITEMS[:6], ["i9", "no such item"], None)):
        times, stars = [[start + n for n in range(len(clicks or ()))] for start in (500, 1)]
        rows.append({**row, "new": clicks, "new.time": times, "new.stars": stars})
        stored = LOG[LOG.user == row["user"]]
        past = {"past": [*stored.item, *(clicks or ())], "past.time": [*stored.time, *times]}
        whole.append({**row, **past, "past.stars": [*stored.stars, *stars]})

    def check(bundle):
        expected = rankings(bundle.predict(whole, k=ALL))
        for row, ranking in zip(whole, expected):
            assert ranking
            assert not set(ranking) & set(row["past"])
        assert_same_rankings(rankings(bundle.predict(rows, k=ALL, recent="new")), expected)
        shared = bundle.predict(USERS, k=ALL, recent=ITEMS[:2])
        own = bundle.predict([{**row, "new": ITEMS[:2]} for row in USERS], k=ALL, recent="new")
        assert shared == own
        return expected

    expected = with_bundle(folder, check)
    assert_same_rankings(predicted(run, rows, "--k", ALL, "--recent", "new", ranks=2), expected)


def test_a_history_that_is_given_whole_keeps_the_stored_mask(trained):
    row = {"user": "u0", "past": ["i1"]}
    (found,) = with_bundle(trained[1], lambda bundle: rankings(bundle.predict([row], k=ALL)))
    assert set(LOG.item) - set(found) == {"i1", *LOG.item[LOG.user == "u0"]}


def test_similar_items_have_the_highest_cosines(trained, tmp_path):
    run, folder = trained
    assert cli("vectors", run.folder, "item", "--output", tmp_path / "v.parquet") == 0
    vectors = pd.read_parquet(tmp_path / "v.parquet").set_index("item").vector
    unit = {item: vector / np.linalg.norm(vector) for item, vector in vectors.items()}
    cosines = {item: float(unit["i3"] @ vector) for item, vector in unit.items() if item != "i3"}
    best, *others = sorted(cosines, key=cosines.get, reverse=True)[:5]
    found = with_bundle(folder, lambda b: rankings(b.similar(["i3", "?"], k=4, exclude=[best])))
    assert_same_rankings(found, [{item: cosines[item] for item in others}, {}])


def test_a_bundle_shows_a_history_and_its_optional_columns(trained):
    def check(bundle):
        events = LOG[LOG.user == "u1"][["item", "time"]]
        assert bundle.history("u1").to_pydict() == events.to_dict("list")
        assert not len(bundle.history("stranger"))
        with pytest.raises(UserError, match="takes one user's id"):
            bundle.history(["u1"])
        assert bundle.columns == ["user"]
        assert {"past", "time"} <= set(bundle.optional_columns)
        with pytest.warns(UserWarning, match="does not read 'pasts'; did you mean 'past'"):
            bundle.predict([{"user": "u1", "pasts": ["i1"]}])
        with pytest.warns(UserWarning, match="does not read 'usr'; did you mean 'user'"):
            bundle.predict([{"user": "u1"}, {"usr": "u2"}])
        with pytest.warns(UserWarning, match="'exclude' is not read unless the option"):
            bundle.predict([{"user": "u1", "exclude": ["i1"]}])
        for options, message in [
            ({"exclude": "sold"}, "no column 'sold'"),
            ({"candidates": 7}, "candidates takes a list of ids"),
            ({"recent": [["i1"], ["i2"]]}, "for a list a row, name a column"),
            ({"exclude": LOG}, "not a table"),
            ({"exclude": np.ones((2, 2))}, "exclude takes a list of ids"),
        ]:
            with pytest.raises(UserError, match=message):
                bundle.predict(USERS, **options)

    with_bundle(trained[1], check)


def test_a_ranking_model_takes_recent_events_and_no_candidates(tmp_path):
    tasks = "tasks={liked: {type: binary, column: stars, at_least: 4}}"
    likes = "features.likes={type: history, of: item, where: {column: stars, at_least: 4}}"
    run = train(recommender(tmp_path, LOG), tasks, likes, "model={type: din}")
    stored, row = LOG[LOG.user == "u0"], {"user": "u0", "item": "i5"}
    whole = {"past": [*stored.item, "i1", "i2"], "likes": [*stored.item[stored.stars >= 4], "i2"]}

    def check(bundle):
        found = bundle.predict([{**row, "new": "i1|i2", "new.stars": "2|5"}], recent="new")
        assert found == bundle.predict([{**row, **whole}]) != bundle.predict([row])
        with pytest.raises(UserError, match="candidates is for a retrieval task"):
            bundle.predict([row], candidates=["i1"])

    with_bundle(export(run), check)


@pytest.fixture(scope="module")
def next_item_run(tmp_path_factory):
    return train(recommender(tmp_path_factory.mktemp("files"), LOG), *KINDS["full"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("item,why\ni1,a\n i2 ,b\ni1,c\n", {"i1", "i2"}),
        ("i1\ni2\n", {"i1", "i2"}),
        ("7\ni2\n", {"i2"}),
        ("item\n", set()),
        ("", set()),
    ],
)
def test_a_file_of_ids(next_item_run, tmp_path, capfd, text, expected):
    (tmp_path / "ids.txt").write_text(text)
    (found,) = predicted(next_item_run, [{"user": "new"}], "--candidates", tmp_path / "ids.txt")
    assert set(found) == expected
    assert ("--candidates lists no item" in capfd.readouterr().out) == (not expected)


def test_ids_that_are_longer_than_a_file_name(next_item_run):
    sold_out = ",".join(f"i{n}" for n in range(2, 200))
    assert set(*predicted(next_item_run, [{"user": "new"}], "--exclude", sold_out)) == {"i0", "i1"}


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--recent", "user,item\nu1,i1\nu2,i2\n", "a file's items hold for all users"),
        ("--exclude", "item\ni1\n1.23E+17\n", "line 3"),
        ("--items", "id\ni1\n", "has no column 'item'; choose from id"),
    ],
)
def test_a_bad_file_of_ids(next_item_run, tmp_path, capfd, option, text, message):
    (tmp_path / "ids.csv").write_text(text)
    LOG.to_csv(tmp_path / "rows.csv")
    words = next_item_run.folder, tmp_path / "rows.csv", "--output", tmp_path / "found.csv"
    assert cli("predict", *words, option, tmp_path / "ids.csv") == 2
    assert message in capfd.readouterr().err


def test_recent_keeps_the_stored_history_or_warns(next_item_run):
    def check(bundle):
        expected = bundle.predict([{"user": "u0"}], recent=["i1"])
        assert bundle.predict([{"user": "u0", "past": ["i1"]}], recent="past") == expected
        with pytest.warns(UserWarning, match="does not read 'Users'; did you mean 'user'"):
            bundle.predict([{"Users": "u0", "new": ["i1"]}], recent="new")
        stranger = bundle.predict([{"user": "stranger"}], recent=["i1"])
        assert bundle.predict([{}], recent=["i1"]) == stranger != expected

    with_bundle(export(next_item_run), check)
