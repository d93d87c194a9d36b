"""Where `eval` and `predict` start. A mistake in their input does not wait for TorchRec."""

from pathlib import Path
from typing import Any

from recpatch.distributed.world import World
from recpatch.engine.new_data import NewData
from recpatch.engine.readiness import torchrec_ready
from recpatch.engine.trained import TrainedRun
from recpatch.text import printable


def evaluate_in(
    world: World, folder: Path, path: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    run = TrainedRun(folder, overrides, world)
    data = NewData(run, path, world, labelled=True, keep=[]) if path else None
    with world.failures.shared():
        if output:
            run.check_output(output, data.found if data else ())
    with torchrec_ready(world, run.config):
        from recpatch.engine.prediction import evaluate_run

        return {
            "step": run.step,
            **evaluate_run(run, data, world),
            "skipped_rows": data.skipped if data else 0,
        }


def predict_in(
    world: World,
    folder: Path,
    path: str,
    overrides: list[str],
    output: Path,
    keep: list[str],
    k: int | None,
) -> tuple[int, int]:
    """Returns the number of rows, and of those that were passed over."""
    run = TrainedRun(folder, overrides, world)
    data = NewData(run, path, world, labelled=False, keep=keep)
    with torchrec_ready(world, run.config):
        from recpatch.engine.prediction import predict

        predict(run, data, output, k, world)
    for note in data.notes():
        if world.rank == 0:
            print(printable(f"Note: {note}."))
    return data.rows_read, data.skipped
