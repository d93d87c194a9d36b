"""The commands that use a trained run."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from recpatch.cli.launch import on_ranks, stay_on_loopback
from recpatch.errors import UserError
from recpatch.install.require import require
from recpatch.utils.atomic_io import atomic_write_text, writing_to
from recpatch.utils.formatting import format_table, printable

if TYPE_CHECKING:
    from recpatch.distributed.world import World
    from recpatch.runs.trained_run import TrainedRun


def evaluate(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.inference.api import evaluate_in
        from recpatch.reporting.console import metrics_table
        from recpatch.runs.run_folder import finite

        found = evaluate_in(
            world, arguments.folder, arguments.data, arguments.set, arguments.output
        )
        if world.rank == 0:
            sets = {name: values for name, values in found.items() if isinstance(values, dict)}
            print(format_table(*metrics_table(sets)))
            if found["skipped_rows"]:
                print(f"Skipped {found['skipped_rows']:,} bad rows")
            if arguments.output:
                with writing_to(arguments.output):
                    arguments.output.parent.mkdir(parents=True, exist_ok=True)
                    atomic_write_text(arguments.output, json.dumps(finite(found), indent=2) + "\n")
        return 0

    if arguments.output and arguments.output.suffix != ".json":
        raise UserError(f"{arguments.output} must end in .json")
    return on_ranks(arguments, work)


def predict(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.inference.api import predict_in

        keep = [name.strip() for names in arguments.keep for name in names.split(",")]
        rows, skipped = predict_in(
            world,
            arguments.folder,
            arguments.data,
            arguments.set,
            arguments.output,
            list(dict.fromkeys(filter(None, keep))),
            arguments.k,
        )
        if world.rank == 0:
            bad = f", of which {skipped:,} are bad and have no prediction" if skipped else ""
            print(printable(f"Wrote {rows:,} rows to {arguments.output}{bad}"))
        return 0

    return on_ranks(arguments, work)


def export(arguments: Namespace) -> int:
    with _opened(arguments) as (run, world):
        from recpatch.inference.bundle_writer import export
        from recpatch.reporting.console import metrics_table

        measured = export(run, arguments.bundle, world, arguments.int8, arguments.onnx)
    if found := measured.get("int8"):
        header, rows = metrics_table({kind: found[kind] for kind in ("fp32", "int8")})
        changes = [[*row, None if None in row else row[2] - row[1]] for row in rows]
        print(format_table([f"{found['set']} set", *header[1:], "change"], changes))
    elif arguments.int8:
        print("Note: the run has no eval or test set, so what int8 costs is not measured.")
    if arguments.onnx:
        print(f"onnxruntime agrees with the bundle within {measured['onnx_error']:.1e}")
    size = sum(file.stat().st_size for file in arguments.bundle.iterdir())
    print(
        printable(
            f"Wrote the model of step {run.step:,} to {arguments.bundle}, {size / 2**20:,.1f} MB"
        )
    )
    return 0


def vectors(arguments: Namespace) -> int:
    with _opened(arguments) as (run, _):
        from recpatch.inference.vectors import write_vectors

        for line in write_vectors(run, arguments.feature, arguments.output, arguments.table):
            print(printable(line))
    return 0


@contextmanager
def _opened(arguments: Namespace) -> Iterator[tuple["TrainedRun", "World"]]:
    require("torch")
    from recpatch.distributed.world import join_world
    from recpatch.runs.trained_run import TrainedRun

    stay_on_loopback()
    with join_world() as world:
        if world.size > 1:
            raise UserError("this command takes one process, whatever the run was trained on")
        yield TrainedRun(arguments.folder, arguments.set, world), world
