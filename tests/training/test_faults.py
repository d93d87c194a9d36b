"""Signals, exceptions, stalls and lost machines, with real processes."""

import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest
import torch.distributed as dist

import recpatch
from tests.support import seams
from tests.support.processes import free_port, started, wait_until
from tests.support.ranks import RankError, on_ranks
from tests.support.runs import BIN, ROOT, Run, train, write_config

# It forks its ranks, since a restart would otherwise be mostly imports.
TORCHRUN = ["torchrun", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
SAVE_AT_END = "train.checkpoint_every=100"
# By config. Most tests here have the same one, so one run serves them.
STRAIGHT_LOSSES = {}


@pytest.fixture
def shop(shop):
    shop["tasks"]["clicked"]["loss"] = "tests.support.faults:loss"
    shop["train"] |= {"batch_size": 100, "max_steps": 40, "checkpoint_every": 4}
    return shop


@pytest.fixture
def config(shop, tmp_path):
    return write_config(shop, tmp_path / "shop.yaml")


def logged_steps(shop):
    path = Run(shop["output_dir"]).folder / "metrics.jsonl"
    return path.read_text().count('"train"') if path.exists() else 0


def assert_as_if_uninterrupted(shop):
    run, key = Run(shop["output_dir"]), repr({**shop, "output_dir": None})
    if key not in STRAIGHT_LOSSES:
        STRAIGHT_LOSSES[key] = train(shop, SAVE_AT_END, name="straight").losses
    assert [record["step"] for record in run.records("train")] == list(range(1, 41))
    assert run.losses == pytest.approx(STRAIGHT_LOSSES[key], abs=1e-4)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_killed_in_the_middle_of_a_save(shop, rank, monkeypatch):
    def dying(planner, item):
        is_time = (Run(shop["output_dir"]).folder / "checkpoints/step-00000008").exists()
        if is_time and dist.get_rank() == rank and "optimizer" in item.index.fqn:
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch, pytest.raises(RankError):  # noqa: PT012
        seams.call_before(patch, seams.SAVE_TENSOR, dying)
        train(shop, "sharding={user: row_wise}", ranks=2)
    assert list(Run(shop["output_dir"]).folder.glob("checkpoints/step-00000008/*.distcp"))
    train(shop, SAVE_AT_END, ranks=2)
    assert_as_if_uninterrupted(shop)


def test_saves_in_the_background_lose_nothing_to_an_exception_a_signal_or_the_end(
    shop, monkeypatch
):
    def slowly(folder, name, blocks):
        """The saves of steps 8 and 16 take until the step before the fault is logged."""
        for saved, logged in ((8, 10), (16, 18)):
            if str(folder).endswith(f"{saved:08}") and name.endswith("distcp"):
                wait_until(lambda: logged_steps(shop) >= logged)  # noqa: B023
                time.sleep(0.3)

    monkeypatch.setattr(seams.MIN_BACKGROUND_SAVE_BYTES, 0)
    shop["train"] |= {"keep_checkpoints": 2, "average_weights": 0.9}
    with monkeypatch.context() as patch:
        seams.call_before(patch, seams.WRITE_CHECKPOINT_FILE, slowly)
        for fault, ending, kept in (("raise:1:11", "on purpose", 8), ("SIGTERM:0:10", "143", 19)):
            patch.setenv("FAULT", fault)
            with pytest.raises(RankError, match=ending):
                train(shop, ranks=2)
            assert Run(shop["output_dir"]).checkpoints[-1] == kept
    assert train(shop, ranks=2).checkpoints == [36, 40]
    assert_as_if_uninterrupted(shop)


@pytest.mark.parametrize(("call", "saved"), [(10, 11), (33, 32)], ids=["training", "evaluation"])
def test_sigterm_to_one_rank_stops_all_at_the_next_step(shop, monkeypatch, call, saved):
    def run():
        with pytest.raises(SystemExit, match="143"):
            recpatch.train(shop, [SAVE_AT_END])
        return signal.getsignal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setenv("FAULT", f"SIGTERM:1:{call}")
        assert on_ranks(2, run) == [signal.SIG_DFL] * 2
    assert (Run(shop["output_dir"]).checkpoints, logged_steps(shop)) == ([saved], saved)
    assert [record["step"] for record in train(shop, SAVE_AT_END).records("eval")] == [32, 40]
    assert_as_if_uninterrupted(shop)


def test_ctrl_c_sigterm_and_a_killed_launcher_each_save_and_leave_no_process(shop, config):
    words = "recpatch", "train", config, "--nproc", 2, SAVE_AT_END
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        before = logged_steps(shop)
        with started(*words, SECONDS_A_STEP="0.3") as running:
            wait_until(lambda: logged_steps(shop) > before)  # noqa: B023
            os.killpg(running.process.pid, number)
            if number == signal.SIGKILL:
                wait_until(lambda: not running.processes(), 30)
            else:
                assert (running.exit_code(), running.processes()) == (128 + number, [])
                assert "Traceback" not in running.output
            assert f"saved step {logged_steps(shop)}." in running.output
    train(shop, SAVE_AT_END)
    assert_as_if_uninterrupted(shop)


def test_a_second_ctrl_c_does_not_wait_for_a_stalled_rank(shop, config):
    with started("recpatch", "train", config, "--nproc", 2, FAULT="stall:1:6") as running:
        wait_until(lambda: logged_steps(shop) == 5)
        for _ in range(2):
            time.sleep(1)
            os.killpg(running.process.pid, signal.SIGINT)
        assert (running.exit_code(30), running.processes()) == (130, [])
        assert "Traceback" not in running.output


def test_an_exception_on_one_rank_ends_all_and_is_shown_once(shop, config):
    with started("recpatch", "train", config, "--nproc", 3, FAULT="raise:1:6") as running:
        wait_until(lambda: logged_steps(shop) == 5)
        assert (running.exit_code(30), running.processes()) == (1, [])
        assert running.output.count("Traceback") == running.output.count("rank 1 failed:") == 1
        assert running.output.endswith("ZeroDivisionError: a fault on purpose\n")


def test_a_rank_whose_peer_fails_but_stays_is_ended_by_the_watchdog(shop, monkeypatch, capfd):
    def run():
        with pytest.raises(ZeroDivisionError):
            recpatch.train(shop)

    monkeypatch.setenv("FAULT", "raise:1:6")
    monkeypatch.setattr(seams.WATCHDOG_GRACE_S, 1)
    with pytest.raises(RankError, match="rank 0: it died"):
        on_ranks(2, run)
    assert "rank 1 failed:" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fault", "told"),
    [("stall:1:6", r"rank 1 is stuck at \S+faults.py"), ("SIGSTOP:0:6", "rank 0 does not answer")],
)
def test_a_stalled_rank_ends_the_run_and_is_named(shop, monkeypatch, capfd, fault, told):
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(RankError, match="it died"):
        train(shop, "train.timeout_s=5", ranks=3)
    assert (
        len(re.findall(rf"no progress for 5 s \(train.timeout_s\): {told}", capfd.readouterr().err))
        == 1
    )


