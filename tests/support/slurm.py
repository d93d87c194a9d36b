"""Run a function as the tasks of `srun`, on hosts that differ only in their names."""

import os
import socket
from unittest import mock

import torch.distributed as dist

from tests.support.ranks import on_new_ranks


def step_variables(rank, size, hosts="gpu[03-04]", machines=2):
    return {
        "SLURM_JOB_ID": "4711",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": str(rank),
        "SLURM_NTASKS": str(size),
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NUM_NODES": str(machines),
        "SLURM_STEP_NODELIST": hosts,
    }


def on_tasks(hosts, function, *args):
    """Call `function(*args)` on one task for each name in `hosts`, with no process group."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def task():
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        os.environ.update(step_variables(rank, len(hosts), "127.0.0.[1-2]"), MASTER_PORT=str(port))
        with mock.patch("socket.gethostname", return_value=hosts[rank]):
            return function(*args)

    return on_new_ranks(len(hosts), task)
