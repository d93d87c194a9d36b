import os
import re
from pkgutil import resolve_name

import pytest
import torch

import recpatch
from tests.support import seams
from tests.support.ranks import on_new_ranks, on_ranks
from tests.support.runs import ROOT, Run, command


def run_pipeline(*args):
    from examples import existing_pipeline  # In a fork, since it applies the patches.

    existing_pipeline.train(*args)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_existing_pipeline_goes_on_with_other_ranks(tmp_path, capfd):
    on_ranks(1, run_pipeline, tmp_path / "alone", 40)
    expected = losses(capfd.readouterr().out)
    assert expected[-1] < expected[0] / 2
    words = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = command(*words, ROOT / "examples/existing_pipeline.py", tmp_path / "moved", 20)
    assert done.returncode == 0, done.stderr
    on_ranks(3, run_pipeline, tmp_path / "moved", 40)
    assert losses(done.stdout + capfd.readouterr().out) == pytest.approx(expected, abs=2e-5)


def test_the_quantized_model_scores_as_the_trained_one(tmp_path):
    def train():
        from examples import quantized_serving

        model = quantized_serving.train(tmp_path)
        return model(quantized_serving.random_batch(99)).tolist()

    def serve():
        from examples import quantized_serving

        quantized_serving.export(tmp_path)
        recpatch.patches.revert()
        features = quantized_serving.random_batch(99).permute([1, 0])
        return torch.jit.load(tmp_path / "model.pt")(features).tolist()

    trained = on_ranks(2, train)[0]
    (served,) = on_ranks(0, serve)
    assert served == pytest.approx(trained, abs=0.02 * max(map(abs, trained)))


def test_optuna_prunes_a_trial_and_finds_the_best_run(shop_data, tmp_path):
    def tune():
        from examples.tune_with_optuna import tune

        settings = [f"data.root={shop_data}", "train.max_steps=12", "train.eval_every=4"]
        study = tune(ROOT / "configs/demo.yaml", tmp_path, 6, settings)
        return [trial.state.name for trial in study.trials], study.best_trial.number

    ((states, best),) = on_ranks(0, tune, deadline_s=300)
    assert set(states) == {"COMPLETE", "PRUNED"}
    losses = {}
    for number, state in enumerate(states):
        folder = tmp_path / f"trial-{number}"
        assert (folder / "result.json").exists() == (state == "COMPLETE")
        if state == "COMPLETE":
            losses[number] = min(r["loss"] for r in Run(folder).records("eval"))
    assert best == min(losses, key=losses.get)


@pytest.mark.slow
def test_mlflow_gets_the_metrics_and_the_report(shop_data, tmp_path, monkeypatch):
    # Other tests skip the report.
    monkeypatch.setattr(seams.WRITE_REPORT, resolve_name(seams.REAL_WRITE_REPORT))

    def log():
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
        os.chdir(tmp_path)
        import mlflow

        from examples.log_to_mlflow import train_and_log

        settings = [f"data.root={shop_data}", "train.max_steps=4"]
        run_id = train_and_log(ROOT / "configs/demo.yaml", tmp_path / "run", settings)
        client = mlflow.MlflowClient()
        return client.get_run(run_id).data.metrics, [a.path for a in client.list_artifacts(run_id)]

    ((metrics, artifacts),) = on_new_ranks(0, log, deadline_s=300)
    assert metrics["test/clicked/auc"] == Run(tmp_path / "run").result["test"]["clicked"]["auc"]
    assert "report.html" in artifacts
