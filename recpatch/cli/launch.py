"""Run a command's work on its ranks: start them, or be one of them."""

import atexit
import ctypes
import gc
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from recpatch.cli.start_ranks import start_ranks
from recpatch.distributed.launchers import has_rank_variables, leave_slurm_step, slurm_task
from recpatch.errors import UserError
from recpatch.install.require import require
from recpatch.utils.exit_codes import exit_code

if TYPE_CHECKING:
    from recpatch.distributed.world import World

Work = Callable[["World"], int]
_PR_SET_PDEATHSIG = 1


def is_rank(arguments: Namespace) -> bool:
    """Whether a launcher has started this process as a rank.

    A task of srun that is given `--nproc` starts a run of its own.
    """
    return has_rank_variables() or (arguments.nproc is None and slurm_task() is not None)


def run_on_ranks(arguments: Namespace, work: Work) -> int:
    """Return the exit code. Several ranks each run the same command again."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # A torchrun that is killed cannot end its ranks, which would keep the run's folder locked.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    atexit.register(gc.freeze)  # Spares the exit a search for garbage among torch's objects.
    require("torch")
    if is_rank(arguments):
        started = int(os.environ.get("LOCAL_WORLD_SIZE", arguments.nproc or 1))
        if arguments.nproc not in (None, started):
            raise UserError(f"--nproc is {arguments.nproc}, but torchrun started {started} here")
        if (task := slurm_task()) and task.machines == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return _run_as_rank(work)

    import torch

    use_loopback()
    count = arguments.nproc or max(1, torch.cuda.device_count())
    return _run_as_rank(work) if count == 1 else start_ranks(count, arguments.argv)


def use_loopback() -> None:
    """Keep the ranks on this machine, whose host name may not even resolve."""
    leave_slurm_step()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _run_as_rank(work: Work) -> int:
    from recpatch.cpu_tuning.allocator import keep_freed_memory
    from recpatch.distributed.world import join_world

    # Only here, where the process is ours: it cannot be undone for a caller of `recpatch.train`.
    keep_freed_memory()
    with join_world() as world:
        try:
            return work(world)
        except Exception as error:
            if world.size == 1:
                raise
            cause = world.failures.tell_once(error)
            sys.stdout.flush()
            # An orderly shutdown would wait for collectives that will never finish.
            os._exit(exit_code(cause))
