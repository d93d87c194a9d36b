"""The entry points of `eval` and `predict`. They run on every rank.

What needs TorchRec is imported late, so that a mistake in the input does not wait for it.
"""

from pathlib import Path
from typing import Any

from recpatch.distributed.world import World
from recpatch.inference.input_stream import InputStream
from recpatch.inference.item_lists import parse_item_lists
from recpatch.runs.trained_run import TrainedRun
from recpatch.sharding.torchrec_setup import torchrec_session
from recpatch.utils.formatting import printable


def use_current_items(world: World, run: TrainedRun, items_path: str | None = None) -> None:
    with world.failures.fail_together():
        notes = run.use_current_items(items_path)
    _print_notes(world, notes)


def _print_notes(world: World, notes: list[str]) -> None:
    if world.rank == 0:
        for note in notes:
            full_stop = "" if note.endswith("?") else "."
            print(printable(f"Note: {note}{full_stop}"), flush=True)


def evaluate_in(
    world: World, run: TrainedRun, data_path: str | None, output: Path | None
) -> dict[str, Any]:
    """Return the metrics by set. Without `data_path`, those are the run's eval and test sets."""
    stream = None
    if data_path:
        use_current_items(world, run)
        stream = InputStream(run, data_path, world, labelled=True, keep=[])
    with world.failures.fail_together():
        if output:
            run.check_output(output, stream.files if stream else ())
    with torchrec_session(world, run.config):
        from recpatch.inference.predict import evaluate_run

        metrics = evaluate_run(run, stream, world)
    _print_notes(world, stream.reading_notes() if stream else [])
    warnings = stream.label_warnings() if stream else []
    if world.rank == 0:
        for warning in warnings:
            print(printable(f"Warning: {warning}."), flush=True)
    return {"step": run.step, **metrics, "skipped_rows": stream.rows_skipped if stream else 0}


def predict_in(
    world: World,
    run: TrainedRun,
    data_path: str,
    output: Path,
    keep: list[str],
    k: int | None,
    lists: dict[str, str],
) -> tuple[int, int]:
    """Write the predictions. Return the number of rows, and of the bad ones among them.

    `lists` has those of `exclude`, `candidates` and `recent` that were given, as they were typed.
    """
    with world.failures.fail_together():
        options, notes = parse_item_lists(run.encoder, lists)
    stream = InputStream(run, data_path, world, labelled=False, keep=keep, options=options)
    with torchrec_session(world, run.config):
        from recpatch.inference.predict import write_predictions

        write_predictions(run, stream, output, k, world)
    _print_notes(world, notes + stream.notes())
    return stream.rows_read, stream.rows_skipped
