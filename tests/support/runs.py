"""Train through the public entry points, and read what a run leaves."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import recpatch
import recpatch.training.trainer  # Once, before the ranks fork.
from tests.support.ranks import RankError, on_ranks

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


class Run:
    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def records(self, split):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if record["split"] == split]

    @property
    def losses(self):
        return [record["loss"] for record in self.records("train")]

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-*"))

    def history(self):
        """Every record, without what depends on the clock."""
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in r.items() if k not in ("elapsed_s", "rows_per_s")} for r in lines]

    def weights(self):
        """The newest checkpoint's model, whole."""
        reader = dcp.FileSystemReader(max(self.folder.glob("checkpoints/step-*")))
        state = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
            if key.startswith("model.")
        }
        dcp.load(state, storage_reader=reader, no_dist=True)
        return {key.removeprefix("model."): value for key, value in state.items()}


def train(config, *overrides, ranks=1, name=None):
    folder = Path(config["output_dir"])
    folder = folder.with_name(name) if name else folder
    config = {**config, "output_dir": str(folder)}
    # Only a hang may reach the deadline, not a whole run on a busy machine.
    on_ranks(ranks, recpatch.train, config, overrides, deadline_s=300)
    return Run(folder)


def killed(config, *overrides, ranks=1, at, name=None):
    """Train until step `at` is logged, and die there with SIGKILL."""
    folder = Path(config["output_dir"])
    config = {**config, "output_dir": str(folder.with_name(name) if name else folder)}

    def die(record):
        if record["step"] == at:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankError, match=r"it died|lost its connection"):
        on_ranks(ranks, lambda: recpatch.train(config, overrides, on_log=die), deadline_s=300)
    return Run(config["output_dir"])


def mistake(function, *args, ranks=1):
    """The message of the UserError that every rank must raise."""

    def attempt():
        try:
            function(*args)
        except recpatch.UserError as error:
            return str(error)
        raise AssertionError("no UserError")

    (message,) = set(on_ranks(ranks, attempt))
    return message


def write_config(config, path):
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def command(*words, cwd=ROOT, timeout=180, **options):
    """Run a real command. On a timeout, whatever it started ends with it."""
    program = BIN / words[0] if (BIN / words[0]).exists() else words[0]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(
        [program, *map(str, words[1:])], cwd=cwd, text=True, start_new_session=True, **options
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    return subprocess.CompletedProcess(words, process.returncode, output, errors)
