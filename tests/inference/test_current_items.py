"""The catalogue follows the items as they are now, without training."""

import numpy as np
import pandas as pd
import pytest

from tests.support.commands import cli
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
from tests.support.runs import train

LOG = make_log(400, range(60), ITEMS)
STRANGER = [{"user": "stranger"}]


@pytest.mark.parametrize(
    ("kind", "is_side_table"),
    [("in_batch", True), ("sampled", False), ("zch", True), ("zch", False)],
)
def test_new_changed_and_gone_items(tmp_path, capfd, kind, is_side_table):
    run = train(recommender(tmp_path, LOG), *KINDS[kind], ranks=2)
    (before,) = predicted(run, STRANGER, "--k", ALL)
    now = make_items([*ITEMS[1:], "i41", "i42", "i43"]).set_index("item")
    now.loc["i1", "tag"] = "t3"
    now.loc["i43"] = now.loc["i42"]
    now.to_csv(tmp_path / ("items.csv" if is_side_table else "now.csv"))
    options = [] if is_side_table else ["--items", tmp_path / "now.csv"]

    (after,) = predicted(run, STRANGER, "--k", ALL, *options, ranks=3)
    assert "3 items are new, 1 changed, 1 gone" in capfd.readouterr().out
    assert set(after) == set(now.index)
    differing = [item for item in ITEMS[1:] if abs(after[item] - before[item]) > 1e-5]
    assert differing == ["i1"]
    assert after["i42"] == pytest.approx(after["i43"], abs=1e-6)
    assert abs(after["i41"] - after["i42"]) > 1e-4

    def use(bundle):
        (masked,) = rankings(bundle.predict(STRANGER, k=ALL, recent=["i41"], exclude=["i42"]))
        assert set(now.index) - set(masked) == {"i41", "i42"}
        assert next(iter(rankings(bundle.similar(["i42"]))[0])) == "i43"
        return rankings(bundle.predict(STRANGER, k=ALL))

    assert_same_rankings(with_bundle(export(run, *options), use), [after])

    vectors = {}
    for name in ("item", "user"):
        output = tmp_path / f"{name}.parquet"
        assert cli("vectors", run.folder, name, "--output", output, *options) == 0
        vectors[name] = pd.read_parquet(output).set_index(name).vector
    assert set(vectors["item"].index) == set(now.index)
    (found,) = predicted(run, [{"user": "u1"}], "--k", ALL, *options)
    products = {item: vectors["user"]["u1"] @ vectors["item"][item] for item in found}
    assert_same_rankings([found], [products])


def test_a_model_of_ids_alone_drops_gone_items_and_names_the_new(tmp_path, capfd):
    run = train(recommender(tmp_path, LOG), *KINDS["full"])
    make_items([*ITEMS[3:], "i41"]).to_csv(tmp_path / "now.csv", index=False)
    (found,) = predicted(run, STRANGER, "--k", ALL, "--items", tmp_path / "now.csv", ranks=2)
    assert set(found) == set(ITEMS[3:])
    assert "1 new items are left out" in capfd.readouterr().out


@pytest.mark.parametrize("kind", ["in_batch", "sampled", "full"])
def test_a_row_without_an_item_is_never_recommended(tmp_path, kind):
    config = recommender(tmp_path, LOG.assign(item=LOG.item.str[1:].astype(int) // 4 * 3))
    del config["data"]["join"], config["features"]["tag"], config["features"]["price"]
    run = train(config, *KINDS[kind], "features.item.size=50")
    (found,) = predicted(run, STRANGER, "--k", ALL, ranks=2)
    assert set(found) == set(range(0, 30, 3))
    served = with_bundle(export(run), lambda bundle: rankings(bundle.predict(STRANGER, k=ALL)))
    assert_same_rankings(served, [found])


def test_a_listed_id_beyond_the_size_is_found_by_its_features(tmp_path):
    config = recommender(tmp_path, LOG.assign(item=LOG.item.str[1:].astype(int)))
    make_items([*ITEMS, "i45"]).assign(item=[*range(40), 45]).to_csv(tmp_path / "items.csv")
    run = train(config, *KINDS["sampled"], "features.item.size=40")
    assert set(*predicted(run, STRANGER, "--k", ALL)) == {*range(40), 45}


@pytest.mark.parametrize("kind", ["in_batch", "sampled"])
def test_a_frozen_table_knows_every_id_of_its_file(tmp_path, kind):
    vectors = np.random.default_rng(0).normal(size=(len(ITEMS), 8)).astype(np.float32)
    file = pd.DataFrame({"item": [*ITEMS, "twin"], "vector": [*vectors, vectors[0]]})
    file.to_parquet(tmp_path / "text.parquet")
    config = recommender(tmp_path, LOG)
    del config["data"]["join"], config["features"]["tag"], config["features"]["price"]
    pretrained = {"path": "text.parquet", "key": "item", "vector": "vector"}
    config["features"]["item"] |= {"frozen": True, "pretrained": pretrained}
    (found,) = predicted(train(config, *KINDS[kind], ranks=2), STRANGER, "--k", ALL)
    assert found["twin"] == pytest.approx(found["i0"], abs=1e-6)
    run = train(config, *KINDS[kind], "features.item.pretrained.ids=training", name="less")
    assert set(predicted(run, STRANGER, "--k", ALL)[0]) == set(ITEMS)


def test_a_bad_value_stops_only_an_item_that_was_trained(tmp_path, capfd):
    config = recommender(tmp_path, LOG)
    items = make_items([*ITEMS, "i41"]).astype(str).set_index("item")
    items.loc["i41", "price"] = "ask"
    items.to_csv(tmp_path / "items.csv")
    run = train(config, *KINDS["zch"])
    (before,) = predicted(run, STRANGER, "--k", ALL)
    assert set(before) == set(items.index)
    assert "1 items keep the features that they had" in capfd.readouterr().out

    items.loc["i3", "price"] = "free"
    items.to_csv(tmp_path / "items.csv")
    assert cli("export", run.folder, tmp_path / "bundle") == 2
    assert "line 5, column 'price': 'free'" in capfd.readouterr().err
    assert predicted(run, STRANGER, "--k", ALL, "--set", "data.on_bad_row=skip") == [before]
