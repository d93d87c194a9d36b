"""What only NCCL and real GPUs can tell. As a script, this file is one of two ranks."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import recpatch
from tests.support.devices import need_real_gpus
from tests.support.ranks import environment_with_gpus
from tests.support.runs import command


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_doctor_runs_the_kernels_and_nccl(ranks):
    need_real_gpus(ranks)
    done = command("recpatch", "doctor", "--nproc", ranks, env=environment_with_gpus())
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"are right on cuda:{ranks - 1}" in done.stdout
    assert "The collectives of NCCL work" in done.stdout


def test_the_library_under_nccl_beside_a_group_of_one_rank(tmp_path):
    need_real_gpus(2)
    torchrun = "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    done = command(*torchrun, __file__, tmp_path / "saved", env=environment_with_gpus())
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl")
    dist.new_group([0])
    (batch,) = recpatch.even_batches([torch.ones(2, device=gpu)] * dist.get_rank())
    assert batch.device == gpu
    recpatch.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2, device=gpu))
    dist.destroy_process_group()
