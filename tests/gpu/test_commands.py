"""The commands give on the device what they give on a CPU."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import recpatch
from recpatch.cli import main
from tests.support.commands import cli, write_rows
from tests.support.devices import on_device, skip_without_tables
from tests.support.overrides import MODELS, SEQUENCE_MODELS
from tests.support.runs import Run, train, write_config

pytestmark = pytest.mark.usefixtures("one_cache")

SHORT = ["train.batch_size=21", "train.max_steps=2"]
CASES = {
    "ranking": ["features.user.zch=15", "sharding={item: row_wise}", "train.average_weights=0.5"],
    # Users of so small a shop have seen every answer, so one case has no mask.
    "sampled": [*SEQUENCE_MODELS["two_tower-sampled"], "tasks.next.mask_seen=false"],
    "sasrec": MODELS["sasrec"],
}
# `export` and `vectors` join a group on the device, and then compute on the host.
ON_HOST = {"ranks": 1, "uses_it": False}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=CASES)
def overrides(request):
    if request.param != "sasrec":
        skip_without_tables()
    return [*CASES[request.param], *SHORT]


def cli_on_device(*words, **options):
    assert set(on_device(main, list(map(str, words)), **options).results) == {0}


def train_on_device(config, *overrides, name):
    folder = f"{config['output_dir']}-{name}"
    on_device(recpatch.train, config, [*overrides, f"output_dir={folder}"])
    return Run(folder)


def assert_same_files(found, expected):
    found, expected = pd.read_parquet(found), pd.read_parquet(expected)
    assert list(found) == list(expected)
    for name in expected:
        values, wanted = np.hstack(found[name].tolist()), np.hstack(expected[name].tolist())
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(values, wanted, **CLOSE)
        else:
            np.testing.assert_array_equal(values, wanted)


def test_a_cpus_run_is_evaluated_exported_and_predicts(shop, overrides, new_rows, tmp_path):
    run = train(shop, *overrides).folder

    def on_both(name, *words, **options):
        """The last word is the path to write to."""
        found, expected = tmp_path / f"device-{name}", tmp_path / f"cpu-{name}"
        cli_on_device(*words, found, **options)
        assert cli(*words, expected, ranks=1) == 0
        return found, expected

    def metrics(path):
        values = json.loads(path.read_text())
        assert all("mask_seen hides" in note for note in values.pop("notes"))
        return pd.json_normalize(values).iloc[0].to_dict()

    found, expected = map(metrics, on_both("eval.json", "eval", run, "--output"))
    assert found == pytest.approx(expected, abs=1e-4)
    data = write_rows(tmp_path / "new.csv", new_rows)
    assert_same_files(*on_both("scores.parquet", "predict", run, data, "--output"))
    feature = "item" if "tasks={next" in str(overrides) else "user"
    assert_same_files(*on_both("vectors.parquet", "vectors", run, feature, "--output", **ON_HOST))
    found, expected = (
        {file.name: load_file(file) for file in bundle.glob("*.safetensors")}
        for bundle in on_both("bundle", "export", "--int8", run, **ON_HOST)
    )
    assert expected
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("overrides", ["ranking", "sasrec"], indirect=True)
def test_a_deterministic_run_resumes_bit_for_bit_and_starts_another(shop, overrides):
    overrides += ["train.deterministic=true", "train.checkpoint_every=1"]
    whole = train_on_device(shop, *overrides, name="whole")
    stopped = Run(shutil.copytree(whole.folder, f"{shop['output_dir']}-resumed"))
    shutil.rmtree(max(stopped.folder.glob("checkpoints/step-*")))
    (stopped.folder / "result.json").unlink()
    assert stopped.checkpoints == [1]
    resumed = train_on_device(shop, *overrides, name="resumed")
    assert resumed.history() == whole.history()
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)

    overrides += [f"train.warm_start={whole.folder}", "train.max_steps=1"]
    warm = train_on_device(shop, *overrides, name="warm")
    assert warm.losses == pytest.approx(train(shop, *overrides).losses, abs=1e-4)
    assert warm.losses[0] != whole.losses[0]


def test_deterministic_holds_within_the_run_only_and_may_be_set_on_resuming(shop):
    def is_on():
        return torch.are_deterministic_algorithms_enabled()

    def settings():
        seen = []
        for more in ([], ["train.deterministic=true", "train.max_steps=2"]):
            words = [*MODELS["sasrec"], *SHORT, "train.max_steps=1", *more]
            recpatch.train(
                shop, words, on_log=lambda record: seen.append((record["step"], is_on()))
            )
        return dict(seen), is_on()

    assert on_device(settings, ranks=1).results == [({1: False, 2: True}, False)]


def test_verify_finds_no_difference(shop, overrides, tmp_path):
    cli_on_device("verify", write_config(shop, tmp_path / "c.yaml"), "--steps=2", *overrides)
