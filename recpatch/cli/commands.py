"""One function a command. Each imports what it needs, so that none waits for torch in vain."""

from argparse import Namespace
from typing import TYPE_CHECKING

from recpatch.cli.exits import FAILED
from recpatch.cli.launch import is_rank, on_ranks
from recpatch.install.requiring import require

if TYPE_CHECKING:
    from recpatch.distributed.world import World


def train(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.engine.entry import train_in

        train_in(world, arguments.config, arguments.overrides)
        return 0

    _check_before_launch(arguments)
    return on_ranks(arguments, work)


def verify(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.engine.entry import verify_in

        found = verify_in(
            world, arguments.config, arguments.overrides, arguments.steps, arguments.stock
        )
        with world.failures.shared():  # A rank that exits with 1 has the others ended.
            if world.rank == 0:
                print(found, flush=True)
        return 0 if found else FAILED

    _check_before_launch(arguments)
    return on_ranks(arguments, work)


def doctor(arguments: Namespace) -> int:
    from recpatch.cli.doctor import run_doctor

    return run_doctor(arguments.fix)


def data(arguments: Namespace) -> int:
    from recpatch.data.examples import write_demo

    for path in write_demo(arguments.folder, arguments.rows):
        print(f"Wrote {path}")
    return 0


def _check_before_launch(arguments: Namespace) -> None:
    if is_rank():
        return  # Under torchrun only the first rank may have the config.
    from recpatch.config.loading import load_config
    from recpatch.data.source import Source

    config = load_config(arguments.config, arguments.overrides)
    source = Source(config)
    for files in source.files.values():
        source.check_columns(files[0])

    require("torch")
    from recpatch.distributed.world import device_type_for
    from recpatch.engine.preflight import check_setup

    check_setup(config, device_type_for(arguments.nproc or 1))
