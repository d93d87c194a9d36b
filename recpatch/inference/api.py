"""Where `eval` and `predict` start. A mistake in their input does not wait for TorchRec."""

from pathlib import Path
from typing import Any

from recpatch.distributed.world import World
from recpatch.inference.input_stream import InputStream
from recpatch.runs.trained_run import TrainedRun
from recpatch.sharding.torchrec_setup import torchrec_session
from recpatch.utils.formatting import printable


def evaluate_in(
    world: World, folder: Path, path: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    run = TrainedRun(folder, overrides, world)
    data = InputStream(run, path, world, labelled=True, keep=[]) if path else None
    with world.failures.fail_together():
        if output:
            run.check_output(output, data.found if data else ())
    with torchrec_session(world, run.config):
        from recpatch.inference.predict import evaluate_run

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
    data = InputStream(run, path, world, labelled=False, keep=keep)
    with torchrec_session(world, run.config):
        from recpatch.inference.predict import predict

        predict(run, data, output, k, world)
    for note in data.notes():
        if world.rank == 0:
            print(printable(f"Note: {note}."))
    return data.rows_read, data.skipped
