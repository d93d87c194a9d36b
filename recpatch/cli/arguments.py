"""The commands and their arguments."""

import argparse
from pathlib import Path

from recpatch import __version__
from recpatch.cli import commands


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="recpatch",
        description="Train recommenders on TorchRec: the same answer on any number of ranks.",
    )
    parser.add_argument("--version", action="version", version=f"recpatch {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, job: str, example: str) -> argparse.ArgumentParser:
        added = subparsers.add_parser(
            name, help=job, description=job, epilog=f"example: recpatch {name} {example}"
        )
        added.set_defaults(run=getattr(commands, name), argv=argv)
        return added

    init = command("init", "write a starting config from a data file's columns", "clicks.csv")
    init.add_argument("data", metavar="DATA", help="a file, a folder, a glob or a URL")
    init.add_argument(
        "--output", type=Path, metavar="FILE", help="default: the data's name, with .yaml"
    )
    init.add_argument("--label", metavar="COLUMN", help="what to predict; default: a guess")

    check = command(
        "check",
        "show what the data holds, the plan and the memory",
        "clicks.yaml --world-size 16 --device cuda",
    )
    _add_config(check)
    check.add_argument("--world-size", type=_count, default=1, metavar="N", help="default: 1")
    check.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="it need not be at hand"
    )
    check.add_argument(
        "--memory-gib",
        type=float,
        metavar="N",
        help="a rank's; default: 80 on cuda, else a share of this machine",
    )

    train = command("train", "train a model", "configs/demo.yaml --nproc 2 train.epochs=3")
    _add_config(train)
    _add_nproc(train)

    verify = command(
        "verify",
        "hold a few sharded steps against the unsharded model",
        "configs/demo.yaml --nproc 2",
    )
    _add_config(verify)
    _add_nproc(verify)
    verify.add_argument("--steps", type=_count, default=3, help="default: %(default)s")
    verify.add_argument("--stock", action="store_true", help="run TorchRec without any patch")

    doctor = command("doctor", "check the installation and list the patches", "--fix")
    doctor.add_argument("--fix", action="store_true", help="run the pip commands that mend it")

    data = command("data", "generate or download example data", "movielens data/ml-latest-small")
    data.add_argument("name", choices=["demo", "criteo", "movielens"])
    data.add_argument("folder", type=Path, metavar="DIR")
    data.add_argument("--rows", type=_count, help="for demo (100,000) and criteo (409,600)")
    data.add_argument("--url", help="for movielens: a mirror of ml-latest-small.zip")

    # Subcommands cannot take positional arguments on both sides of a flag by themselves.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    return arguments


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="set a key of the config")


def _add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=_count, metavar="N", help="ranks to start; default: one a GPU, or else 1"
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
