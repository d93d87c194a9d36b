"""What earlier releases wrote, from made-up rows. Never write these files anew; add a folder."""

import shutil

import pytest

import recpatch
from tests.support.commands import cli, read_rows
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, Run

# Of the steps after the saved one, in a run that was not interrupted.
NEXT_LOSSES = {"1": [0.6667955, 0.6561434, 0.6828549]}


@pytest.mark.parametrize("version", NEXT_LOSSES)
def test_its_bundle_scores_and_its_run_predicts_and_goes_on(version, tmp_path):
    old = shutil.copytree(ROOT / "tests/formats" / version, tmp_path / "old")
    expected = pytest.approx([float(r["clicked"]) for r in read_rows(old / "scores.csv")], abs=1e-6)
    (found,) = on_ranks(
        0, lambda: recpatch.load(old / "bundle").predict(read_rows(old / "events.csv"))
    )
    assert found["clicked"].to_pylist() == expected

    moved, output = f"data.root={old}", tmp_path / "p.csv"
    assert cli("predict", old / "run", old / "events.csv", "--set", moved, "--output", output) == 0
    assert [float(row["clicked"]) for row in read_rows(output)] == expected
    overrides = [moved, f"output_dir={old / 'run'}", "train.max_steps=6"]
    on_ranks(1, recpatch.train, old / "run/config.yaml", overrides)
    assert Run(old / "run").losses[3:] == pytest.approx(NEXT_LOSSES[version], abs=1e-6)
