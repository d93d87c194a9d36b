"""For each shipped model: `predict` on three ranks, the bundle without TorchRec, and ONNX."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import recpatch
from tests.support.commands import cli, write_rows
from tests.support.overrides import SEQUENCE_MODELS
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, train

pytestmark = pytest.mark.usefixtures("one_cache")

HISTORY = [
    "data.history={user: user, time: timestamp}",
    "features.item={type: id}",
    "features.past={type: history, of: item, max_length: 5}",
]
RETRIEVAL = [*HISTORY, "data.split={by: last}"]
MODELS = {
    "deepfm": ["features.user.zch=15", "sharding={item: column_wise}", "model.embedding_dim=8"],
    "dlrm": [
        "model={type: dlrm, hidden: [8, 8], tensor_parallel: true}",
        "features.price={type: bucket}",
    ],
    "dcnv2": [
        "model={type: dcnv2, hidden: [8]}",
        "features.both={type: id, cross: [user, item], dim: 3}",
        "features.hour={type: time, column: timestamp, part: hour}",
        "features.user.weights=timestamp",
        "features.user.pooling=mean",
    ],
    "din": ["model={type: din, hidden: [8]}", *HISTORY, "features.item.zch=30"],
    "finalmlp": [
        "model={type: finalmlp, hidden: [8], second_hidden: [6], heads: 2, gate_features: [tags]}",
        *("model.batch_norm=true", "model.dropout=0.2", "model.tensor_parallel=true"),
        *("train.embedding_l2=0.001", "train.average_weights=0.5"),
    ],
    "mmoe": ["model={type: mmoe, hidden: [8], expert_parallel: true}", "train.precision=bf16"],
    "ple": ["model={type: ple, hidden: [8], dropout: 0.1, batch_norm: true}"],
    "sasrec": [
        *RETRIEVAL,
        "features={item: {type: id}, past: {type: history, of: item, max_length: 5}}",
        "tasks={next: {type: retrieval, item: item, mask_seen: true}}",
        "model={type: sasrec, embedding_dim: 8}",
    ],
    "two_tower": [
        *RETRIEVAL,
        "tasks={next: {type: retrieval, item: item}}",
        "model={type: two_tower}",
    ],
    **SEQUENCE_MODELS,
}
TRAINERS_PACKAGE = recpatch.train.__module__.rpartition(".")[0]
WITHOUT_TORCHREC = f"""
import sys
sys.modules.update(torchrec=None, fbgemm_gpu=None)
import json, pyarrow.parquet, recpatch
for line in sys.stdin:
    folder, rows, output = json.loads(line)
    pyarrow.parquet.write_table(recpatch.load(folder, allow_code=True).predict(rows), output)
    assert "{TRAINERS_PACKAGE}" not in sys.modules
    print("done", flush=True)
"""


@pytest.fixture(scope="module")
def predict_without_torchrec():
    """One Python serves all models. Whatever else it prints, such as a warning, fails the test."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    words = sys.executable, "-c", WITHOUT_TORCHREC
    with subprocess.Popen(words, cwd=ROOT, text=True, **pipes) as python:

        def predict(folder, rows):
            output = folder.with_suffix(".parquet")
            print(json.dumps([str(folder), rows, str(output)]), file=python.stdin, flush=True)
            assert python.stdout.readline() == "done\n"
            return pq.read_table(output)

        yield predict
        python.kill()


def assert_same(found, expected):
    assert found.schema.types == expected.schema.types
    for name in expected.column_names:
        values = [table[name].combine_chunks() for table in (found, expected)]
        if pa.types.is_list(values[0].type):
            assert values[0].value_lengths() == values[1].value_lengths()
            values = [lists.flatten() for lists in values]
        np.testing.assert_allclose(*values, rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_predict_and_the_bundle_agree(shop, new_rows, tmp_path, model, predict_without_torchrec):
    if model == "dcnv2":  # An id needs its weight.
        new_rows = [row for row in new_rows if row["timestamp"]]
    run = train(shop, *MODELS[model], "train.max_steps=3", ranks=2)
    has_onnx = model not in ("sasrec", "two_tower", *SEQUENCE_MODELS)
    data, output, folder = (
        write_rows(tmp_path / "new.csv", new_rows),
        tmp_path / "p.parquet",
        tmp_path / "b",
    )
    assert (
        cli("predict", "--allow-code", run.folder, data, "--output", output, "--keep", "n", ranks=3)
        == 0
    )
    expected = pq.read_table(output)
    assert expected["n"].to_pylist() == [row["n"] for row in new_rows]
    expected = expected.drop_columns("n")
    assert len(np.unique(expected.columns[-1].to_pandas().map(np.sum))) > 50
    assert cli("export", "--allow-code", run.folder, folder, *["--onnx"] * has_onnx) == 0
    assert {path.suffix for path in folder.iterdir()} <= {".json", ".safetensors", ".onnx"}

    def check():
        bundle, options = (
            recpatch.load(folder, allow_code=True),
            pyarrow.csv.ConvertOptions(strings_can_be_null=True),
        )
        frame = pd.read_csv(data).astype({"user": "category"})
        for table in (new_rows, pyarrow.csv.read_csv(data, convert_options=options), frame):
            assert_same(bundle.predict(table), expected)
        alone = [{k: v for k, v in row.items() if v and k != "n"} for row in new_rows[:30]]
        assert_same(pa.concat_tables(bundle.predict([row]) for row in alone), expected[:30])
        assert_same(bundle.predict(new_rows * 5), pa.concat_tables([expected] * 5))
        assert_same(bundle.predict([]), expected[:0])
        for count in (1, len(new_rows)) if has_onnx else ():
            session = onnxruntime.InferenceSession(folder / "model.onnx")
            outputs = session.run(expected.column_names, bundle.onnx_inputs(new_rows[:count]))
            assert_same(pa.table(outputs, names=expected.column_names), expected[:count])

    on_ranks(0, check)
    assert_same(predict_without_torchrec(folder, new_rows), expected)


def test_a_task_may_have_the_name_of_an_operator_in_onnx(shop, tmp_path):
    names = ["view", "cat"]
    shop["tasks"] = {name: {"type": "binary", "column": "clicked"} for name in names}
    run = train(shop, "train.max_steps=1")
    assert cli("export", run.folder, tmp_path / "bundle", "--onnx") == 0

    def output_names():
        session = onnxruntime.InferenceSession(tmp_path / "bundle/model.onnx")
        return [output.name for output in session.get_outputs()]

    assert on_ranks(0, output_names) == [names]
