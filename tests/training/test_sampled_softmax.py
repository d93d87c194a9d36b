"""Retrieval with sampled negatives, and sequences that carry more than their ids."""

import json
import math
import re
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recpatch
from examples.gru4rec import GRU4Rec
from tests.support import seams
from tests.support.commands import cli, read_rows, write_rows
from tests.support.overrides import MODELS, SEQUENCE_MODELS, STILL
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, config_mistake, mistake, train, verified
from tests.support.sequences import states, under

pytestmark = pytest.mark.usefixtures("one_cache")

SGD = [
    "train.dense_optimizer={type: sgd, lr: 0.02}",
    "train.sparse_optimizer={type: sgd, lr: 0.02}",
]
SAMPLED = [*MODELS["sasrec"], "tasks.next.negatives=12"]
ITEM_TABLE = "tables.plain_sequences_8.embeddings.t_item.weight"


@pytest.mark.parametrize(("model", "ties"), [("sasrec", "file_order"), ("hstu", "hidden")])
def test_training_equals_plain_pytorch(shop, shop_data, model, ties):
    settings = [*SAMPLED, *SGD, f"model.type={model}", "tasks.next.sampling=frequency"]
    settings += ["model.layers=1", "train.batch_size=5", "train.max_steps=4"]
    settings += ["features.tags={type: id, separator: '|', pooling: mean}"]
    settings += ["features.seconds={type: number}", f"data.history.ties={ties}"]
    start = train(shop, *settings, *STILL, name="start").weights()
    run = train(shop, *settings, "sharding={item: row_wise, tags: column_wise}", ranks=3)

    data = seams.Prepared(shop, *settings)
    # A vocabulary is in the order of its codes. A whole number is its own code.
    counts = np.bincount(data.whole_set("train").bags["item"][0])
    tags = [row["tags"].split("|") for row in read_rows(shop_data / "items.csv")]
    tags = [seams.id_codes(pa.array(of_item)) for of_item in tags]
    by_item = [np.unique(np.concatenate(tags)).searchsorted(of_item) for of_item in tags]
    weights = {key: value.requires_grad_() for key, value in start.items()}
    dense = under("objective.model.", weights)
    losses = []
    for step in range(4):
        batch = data.step(step)
        tag_table = weights[ITEM_TABLE.replace("t_item", "t_tags")]
        tag_means = torch.stack([tag_table[of_item].mean(dim=0) for of_item in by_item])
        items = weights[ITEM_TABLE] + tag_means @ dense["item_features.weight"].T
        correction = torch.tensor(np.log(12 * counts / counts.sum()), dtype=torch.float32)
        ids, lengths = batch.bags["history"]
        numbers, times = batch.event_numbers["history"], batch.event_times["history"]
        carried = numbers @ weights["objective.sequences.t_history.features.weight"].T
        times = torch.zeros(len(ids)) if times is None else times
        rows = zip(*(values.split(lengths.tolist()) for values in (ids, carried, times)))
        terms = []
        for row, (history, of_events, of_times) in enumerate(rows):
            queries = states(dense, items[history] + of_events, times=of_times.tolist())
            pairs = enumerate([*history.tolist(), int(batch.bags["item"][0][row])])
            for position, target in seams.listed_targets(batch, row) if ties == "hidden" else pairs:
                query = queries[position]
                rivals = [target, *(item for item in batch.negatives if item != target)]
                terms.append(-(items[rivals] @ query - correction[rivals]).log_softmax(0)[0])
        loss = torch.stack(terms).mean()
        losses.append(loss.item())
        for weight, gradient in zip(
            weights.values(), torch.autograd.grad(loss, [*weights.values()])
        ):
            weight.data -= 0.02 * gradient
    assert run.losses == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(run.weights(), weights, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", SEQUENCE_MODELS)
def test_the_losses_agree_on_any_ranks_and_after_resuming(shop, model):
    # This one has most of the parts, so it shows whether rounding adds up.
    steps = 50 if model == "sasrec-sampled" else 10
    settings = [*SEQUENCE_MODELS[model], *SGD, "train.eval_every=50", f"train.max_steps={steps}"]
    # A cosine's gradient is large for vectors this short, and large steps amplify rounding.
    settings += ["train.sparse_optimizer.lr=0.004"]
    alone = train(shop, *settings, name="alone")
    plans = ["sharding={item: row_wise}", "sharding={item: column_wise}"]
    first, second = ["sharding={}"] * 2 if model == "hstu-full" else plans
    train(shop, *settings, f"train.max_steps={steps * 2 // 5}", first, ranks=3)
    run = train(shop, *settings, second, ranks=2)
    assert len(set(alone.losses)) == steps
    assert run.losses == pytest.approx(alone.losses, abs=1e-4)
    (test,), expected = run.records("test")[-1:], alone.records("test")[-1]
    assert test["loss"] == pytest.approx(expected["loss"], abs=1e-4)


@pytest.mark.parametrize("model", ["sasrec-sampled", "two_tower-sampled", "din-encoder"])
def test_ranks_without_rows_or_items_change_nothing(shop, model):
    settings = [*SEQUENCE_MODELS[model], *SGD, "train.batch_size=1", "features.past.max_length=1"]
    if "sampled" in model:
        settings += ["tasks.next.negatives=1", "model.batch_norm=null"]
    report = verified(shop, *settings, "sharding={item: data_parallel}", ranks=3, steps=3)
    assert report, str(report)


def test_micro_batches_give_the_whole_batchs_losses_with_an_encoder(shop):
    settings = [*SEQUENCE_MODELS["din-encoder"], *SGD, "train.max_steps=3"]
    whole = train(shop, *settings, name="whole")
    parts = train(shop, *settings, "train.micro_batch_size=20", ranks=2)
    assert parts.losses == pytest.approx(whole.losses, abs=1e-5)


@pytest.fixture
def shelves(shop, tmp_path):
    """Each user stays on one of four shelves. The items from `new0` to `new3` are in no row."""
    random = np.random.default_rng(0)
    log = [
        {"user": user, "item": f"old{user % 4 + 4 * random.integers(10)}", "timestamp": time}
        for user in range(80)
        for time in range(8)
    ]
    items = [{"item": f"old{n}", "shelf": n % 4} for n in range(40)]
    items += [{"item": f"new{n}", "shelf": n} for n in range(4)]
    write_rows(tmp_path / "log.csv", log)
    write_rows(tmp_path / "items.csv", items)
    shop["data"] = {**shop["data"], "root": str(tmp_path), "train": "log.csv"}
    return [*SAMPLED, "features.shelf={type: id}", "tasks.next.mask_seen=false"]


@pytest.mark.parametrize("table", ["{type: id}", "{type: id, zch: 64}", "{type: id, hash: 999}"])
def test_an_item_without_a_training_row_is_found_by_its_features(shop, shelves, tmp_path, table):
    settings = [*shelves, f"features.item={table}", "train.dense_optimizer.lr=0.02"]
    run = train(shop, *settings, "train.max_steps=40", "train.eval_every=40", ranks=2)
    assert cli("export", run.folder, tmp_path / "bundle") == 0
    assert cli("vectors", run.folder, "item", "--output", tmp_path / "items.parquet") == 0
    assert cli("vectors", run.folder, "user", "--output", tmp_path / "users.parquet") == 0
    rows = [{"user": user} for user in range(4)] + [{"history": "new2|new2"}]
    (found,) = on_ranks(0, lambda: recpatch.load(tmp_path / "bundle").predict(rows, k=11))
    for shelf, best in zip([0, 1, 2, 3, 2], found["next"].to_pylist()):
        assert set(best) == {f"new{shelf}", *(f"old{n}" for n in range(shelf, 40, 4))}

    items, users = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("items", "users"))
    scores = np.array(items["vector"].to_pylist()) @ users["vector"][0].as_py()
    by_item = dict(zip(items["item"].to_pylist(), scores))
    assert len(by_item) == 44
    assert [by_item[item] for item in found["next"][0].as_py()] == pytest.approx(
        found["next_scores"][0].as_py(), abs=1e-4
    )


