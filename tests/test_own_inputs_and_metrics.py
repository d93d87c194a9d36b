"""A user's raw columns, scalar loss and metrics are the same on any ranks and in serving."""

import re
from typing import ClassVar

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import recpatch
from tests.support.commands import cli, read_rows, write_rows
from tests.support.fast_forks import patch_for_this_call
from tests.support.ranks import RankError, on_ranks
from tests.support.runs import ROOT, mistake, train, verified

SGD = ["train.dense_optimizer={type: sgd, lr: 0.05}", "train.sparse_optimizer={type: sgd, lr: 0.5}"]


def own(thing):
    return f"'{thing.__module__}:{thing.__name__}'"


def by_position(labels, predictions):
    """Changes if any two rows with different labels change places."""
    return labels @ np.arange(len(labels))


def test_the_example_and_its_metrics_on_three_ranks(shop_data, tmp_path):
    config = {
        "extends": str(ROOT / "configs/demo_own_metrics.yaml"),
        "output_dir": str(tmp_path / "run"),
        "data": {"root": str(shop_data)},
        # The test set's last batch has one row.
        "train": {"batch_size": 133, "max_steps": 8, "eval_every": 2},
    }
    run = train(
        config,
        "tasks.clicked.metrics.ap={function: 'sklearn.metrics:average_precision_score'}",
        f"tasks.clicked.metrics.order={{function: {own(by_position)}}}",
        f"tasks.clicked.metrics.item_order={{function: {own(by_position)}, group_by: item}}",
        ranks=3,
    )
    best = max(run.records("eval"), key=lambda record: record["clicked"]["precision_at_1"])
    assert run.result["best_step"] == best["step"]

    rows = pd.read_csv(shop_data / "events.csv")[9::10]
    assert cli("export", "--allow-code", run.folder, tmp_path / "bundle", "--onnx") == 0
    assert "metrics" not in (tmp_path / "bundle/bundle.json").read_text()

    def serve():
        bundle = recpatch.load(tmp_path / "bundle", allow_code=True)
        session = onnxruntime.InferenceSession(tmp_path / "bundle/model.onnx")
        scores = bundle.predict(rows)["clicked"].to_numpy()
        return scores, session.run(["clicked"], bundle.onnx_inputs(rows))[0]

    ((scores, from_onnx),) = on_ranks(0, serve)
    np.testing.assert_allclose(from_onnx, scores, rtol=0, atol=1e-5)
    rows = rows.assign(score=scores)
    users = [group for _, group in rows.groupby("user") if group.clicked.any()]
    expected = {
        "precision_at_1": np.mean([user.clicked[user.score.idxmax()] for user in users]),
        "ap": average_precision_score(rows.clicked, rows.score),
        "order": by_position(rows.clicked, None),
        "item_order": np.mean([by_position(g.clicked, None) for _, g in rows.groupby("item")]),
    }
    reported = run.result["test"]["clicked"]
    assert {name: reported[name] for name in expected} == pytest.approx(expected, rel=1e-6)


class Echo(nn.Module):
    """Its outputs are the last digits of its raw columns, which no float32 would have kept."""

    raw_columns: ClassVar = {"when": "time", "order": "id", "cents": "number", "user": "id"}
    trillion = torch.tensor(1e12, dtype=torch.float64)

    def __init__(self, spec):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        raw = inputs.raw
        nothing = 0 * self.weight * sum(e.sum(dim=1) for e in inputs.embeddings.values())
        return {
            "second": (raw["when"] - 1_700_000_000).float() + nothing,
            "order": (raw["order"] - 10**17).float() + nothing,
            "cents": (raw["cents"] - self.trillion).float() + nothing,
        }


