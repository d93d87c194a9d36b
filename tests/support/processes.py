"""Run commands in the background, and keep track of the processes that they start."""

import os
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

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


class BackgroundCommand:
    def __init__(self, words, cwd, environment, output):
        # Ranks get sessions of their own, so a variable in their environment identifies them.
        self._marker = f"STARTED_BY_TEST_{uuid.uuid4().hex}"
        self._output = output
        self.process = subprocess.Popen(
            command_line(words),
            cwd=cwd,
            env={**os.environ, **environment, self._marker: "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def exit_code(self, seconds=180):
        return self.process.wait(seconds)

    def processes(self):
        """Return the ids of the command's processes that are still alive."""
        pids = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._marker.encode() in environment.read_bytes():
                    pids.append(int(environment.parent.name))
        return pids

    def kill_all(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def started(*words, cwd=ROOT, **environment):
    """Start a command, and kill what is left of it at the end of the block."""
    with tempfile.NamedTemporaryFile("w") as output:
        running = BackgroundCommand(words, cwd, environment, output)
        try:
            yield running
        finally:
            running.kill_all()
            print(running.output)