def test_a_full_disk_ends_the_run_and_keeps_its_checkpoints(shop, config, tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run([*isolated, f"mount -t tmpfs none {disk}"]).returncode:
        pytest.skip("a small disk takes a mount namespace, which is not allowed here")
    script = f"""
        mount -t tmpfs -o size=600k none {disk}
        {BIN}/recpatch train {config} --nproc 2 output_dir={disk}/run \
            data.cache={tmp_path}/cache train.keep_checkpoints=99
        code=$?; cp -r {disk}/run {shop["output_dir"]}; exit $code
    """
    with started(*isolated, script) as running:
        assert running.exit_code() == 2
        assert re.search(
            r"\nrecpatch: cannot write .*(No space left|disk full).*\n$", running.output
        )
    assert Run(shop["output_dir"]).checkpoints
    train(shop, SAVE_AT_END)
    assert_as_if_uninterrupted(shop)


def test_torchrun_recovers_by_itself(shop, config):
    words = *TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", "train.py", config
    with started(*words, FAULT="SIGKILL:1:11") as running:
        assert running.exit_code() == 0
        assert "Resuming from step 8" in running.output
    assert_as_if_uninterrupted(shop)


def test_two_machines_lose_one_and_finish_on_the_other(shop, tmp_path):
    (first := tmp_path / "first").mkdir()
    (second := tmp_path / "second").mkdir()
    write_config(shop, first / "shop.yaml")
    meeting = "last_call_timeout=4,keep_alive_interval=1,keep_alive_max_attempt=5"
    words = [*TORCHRUN, "--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d"]
    words += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=shop"]
    with ExitStack() as stack:
        staying, lost = (
            stack.enter_context(
                started(
                    *words,
                    f"--rdzv-conf={meeting},is_host={int(place == first)}",
                    ROOT / "train.py",
                    "shop.yaml",
                    cwd=place,
                    SECONDS_A_STEP="0.1",
                )
            )
            for place in (first, second)
        )
        wait_until(lambda: "on 2 ranks" in staying.output + lost.output and logged_steps(shop) > 9)
        lost.kill_all()
        assert staying.exit_code() == 0
        assert "Resuming from step" in staying.output
    assert Run(shop["output_dir"]).result["world_size"] == 1
    assert_as_if_uninterrupted(shop)


def test_a_rank_that_stalls_while_it_loads_is_timed_out_too(shop, monkeypatch, capfd):
    train(shop, "train.max_steps=4")
    monkeypatch.setattr(seams.MIN_START_UP_TIMEOUT_S, 5)
    monkeypatch.setattr(seams.VERIFY_CHECKPOINT, lambda *_: time.sleep(600 * dist.get_rank()))
    with pytest.raises(RankError, match="it died"):
        train(shop, "train.timeout_s=5", ranks=2)
    assert re.search(r"rank 1 is stuck at \S+test_faults.py", capfd.readouterr().err)