def test_raw_columns_are_exact_everywhere(shop, shop_data, tmp_path):
    rows = read_rows(shop_data / "events.csv")[:200]
    for n, row in enumerate(rows):
        when = f"2023-11-14T23:13:20.{n:03}+01:00"
        row.update(when=when, order=10**17 + n, cents=10**12 + n, n=n, second=n / 1000)
    shop["data"]["train"] = str(write_rows(tmp_path / "orders.csv", rows))
    shop["tasks"] = {
        "second": {"type": "regression"},
        "order": {"type": "regression", "column": "n"},
        "cents": {"type": "regression", "column": "n"},
    }
    run = train(
        shop,
        f"model={{type: {own(Echo)}}}",
        "train.max_steps=2",
        "train.micro_batch_size=50",
        ranks=2,
    )
    assert max(run.losses) < 1e-9
    assert max(run.result["test"][task]["mae"] for task in shop["tasks"]) < 1e-6

    # Two rows leave one of the ranks without any.
    new = [{k: row[k] for k in ("user", "item", "when", "order", "cents")} for row in rows[7:9]]
    data, output = write_rows(tmp_path / "new.csv", new), tmp_path / "p.parquet"
    assert cli("predict", "--allow-code", run.folder, data, "--output", output, ranks=3) == 0
    assert cli("export", "--allow-code", run.folder, tmp_path / "bundle", "--onnx") == 0

    def serve():
        bundle = recpatch.load(tmp_path / "bundle", allow_code=True)
        with pytest.raises(recpatch.UserError, match="has no column 'when'"):
            bundle.predict(pd.DataFrame(new).drop(columns="when"))
        session = onnxruntime.InferenceSession(tmp_path / "bundle/model.onnx")
        from_onnx = np.column_stack(session.run(None, bundle.onnx_inputs(new)))
        return bundle.predict(new).to_pandas(), from_onnx

    for predicted in (pq.read_table(output).to_pandas(), *on_ranks(0, serve)[0]):
        np.testing.assert_allclose(predicted, [[0.007, 7, 7], [0.008, 8, 8]], rtol=0, atol=1e-6)

    def export_with_a_python_number():
        patch_for_this_call(Echo, "trillion", 1e12)
        recpatch.export(run.folder, tmp_path / "bundle", onnx=True, allow_code=True)

    assert "use a float64 tensor" in mistake(export_with_a_python_number, ranks=0)


class UnknownKind(nn.Module):
    raw_columns: ClassVar = {"timestamp": "date"}


class OnlyNames(nn.Module):
    raw_columns = ("timestamp",)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (UnknownKind, "'timestamp' the kind 'date'; choose from id, time, number"),
        (OnlyNames, "raw_columns must be a dict"),
        (Echo, "'when'"),
    ],
)
def test_bad_raw_columns_are_named(shop, model, cause):
    message = mistake(recpatch.train, shop, [f"model={{type: {own(model)}}}"], ranks=0)
    assert re.search(f"model.type: .*{cause}", message)


class Penalized(nn.Module):
    def __init__(self, spec, scalar):
        super().__init__()
        self.scalar = scalar
        self.head = nn.Linear(sum(spec.embedding_dims.values()), 2)

    def forward(self, inputs):
        clicked, seconds = self.head(torch.cat(list(inputs.embeddings.values()), dim=1)).T
        losses = (clicked - 1).square() + self.head.weight.square().sum()
        loss = losses.mean() if self.scalar else losses
        return {"clicked": clicked, "seconds": seconds, "loss": loss}


def test_a_scalar_loss_is_the_mean_over_all_ranks_rows(shop):
    """The seventh batch has two rows, which leaves one of three ranks without any."""
    model = f"model={{type: {own(Penalized)}, scalar: true}}"
    by_row = train(shop, *SGD, model, "model.scalar=false", name="by_row")
    scalar = train(shop, *SGD, model, "train.micro_batch_size=200", ranks=3)
    assert scalar.losses == pytest.approx(by_row.losses, abs=1e-5)
    assert scalar.records("test")[0]["loss"] == pytest.approx(by_row.records("test")[0]["loss"])
    assert verified(shop, model)


def undefined(labels, predictions):
    return float("nan")


def test_early_stopping_names_an_own_metric_that_is_undefined(shop):
    metric = f"tasks.clicked.metrics.mine={{function: {own(undefined)}, direction: max}}"
    overrides = [metric, "train.early_stopping={metric: clicked.mine}", "train.eval_every=1"]
    assert "undefined, since its function gave no" in mistake(recpatch.train, shop, overrides)


def row_by_row(labels, predictions):
    return labels - predictions


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        (f"mine: {{function: {own(row_by_row)}}}", r"mine must return one number .* shape \[400\]"),
        ("mine: {function: 'math:tau'}", "mine.function: math:tau is not a function"),
        (f"mine: {{function: {own(by_position)}, group_by: shop}}", "mine.group_by: .*'shop'"),
    ],
)
def test_a_bad_metric_is_named_on_every_rank(shop, metrics, cause):
    overrides = [f"tasks.clicked.metrics={{{metrics}}}", "train.max_steps=1"]
    message = mistake(recpatch.train, shop, overrides, ranks=2)
    assert re.search(f"tasks.clicked.metrics.{cause}", message)


def test_a_metric_that_raises_is_named_with_what_it_was_given(shop):
    metric = "tasks.clicked.metrics.mine.function=sklearn.metrics:accuracy_score"
    with pytest.raises(RankError, match=r"metrics.mine was given labels of shape \[400\] and"):
        train(shop, metric, "train.max_steps=1", ranks=2)
