"""Share jobs among all the processes that see one folder, whether they are ranks or other runs.

A job's output is a folder that appears by a rename, so it is either complete or absent. A process
holds a file lock while it runs a job. The lock ends with the process, so if that is killed, another
one takes the job over.
"""

import os
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

Job = Callable[[Path], object]

_POLL_INTERVAL_S = 0.02


def run_once_across_processes(jobs: dict[Path, Job], while_waiting: Callable[[], None]) -> None:
    """Return once every job's output folder exists, whichever process made it.

    Args:
        jobs: By output folder, a function that fills the scratch folder that it is given.
        while_waiting: Called repeatedly while other processes run the remaining jobs.
    """
    pending = list(jobs)
    while True:
        for folder in pending:
            _run_unless_taken(folder, jobs[folder])
        pending = [folder for folder in pending if not folder.exists()]
        if not pending:
            return
        while_waiting()
        time.sleep(_POLL_INTERVAL_S)


def _run_unless_taken(folder: Path, job: Job) -> None:
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a killed process.
    lock = FileLock(folder.with_name(f".{folder.name}.lock"), fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return
    try:
        if not folder.exists():  # Another process may have finished just before we got the lock.
            _run(folder, job)
    finally:
        lock.release()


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
