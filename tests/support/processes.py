"""Commands that go on in the background, and whatever they start."""

import os
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.runs import BIN, ROOT


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Started:
    def __init__(self, words, cwd, environment, output):
        # Ranks get sessions of their own, so they are known by a mark in their environment.
        self._mark, self._output = f"STARTED_BY_TEST_{uuid.uuid4().hex}", output
        self.process = subprocess.Popen(
            [BIN / words[0] if (BIN / words[0]).exists() else words[0], *map(str, words[1:])],
            cwd=cwd,
            env={**os.environ, **environment, self._mark: "1"},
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
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._mark.encode() in environment.read_bytes():
                    found.append(int(environment.parent.name))
        return found

    def kill_all(self):
        for process in self.processes():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.process.wait()


@contextmanager
def started(*words, cwd=ROOT, **environment):
    with tempfile.NamedTemporaryFile("w") as output:
        running = Started(words, cwd, environment, output)
        try:
            yield running
        finally:
            running.kill_all()
            print(running.output)
