"""Run a command's work on its ranks: start them, or be one of them."""

import ctypes
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from recpatch.distributed.launchers import has_rank_variables, leave_slurm_step, slurm_task
from recpatch.errors import UserError
from recpatch.install.require import require
from recpatch.utils.exit_codes import FAILED, INTERRUPTED, USER_ERROR, exit_code, print_error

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
    """Return the exit code. Several ranks are started as new processes of the same command."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # A torchrun that is killed cannot end its ranks, which would keep the run's folder locked.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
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
    return _run_as_rank(work) if count == 1 else _start_ranks(count, arguments.argv)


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


def _start_ranks(count: int, argv: list[str]) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    from recpatch.distributed.world import OWN_LAUNCHER, share_of_cores

    os.environ.setdefault("OMP_NUM_THREADS", str(share_of_cores(count)))
    # The time that ranks get for their last checkpoint; torchrun's own is 30 s.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    # The ranks print their own failures, and the launcher's report would bury them.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.disable(logging.ERROR)
    options = {
        "nproc-per-node": count,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": "127.0.0.1:0",
        "rdzv-id": OWN_LAUNCHER,
        "local-addr": "127.0.0.1",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    # The ranks get this process's module path, and not the current folder in front of it.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", "-m", "recpatch", *argv]
    try:
        run(parse_args([*flags, "--no-python", "--", *command]))
    except SignalException as stopped:
        return 128 + stopped.sigval
    except ChildFailedError as failure:
        codes = {rank: failed.exitcode for rank, failed in failure.failures.items()}
        for rank, code in codes.items():
            if code < 0 and code != -signal.SIGTERM:
                print_error(RuntimeError(f"rank {rank} was killed by {signal.Signals(-code).name}"))
        # The other ranks' codes follow from these.
        causes = USER_ERROR, INTERRUPTED, 128 + signal.SIGTERM
        return next((code for code in causes if code in codes.values()), FAILED)
    return 0