def test_a_frozen_pretrained_item_table_stays_as_its_file_has_it(shop, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32)
    pq.write_table(pa.table({"item": range(40), "v": list(vectors)}), tmp_path / "v.parquet")
    pretrained = f"{{path: {tmp_path / 'v.parquet'}, key: item, vector: v}}"
    item = f"features.item={{type: id, frozen: true, pretrained: {pretrained}}}"
    run = train(shop, *SAMPLED, item, ranks=2)
    assert run.weights()[ITEM_TABLE].numpy().tolist() == vectors.tolist()


def test_a_warm_start_goes_between_the_full_and_the_sampled_softmax(shop):
    full = train(shop, *MODELS["sasrec"], name="full", ranks=2)
    sampled = train(shop, *SAMPLED, *STILL, f"train.warm_start={full.folder}", ranks=3)
    back = train(shop, *MODELS["sasrec"], *STILL, f"train.warm_start={sampled.folder}", name="back")
    for run in (sampled, back):
        assert run.result["test"]["next"] == pytest.approx(full.result["test"]["next"])
        assert run.records("test")[0]["loss"] == pytest.approx(full.records("test")[0]["loss"])


@pytest.mark.parametrize("table", ["{type: id}", "{type: id, zch: 64}"])
def test_a_warm_start_keeps_the_items_that_the_new_rows_lack(shop, shelves, tmp_path, table):
    settings = [*shelves, "features.shelf=null", f"features.item={table}"]
    settings.append("tasks.next.unlisted=keep")  # The side table will lack the new item.
    monday = train(shop, *settings, name="monday")
    log = [row for row in read_rows(tmp_path / "log.csv") if row["item"] != "old7"]
    write_rows(tmp_path / "log.csv", [{**log[0], "item": "added"}, *log])
    tuesday = train(shop, *settings, *STILL, f"train.warm_start={monday.folder}", ranks=2)
    vectors = []
    for run in (monday, tuesday):
        assert cli("vectors", run.folder, "item", "--output", run.folder / "v.parquet") == 0
        vectors.append(dict(zip(*pq.read_table(run.folder / "v.parquet").to_pydict().values())))
    assert any(vectors[1].pop("added"))
    assert vectors[1] == vectors[0]


