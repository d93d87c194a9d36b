"""What only NCCL and real GPUs can tell. As a script, this file is one of two ranks."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import recpatch
from recpatch.install.machine import has_nvidia_driver
from tests.support.runs import command

# The tests hide the GPUs from their own process, which forks.
VISIBLE = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
pytestmark = pytest.mark.skipif(not has_nvidia_driver(), reason="it takes a GPU")


def need_gpus(count):
    script = "import torch; print(torch.cuda.device_count())"
    if int(command("python", "-c", script, env=VISIBLE).stdout) < count:
        pytest.skip(f"it takes {count} GPUs")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_doctor_runs_the_kernels_and_nccl(ranks):
    need_gpus(ranks)
    done = command("recpatch", "doctor", "--nproc", ranks, env=VISIBLE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"are right on cuda:{ranks - 1}" in done.stdout
    assert "The collectives of NCCL work" in done.stdout


def test_the_library_under_nccl_beside_a_group_of_one_rank(tmp_path):
    need_gpus(2)
    torchrun = "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    done = command(*torchrun, __file__, tmp_path / "saved", env=VISIBLE)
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
