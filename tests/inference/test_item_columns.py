"""`where` and `max_per`, against whole rankings that a plain loop goes down."""

import pandas as pd
import pytest

import recpatch
from recpatch import UserError
from tests.support.ranks import on_ranks
from tests.support.recommenders import (
    ALL,
    ITEMS,
    KINDS,
    assert_same_rankings,
    export,
    make_items,
    make_log,
    predicted,
    rankings,
    recommender,
    with_bundle,
)
from tests.support.runs import ROOT, train
from tests.support.servers import running_server

USERS = [{"user": user} for user in ("u0", "u1", "u2", "stranger")]
# Only `tag` and `price` are features. Most items have one brand, and some have none.
SHOP = make_items(ITEMS).assign(
    in_stock=[n % 4 > 0 for n in range(40)],
    brand=[["secret", None, "b", "c"][n % 10] if n % 10 < 4 else "secret" for n in range(40)],
    shelf=[n % 2 for n in range(40)],
)
ASKED = [
    {"where": {"in_stock": True, "tag": ["t1", "t3", "no such tag"]}},
    {"where": {"shelf": False, "price": [2, "4", 6.0, 7]}},
    {"where": {"tag": []}},
    {"max_per": {"brand": 1}},
    {"max_per": {"shelf": 1}},
    {"max_per": {"brand": 2, "tag": 1}, "where": {"in_stock": True}, "exclude": ["i1", "i2"]},
]


def cut(ranking, k, where=None, max_per=None, exclude=(), shop=SHOP):
    kept, rows = {}, shop.set_index("item").to_dict("index")
    for item, score in ranking.items():
        row, is_kept = rows[item], item not in exclude and len(kept) < k
        for column, values in (where or {}).items():
            values = values if isinstance(values, list) else [values]
            is_kept &= row[column] in values or str(row[column]) in values
        for column, most in (max_per or {}).items():
            is_kept &= pd.isna(row[column]) or (
                sum(rows[other][column] == row[column] for other in kept) < most
            )
        if is_kept:
            kept[item] = score
    return kept


MODELS = {
    "full": KINDS["full"],
    "memory": ["tasks.next={type: retrieval, item: item, repeat: true, trend: true}"],
}


@pytest.fixture(scope="module", params=MODELS)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns")
    config = recommender(folder, make_log(300, range(20), ITEMS))
    SHOP.to_csv(folder / "items.csv", index=False)
    run = train(config, *MODELS[request.param])
    bundle = export(run)
    return run, bundle, with_bundle(bundle, lambda bundle: rankings(bundle.predict(USERS, k=ALL)))


def test_a_bundle_filters_and_caps_before_the_cut(trained):
    _, folder, whole = trained

    def check(bundle):
        alike = rankings(bundle.similar(ITEMS[:2], k=ALL))
        for options in ASKED:
            for k in (2, 8):
                expected = [cut(ranking, k, **options) for ranking in whole]
                assert_same_rankings(rankings(bundle.predict(USERS, k=k, **options)), expected)
            found = rankings(bundle.similar(ITEMS[:2], k=3, **options))
            assert_same_rankings(found, [cut(ranking, 3, **options) for ranking in alike])

    with_bundle(folder, check)
    assert not any(b"secret" in path.read_bytes() for path in folder.iterdir())


def test_predict_does_so_on_several_ranks(trained):
    run, _, whole = trained
    lists = [None, ITEMS[:30], ITEMS[4:10], None]
    rows = [{**row, "short": short} for row, short in zip(USERS, lists)]
    words = "--where", "tag=t0", "--where", "tag=t2", "--where", "tag=t4", "--max-per", "brand=1"
    options = {"where": {"tag": ["t0", "t2", "t4"]}, "max_per": {"brand": 1}}
    expected = [
        cut(ranking, 2, exclude=set(ITEMS) - set(short or ITEMS), **options)
        for ranking, short in zip(whole, lists)
    ]
    found = predicted(run, rows, "--k", 2, "--candidates", "short", *words, ranks=3)
    assert_same_rankings(found, expected)


@pytest.mark.parametrize("trained", ["full"], indirect=True)
def test_a_newer_table_brings_its_columns_and_lists(trained):
    run, _, whole = trained
    colours = [["red", "blue"][: n % 3] for n in range(40)]
    now = pd.DataFrame({"item": ITEMS, "In_Stock": ~SHOP.in_stock, "colours": colours})
    where = {"in_stock": True, "colours": "blue"}

    def check():
        found = recpatch.predict(run.folder, USERS, k=ALL, items=now, where=where)
        assert [set(ranking) for ranking in rankings(found)] == [
            {"i8", "i20", "i32"} & set(ranking) for ranking in whole
        ]
        recpatch.export(run.folder, run.folder.with_name("now"), items=now)
        bundle = recpatch.load(run.folder.with_name("now"))
        assert_same_rankings(rankings(bundle.predict(USERS, k=ALL, where=where)), rankings(found))
        for options, problem in (
            ({"max_per": {"colours": 1}}, "'colours' has lists"),
            ({"max_per": {"brand": 0}}, "a whole number from 1, not 0"),
            ({"max_per": "brand"}, "takes a dict such as"),
            ({"where": {"brnad": "b"}}, "no column 'brnad'; did you mean 'brand'"),
            ({"where": {"brand": True}}, "values other than true and false"),
            ({"where": {"brand": [True]}}, "values other than true and false"),
            ({"where": {"brand": None}}, "takes a text, .* not None"),
            ({"where": {"price": {"<": 5}}}, "takes a text"),
        ):
            with pytest.raises(UserError, match=problem):
                bundle.predict(USERS, **options)
        older = recpatch.load(ROOT / "tests/formats/2/bundle")
        with pytest.raises(UserError, match="this bundle lacks; export the run again"):
            older.similar([1], where={"tag": "a"})

    on_ranks(1, check)


@pytest.mark.parametrize("trained", ["full"], indirect=True)
def test_requests_that_arrive_together_keep_their_own_options(trained):
    _, folder, whole = trained
    with running_server(folder) as server:
        bodies = [{"rows": USERS[:1], "k": 4, **options} for options in ASKED]
        answers = server.post_together(bodies)
        _, alike = server.post({"items": ["i0"], "where": {"price": [1, 2]}}, "/similar")
        status, refusal = server.post({"rows": USERS, "max_per": {"brand": "2"}})
    found = [answer["rows"][0]["next"] for _, answer in answers]
    assert found == [list(cut(whole[0], 4, **options)) for options in ASKED]
    assert sorted(alike["rows"][0]["next"]) == ["i1", "i2"]
    assert (status, refusal["detail"]) == (422, 'max_per: must be an object such as {"brand": 2}')