def test_a_next_item_model_sees_only_the_rows_that_its_history_keeps(shop, shop_data, tmp_path):
    rows = read_rows(shop_data / "events.csv")
    clicks = write_rows(tmp_path / "clicks.csv", [row for row in rows if row["clicked"] == "1"])
    of_clicks = train(shop, *SAMPLED, f"data.train={clicks}", name="clicks")
    run = train(shop, *SAMPLED, "features.history.where={column: clicked}", ranks=2)
    assert run.losses == pytest.approx(of_clicks.losses, abs=1e-4)
    assert run.result["test"]["next"] == pytest.approx(of_clicks.result["test"]["next"])

    results = []
    for folder, data in ((run.folder, shop_data / "events.csv"), (of_clicks.folder, clicks)):
        assert cli("eval", folder, data, "--output", folder / "eval.json", ranks=2) == 0
        results.append(json.loads((folder / "eval.json").read_text()))
    assert results[0]["skipped_rows"] == 0
    assert results[0]["data"]["rows"] == results[1]["data"]["rows"] < len(rows)
    assert math.isclose(results[0]["data"]["loss"], results[1]["data"]["loss"], abs_tol=1e-4)


def test_the_example_of_an_own_model_learns(shop, shelves, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = {"extends": "configs/demo_own_retrieval.yaml", "output_dir": shop["output_dir"]}
    settings = [f"data.root={tmp_path}", "data.train=log.csv", "features.tags.column=shelf"]
    run = train(config, *settings, "features.clicks.where=null", "train.epochs=10", ranks=2)
    # Guessing finds 10 of 44 items, and knowing the user's shelf 10 of 11.
    assert run.result["test"]["next_click"]["hr@10"] > 0.8


def test_the_full_softmax_learns_each_users_shelf(shop, shelves):
    settings = [*MODELS["sasrec"], "tasks.next.mask_seen=false", "train.dense_optimizer.lr=0.02"]
    run = train(shop, *settings, "train.max_steps=40", "train.eval_every=40", ranks=2)
    # Guessing finds 10 of 40 items, and knowing the user's shelf all of them.
    assert run.result["test"]["next"]["hr@10"] > 0.9


class WithRawPrice(GRU4Rec):
    raw_columns: ClassVar = {"price": "number"}


def test_a_query_cannot_read_a_raw_column_of_its_item(shop):
    settings = [*SAMPLED, f"model={{type: '{__name__}:WithRawPrice'}}"]
    message = mistake(recpatch.train, shop, settings, ranks=0)
    assert "'price' is the item's, so it gives a query its answer" in message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*MODELS["sasrec"], "features.item.zch=9"], "for hash or zch, give the task negatives"),
        ([*MODELS["sasrec"], "tasks.next.sampling=uniform"], "goes with negatives"),
        ([*SAMPLED, "tasks.next.sampling=inbatch"], "did you mean 'in_batch'"),
        ([*SAMPLED, "train.micro_batch_size=8"], "share the sampled negatives"),
        ([*SAMPLED, "features.more={type: history, of: item}"], "takes one sequence"),
        ([*SAMPLED, "features.history.encoder={type: hstu}"], "sasrec is the encoder"),
        ([*SAMPLED, "features.user={type: id, table: item}"], "can share this table"),
        ([*MODELS["din"], "features.history.event_features=[tag]"], "did you mean 'tags'"),
        ([*MODELS["din"], "features.history.event_features=[item]"], "has its item already"),
        ([*MODELS["sasrec"], "model={type: 'examples.gru4rec:GRU4Rec'}"], "needs negatives"),
    ],
)
def test_a_config_that_cannot_work_says_why(shop, settings, message):
    assert re.search(message, config_mistake(shop, *settings))
