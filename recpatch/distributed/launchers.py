"""Read from the environment which launcher has started this process. This needs no torch."""

import os
import re
from typing import NamedTuple

# Only srun sets this. A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
_STEP_SIZE = "SLURM_STEP_NUM_TASKS"
# Slurm's ids for the batch script and for salloc's shell are above this.
_LAST_ORDINARY_STEP = 0xFFFFFFF0
# Below torchrun's port, and below those that Linux gives to outgoing connections.
_PORTS = range(20000, 29000)


class SlurmTask(NamedTuple):
    """One of several processes that srun has started, and where they meet."""

    rank: int
    size: int
    machines: int
    first_host: str
    port: int


def has_rank_variables() -> bool:
    """Whether torchrun has started this process, or a launcher that sets the same variables."""
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ


def slurm_task() -> SlurmTask | None:
    """Describe this process, if srun has started it as one of several, and without torchrun."""
    variables = os.environ
    size = int(variables.get(_STEP_SIZE) or 1)
    if size == 1 or has_rank_variables() or _is_in_sruns_terminal():
        return None
    step = int(variables["SLURM_STEP_ID"])
    if not 0 <= step <= _LAST_ORDINARY_STEP:
        return None
    machines = int(variables["SLURM_STEP_NUM_NODES"])
    # A job inherits the variables of a step that submits it, but has its own list of local tasks.
    if machines == 1 and variables.get("SLURM_GTIDS") == "0":
        return None
    host = "127.0.0.1" if machines == 1 else _first_host(variables["SLURM_STEP_NODELIST"])
    # Neighbouring jobs, and the steps of one job, may share a machine.
    port = _PORTS[(int(variables["SLURM_JOB_ID"]) * 101 + step) % len(_PORTS)]
    return SlurmTask(
        int(variables["SLURM_PROCID"]),
        size,
        machines,
        variables.get("MASTER_ADDR") or host,
        int(variables.get("MASTER_PORT") or port),
    )


def leave_slurm_step() -> None:
    """Keep this process, and those that it starts, from joining srun's other tasks."""
    os.environ.pop(_STEP_SIZE, None)


def _is_in_sruns_terminal() -> bool:
    """Under `srun --pty bash`, a command is typed into one task alone.

    The tasks of an srun that is typed there inherit the variable, but not the terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _first_host(hosts: str) -> str:
    """Return "gpu03" for "gpu[03-05,09],login1"."""
    return re.sub(r"\[([^-,\]]+)[^\]]*\]", r"\1", hosts).split(",")[0]
