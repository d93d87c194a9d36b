"""Run a command's work on its ranks: start them, or be one of them."""

import ctypes
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from recpatch.errors import UserError
from recpatch.install.require import require
from recpatch.utils.exit_codes import FAILED, INTERRUPTED, USER_ERROR, exit_code, print_error

if TYPE_CHECKING:
    from recpatch.distributed.world import World

Work = Callable[["World"], int]
_SET_PARENT_DEATH_SIGNAL = 1


def is_rank() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ


def on_ranks(arguments: Namespace, work: Work) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # A torchrun that is killed cannot end its ranks, which would keep the run's folder locked.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    require("torch")
    if is_rank():
        started = int(os.environ.get("LOCAL_WORLD_SIZE", arguments.nproc or 1))
        if arguments.nproc not in (None, started):
            raise UserError(f"--nproc is {arguments.nproc}, but torchrun started {started} here")
        return _be_rank(work)

    import torch

    stay_on_loopback()
    count = arguments.nproc or max(1, torch.cuda.device_count())
    return _be_rank(work) if count == 1 else _start_ranks(count, arguments.argv)


def stay_on_loopback() -> None:
    """For ranks that are all on this machine, whose host name may not even resolve."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _be_rank(work: Work) -> int:
    from recpatch.distributed.world import join_world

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
    # The ranks tell their own failures, and the launcher's report would bury them.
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
        telling = USER_ERROR, INTERRUPTED, 128 + signal.SIGTERM
        return next((code for code in telling if code in codes.values()), FAILED)
    return 0
