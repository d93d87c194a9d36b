"""Run commands in the background, and keep track of the processes that they start."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from torch.distributed import run as torchrun

from recpatch.cli import main
from tests.support import fast_forks
from tests.support.ranks import redirected
from tests.support.runs import ROOT, command_line


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


# The programs that can run in a fork, which saves their imports.
_MAINS = {"recpatch": main, "torchrun": torchrun.main}


class _ForkedCommand:
    """A command in a fork, with as much of Popen's interface as the tests use."""

    def __init__(self, words, cwd, environment, output, errors):
        program, *arguments = map(str, words)

        def run():
            os.setsid()
            os.chdir(cwd)
            os.environ.update(environment)
            tempfile.tempdir = None  # It follows TMPDIR again.
            fast_forks.prepare_child()
            sys.stdout, sys.stderr = redirected(1, output.fileno()), redirected(2, errors.fileno())
            sys.exit(_MAINS[program](arguments))

        fast_forks.prepare_parent()
        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=180):
        # `join` would wait for a pipe, which the command's own forks hold too.
        wait_until(lambda: self.poll() is not None, seconds)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


class BackgroundCommand:
    def __init__(self, words, cwd, environment, output, errors):
        self._output, self._errors = output, errors
        if words[0] in _MAINS:
            self.process = _ForkedCommand(words, cwd, environment, output, errors)
            return
        self.process = subprocess.Popen(
            command_line(words),
            cwd=cwd,
            env=os.environ | environment,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def exit_code(self, seconds=180):
        return self.process.wait(seconds)

    def processes(self):
        """Return the ids of the command's processes that are still alive."""
        # Ranks get sessions of their own, so the file that they print to identifies them.
        pids, output = [], os.path.realpath(self._errors.name)
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "fd/2") == output:
                    pids.append(int(process.name))
        return pids

    def kill_all(self):
        is_running = self.process.poll() is None  # A new fork may not have the file yet.
        for pid in [self.process.pid] * is_running + self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def started(*words, cwd=ROOT, **environment):
    """Start a command, and kill what is left of it at the end of the block.

    `recpatch` and `torchrun` run in a fork. `python -m recpatch` is a new Python.
    """
    with tempfile.NamedTemporaryFile("w") as output:
        running = BackgroundCommand(words, cwd, environment, output, output)
        try:
            yield running
        finally:
            running.kill_all()
            print(running.output)


def forked_command(*words):
    """Like `command`, for a test that is not about what a new Python does."""
    with tempfile.NamedTemporaryFile("w") as output, tempfile.NamedTemporaryFile("w") as errors:
        running = BackgroundCommand(words, ROOT, {}, output, errors)
        try:
            code = running.exit_code()
        finally:
            running.kill_all()
        printed = running.output, Path(errors.name).read_text()
        return subprocess.CompletedProcess(words, code, *printed)
