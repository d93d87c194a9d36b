"""One function a command. Each imports what it needs, so that none waits for torch in vain."""

import json
import re
import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from recpatch.cli.launch import is_rank, on_ranks
from recpatch.errors import UserError
from recpatch.install.require import require
from recpatch.utils.exit_codes import FAILED
from recpatch.utils.formatting import printable, slow_progress

if TYPE_CHECKING:
    from recpatch.config.schema.root import Config
    from recpatch.distributed.world import World


def train(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.training.api import train_in

        train_in(world, arguments.config, arguments.overrides)
        return 0

    _check_before_launch(arguments)
    return on_ranks(arguments, work)


def verify(arguments: Namespace) -> int:
    def work(world: "World") -> int:
        from recpatch.training.api import verify_in

        found = verify_in(
            world, arguments.config, arguments.overrides, arguments.steps, arguments.stock
        )
        with world.failures.fail_together():  # A rank that exits with 1 has the others ended.
            if world.rank == 0:
                print(found, flush=True)
        return 0 if found else FAILED

    _check_before_launch(arguments)
    return on_ranks(arguments, work)


def doctor(arguments: Namespace) -> int:
    from recpatch.cli.doctor import run_doctor

    return run_doctor(arguments.fix)


def schema(arguments: Namespace) -> int:
    from recpatch.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))
    return 0


def init(arguments: Namespace) -> int:
    from recpatch.cli.init_config import starting_config
    from recpatch.utils.atomic_io import write_new

    path = arguments.output or Path(
        re.sub(r"\W+", "_", Path(arguments.data).name.split(".")[0]).strip("_") or "config"
    ).with_suffix(".yaml")
    text = starting_config(arguments.data, path.stem, arguments.label)
    write_new(path.parent, {path.name: [text.encode()]})
    print(f"{text}\nWrote {path}. Next: recpatch train {shlex.quote(str(path))}")
    return 0


def check(arguments: Namespace) -> int:
    config = _checked_config(arguments)
    from recpatch.diagnostics.preflight import check_setup

    check_setup(config, arguments.device)
    require("torchrec")
    from recpatch.diagnostics.dry_run import dry_run

    cluster = arguments.world_size, arguments.device, arguments.memory_gib
    for paragraph in dry_run(config, *cluster, slow_progress()):
        print("\n".join(map(printable, paragraph.split("\n"))), end="\n\n", flush=True)
    return 0


def data(arguments: Namespace) -> int:
    from recpatch.datasets.movielens import download_movielens
    from recpatch.datasets.synthetic import write_criteo, write_demo

    is_download = arguments.name == "movielens"
    if arguments.rows if is_download else arguments.url:
        raise UserError(f"{arguments.name} takes no {'--rows' if is_download else '--url'}")
    if is_download:
        paths = download_movielens(arguments.folder, arguments.url)
    else:
        write = write_demo if arguments.name == "demo" else write_criteo
        paths = (
            write(arguments.folder, arguments.rows) if arguments.rows else write(arguments.folder)
        )
    print("\n".join(f"Wrote {path}" for path in paths))
    return 0


def _checked_config(arguments: Namespace) -> "Config":
    """As far as it can be checked without torch."""
    from recpatch.config.loader import load_config
    from recpatch.data.io.source import DataSource

    config = DataSource(load_config(arguments.config, arguments.overrides)).completed_config()
    require("torch")
    return config


def _check_before_launch(arguments: Namespace) -> None:
    if is_rank():
        return  # Under torchrun only the first rank may have the config.
    config = _checked_config(arguments)
    from recpatch.diagnostics.preflight import check_setup
    from recpatch.distributed.world import device_type_for

    check_setup(config, device_type_for(arguments.nproc or 1))
