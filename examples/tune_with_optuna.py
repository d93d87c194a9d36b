"""Tune a config with Optuna, and prune the trials that fall behind.

pip install optuna
recpatch data demo data/demo
python examples/tune_with_optuna.py configs/demo.yaml runs/tuning
"""

import argparse
from pathlib import Path

import optuna

import recpatch


def tune(config: str, folder: Path, trials: int, overrides: list[str]) -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        losses = []

        def report(record: dict) -> None:
            if record["split"] == "eval":  # The test set must play no part in tuning.
                losses.append(record["loss"])
                trial.report(record["loss"], record["step"])
                if trial.should_prune():
                    raise optuna.TrialPruned

        settings = [
            f"train.dense_optimizer.lr={trial.suggest_float('dense_lr', 1e-5, 1e-2, log=True)}",
            f"train.sparse_optimizer.lr={trial.suggest_float('sparse_lr', 1e-3, 0.3, log=True)}",
            f"output_dir={folder / f'trial-{trial.number}'}",
            f"data.cache={folder / 'cache'}",  # All trials share the encoded data.
        ]
        recpatch.train(config, [*overrides, *settings], on_log=report)
        return min(losses)

    study = optuna.create_study(
        direction="minimize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(objective, n_trials=trials)
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    parser.add_argument("folder", type=Path, help="a new folder for the trials' runs")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    study = tune(arguments.config, arguments.folder, arguments.trials, arguments.overrides)
    print(f"The best is trial-{study.best_trial.number}, with {study.best_params}")
