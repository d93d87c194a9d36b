"""Share work among all the processes that see one folder, be they ranks or other runs.

A job's result is a folder that appears by a rename, so it is whole or absent. A file lock says that
someone is on the job, and goes with its holder, so the work of a killed process is taken up again.
"""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Job = Callable[[Path], object]


def run_once_across_processes(jobs: dict[Path, Job], while_waiting: Callable[[], None]) -> None:
    """Return once every folder exists. Each job fills the scratch folder that it is given."""
    pending = dict(jobs)
    while True:
        pending = {folder: job for folder, job in pending.items() if not _attempt(folder, job)}
        if not pending:
            return
        while_waiting()
        time.sleep(0.02)


def _attempt(folder: Path, job: Job) -> bool:
    if folder.exists():
        return True
    with _claimed(folder.with_name(f".{folder.name}.lock")) as claimed:
        if claimed and not folder.exists():
            _run(folder, job)
    return folder.exists()


def _run(folder: Path, job: Job) -> None:
    for abandoned in folder.parent.glob(f".{folder.name}.scratch-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    scratch = folder.with_name(f".{folder.name}.scratch-{uuid.uuid4().hex}")
    scratch.mkdir()
    try:
        job(scratch)
        os.rename(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _claimed(lock: Path) -> Iterator[bool]:
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            yield False
        else:
            yield True
