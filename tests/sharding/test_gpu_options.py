"""What is meant for GPUs, as far as a CPU can run it or plan it, and in full on GPUs."""

import os
import subprocess

import pytest
import torch

import recpatch
from recpatch.cli import main
from recpatch.install.pip_steps import has_nvidia_driver
from tests.support.devices import skip_without_tables
from tests.support.ranks import on_ranks
from tests.support.runs import Run, command, train, write_config


def count_gpus():
    listed = subprocess.getoutput("nvidia-smi --list-gpus") if has_nvidia_driver() else ""
    return listed.count("GPU ")


def test_table_row_wise_on_two_machines_gives_one_ranks_losses(shop):
    alone = train(shop, name="alone")
    plan = ["sharding={user: table_row_wise, tags: table_row_wise}"]
    on_ranks(4, recpatch.train, shop, plan, local_size=2, deadline_s=300)
    run = Run(shop["output_dir"])
    assert [shard["rank"] for shard in run.result["shards"]["user"]] in ([0, 1], [2, 3])
    assert run.losses == pytest.approx(alone.losses, abs=1e-5)


@pytest.mark.parametrize("override", ["features.user.dtype=fp16", "train.all_to_all=fp16"])
def test_less_precision_differs_by_its_rounding_only(shop, override):
    plan = "sharding={user: table_wise, item: row_wise}"
    exact, rounded = train(shop, plan, ranks=2, name="exact"), train(shop, plan, override, ranks=2)
    assert rounded.losses != exact.losses
    assert rounded.losses == pytest.approx(exact.losses, abs=2e-3)
    is_half = rounded.weights()["tables.plain.embedding_bags.t_user.weight"].dtype == torch.float16
    assert is_half == ("dtype" in override)


def test_a_plan_for_gpus_that_are_not_here(shop, tmp_path, capfd):
    def check(*overrides):
        words = ["check", str(write_config(shop, tmp_path / "c.yaml")), "--device=cuda", *overrides]
        (code,) = on_ranks(0, main, [*words, "--world-size=16", "--memory-gib=2"])
        return code, [line.split() for line in capfd.readouterr().out.splitlines()]

    shop["features"]["user"]["hash"] = 2**30
    shop["train"]["sparse_optimizer"] = {"type": "sgd"}
    shop["sharding"] = {"user": "row_wise", "item": "table_row_wise"}
    # Each rank would hold 2 GiB of it.
    assert check()[0] == 2
    for override, megabytes in (("dtype=fp16", "1024"), ("host_cache=0.25", "512")):
        code, lines = check(f"features.user.{override}", "train.all_to_all=fp16")
        assert code == 0
        assert any(line[:2] == ["15", megabytes] for line in lines)
        (user,) = (line for line in lines if line[:1] == ["user"] and "row_wise" in line)
        assert (user[-1] == "memory") == ("host_cache" in override)
        assert any("32.0" in line and "host" in line for line in lines) == (
            "host_cache" in override
        )
        (item,) = (line for line in lines if line[:1] == ["item"] and "table_row_wise" in line)
        assert len(item[4:]) == 8


@pytest.mark.skipif(not count_gpus(), reason="it takes a GPU")
@pytest.mark.parametrize(
    ("override", "tolerance"),
    [
        ("sharding.user=row_wise", 1e-4),
        ("sharding.user=table_row_wise", 1e-4),
        ("features.user.host_cache=0.5", 1e-4),
        ("features.user.dtype=fp16", 2e-3),
        ("train.all_to_all=fp16", 2e-3),
        ("train.all_to_all=bf16", 2e-3),
    ],
)
def test_on_gpus_the_losses_are_those_of_a_cpu(shop, tmp_path, override, tolerance):
    skip_without_tables()
    visible = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    words = (
        "train",
        write_config(shop, tmp_path / "c.yaml"),
        "--nproc",
        min(2, count_gpus()),
        override,
    )
    done = command("recpatch", *words, env=visible)
    assert (done.returncode, "(cuda)" in done.stdout) == (0, True), done.stderr
    expected = train(shop, name="cpu").losses
    assert Run(shop["output_dir"]).losses == pytest.approx(expected, abs=tolerance)
