"""Log a run's metrics, config and report to MLflow.

pip install mlflow
recpatch data demo data/demo
python examples/log_to_mlflow.py configs/demo.yaml runs/logged
"""

import sys
from pathlib import Path

import mlflow

import recpatch


def log_record(record: dict) -> None:
    """Log the loss and each task's metrics, under names such as `eval/clicked/auc`."""
    split = record["split"]
    metrics = {f"{split}/loss": record["loss"]}
    if split != "train":
        tasks = {task: values for task, values in record.items() if isinstance(values, dict)}
        for task, values in tasks.items():
            # MLflow takes no "@" in a name, and no undefined value.
            metrics |= {
                f"{split}/{task}/{name}".replace("@", "_at_"): value
                for name, value in values.items()
                if value is not None
            }
    mlflow.log_metrics(metrics, step=record["step"])


def train_and_log(config: str, folder: Path, overrides: list[str]) -> str:
    with mlflow.start_run(run_name=folder.name) as run:
        mlflow.log_params(dict(override.split("=", 1) for override in overrides))
        recpatch.train(config, [*overrides, f"output_dir={folder}"], on_log=log_record)
        for name in ("config.yaml", "result.json", "report.html"):
            mlflow.log_artifact(str(folder / name))
    return run.info.run_id


if __name__ == "__main__":
    config, folder, *overrides = sys.argv[1:]
    print("Logged as", train_and_log(config, Path(folder), overrides))
