"""One function a command. Each imports what it needs, so that none waits for torch in vain."""

from argparse import Namespace
from typing import TYPE_CHECKING

from recpatch.cli.launch import is_rank, on_ranks

if TYPE_CHECKING:
    from recpatch.distributed.world import World


def train(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.engine.entry import train_in

        train_in(world, arguments.config, arguments.overrides)
        return 0

    _check_before_launch(arguments)
    return on_ranks(arguments, work)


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

    source = Source(load_config(arguments.config, arguments.overrides))
    for files in source.files.values():
        source.check_columns(files[0])
