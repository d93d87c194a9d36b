"""Train through the public entry points, and read what a run leaves."""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import recpatch
from recpatch.cli import main
from tests.support.ranks import RankError, on_new_ranks, on_ranks

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


class Run:
    """The folder of a training run."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def records(self, split):
        return [record for record in self._all_records() if record["split"] == split]

    def _all_records(self):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def losses(self):
        return [record["loss"] for record in self.records("train")]

    @property
    def checkpoints(self):
        paths = self.folder.glob("checkpoints/step-*")
        return sorted(int(path.name.removeprefix("step-")) for path in paths)

    def history(self):
        """Return every record, without the values that depend on the clock."""
        return [
            {key: value for key, value in record.items() if key not in ("elapsed_s", "rows_per_s")}
            for record in self._all_records()
        ]

    def weights(self):
        """Return the unsharded state dict of the newest checkpoint's model."""
        reader = dcp.FileSystemReader(max(self.folder.glob("checkpoints/step-*")))
        state = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
            if key.startswith("model.")
        }
        dcp.load(state, storage_reader=reader)
        return {key.removeprefix("model."): value for key, value in state.items()}


def _with_run_name(config, name):
    folder = Path(config["output_dir"])
    if name:
        folder = folder.with_name(name)
    return {**config, "output_dir": str(folder)}


def train(config, *overrides, ranks=1, name=None):
    """Train on forked ranks. A `name` replaces the last part of the config's `output_dir`."""
    config = _with_run_name(config, name)
    # Only a hang may reach the deadline, not a whole run on a busy machine.
    on_ranks(ranks, recpatch.train, config, overrides, deadline_s=300)
    return Run(config["output_dir"])


def killed(config, *overrides, ranks=1, at, name=None):
    """Train until step `at` is logged, and die there with SIGKILL."""
    config = _with_run_name(config, name)

    def die(record):
        if record["step"] == at:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankError, match=r"it died|lost its connection"):
        on_new_ranks(ranks, lambda: recpatch.train(config, overrides, on_log=die), deadline_s=300)
    return Run(config["output_dir"])


def mistake(function, *args, ranks=1):
    """Assert that every rank raises the same UserError, and return its message."""

    def attempt():
        try:
            function(*args)
        except recpatch.UserError as error:
            return str(error)
        raise AssertionError("no UserError")

    (message,) = set(on_ranks(ranks, attempt))
    return message


def config_mistake(config, *overrides):
    """Return the message of a mistake that is found before any data is looked for."""
    nowhere = Path(config["output_dir"]).with_name("no data")
    return mistake(recpatch.train, config, [*overrides, f"data.root={nowhere}"], ranks=0)


class Verdict(NamedTuple):
    exit_code: int
    printed: str

    def __bool__(self):
        return self.exit_code == 0


def verified(config, *overrides, ranks=2, steps=7):
    """Run `recpatch verify` on a config."""
    path = write_config(config, Path(config["output_dir"]).with_name("verified.yaml"))

    def run():
        with redirect_stdout(io.StringIO()) as output:
            code = main(["verify", str(path), f"--steps={steps}", *overrides])
            return Verdict(code, output.getvalue())

    return on_ranks(ranks, run)[0]


def write_config(config, path):
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def command_line(words):
    """Return the arguments for Popen, preferring a program of this Python's environment."""
    program, *arguments = words
    if (BIN / program).exists():
        program = BIN / program
    return [program, *map(str, arguments)]


def command(*words, cwd=ROOT, timeout=180, **options):
    """Run a real command. On a timeout, whatever it started ends with it."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(
        command_line(words), cwd=cwd, text=True, start_new_session=True, **options
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    return subprocess.CompletedProcess(words, process.returncode, output, errors)
