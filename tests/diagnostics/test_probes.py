"""What `recpatch doctor` tries for real must fail on a planted fault."""

import os
import socket
import time

import pytest
import torch.distributed as dist

from recpatch.cli import doctor_ranks, main
from recpatch.diagnostics import collectives_probe, lookup_probe
from recpatch.install.diagnosis import Diagnosis
from tests.support.ranks import RankError, on_ranks
from tests.support.slurm import on_tasks


@pytest.mark.parametrize(("fault", "problem"), [("forward", "wrong sums"), ("lr", "wrong weights")])
def test_a_kernel_that_computes_wrongly_is_found(monkeypatch, fault, problem):
    class Faulty(lookup_probe.SplitTableBatchedEmbeddingBagsCodegen):
        def forward(self, *ids):
            if fault == "lr":
                self.set_learning_rate(0.0)
            return super().forward(*ids) + (fault == "forward")

    monkeypatch.setattr(lookup_probe, "SplitTableBatchedEmbeddingBagsCodegen", Faulty)
    with pytest.raises(RuntimeError, match=f"on cpu: .*{problem}"):
        lookup_probe.probe_every_device()


def test_each_machine_is_checked_once_and_the_one_at_fault_is_named(monkeypatch, capfd):
    def diagnose(machine):
        os.write(1, f"checked {socket.gethostname()}\n".encode())
        return Diagnosis(["FBGEMM is broken"] if socket.gethostname() == "b" else [], [])

    monkeypatch.setattr(doctor_ranks, "diagnose", diagnose)
    assert on_tasks("aab", main, ["doctor"]) == [1, 1, 1]
    assert sorted(capfd.readouterr().out.splitlines()) == [
        "Problem on b: FBGEMM is broken.",
        "The collectives of gloo work on 3 ranks.",
        "checked a",
        "checked b",
    ]


@pytest.mark.parametrize(
    ("collective", "fault", "problem"),
    [
        ("all_to_all_single", lambda *a, **k: time.sleep(60), "has not finished after 1 s"),
        *(
            (name, lambda *a, **k: None, "gives wrong values")
            for name in ("broadcast", "all_reduce", "all_gather", "reduce_scatter")
        ),
    ],
)
def test_a_collective_that_fails_ends_with_the_remedy(
    monkeypatch, capfd, collective, fault, problem
):
    faulty = type("dist", (), {**vars(dist), collective: fault})
    monkeypatch.setattr(collectives_probe, "dist", faulty)
    monkeypatch.setattr(collectives_probe, "PATIENCE_S", 1 if "finished" in problem else 60)
    with pytest.raises(RankError, match="it died with exit code"):
        on_ranks(2, lambda: doctor_ranks.run_on_ranks(OWN_GROUP, probe))
    errors = capfd.readouterr().err
    assert f"gloo's {collective.removesuffix('_single')} on rank" in errors
    assert problem in errors
    assert "set GLOO_SOCKET_IFNAME" in errors


OWN_GROUP = type("Arguments", (), {"nproc": 1})


def probe(world):
    return list(collectives_probe.probe_backends(world))


def test_a_rank_that_never_comes_is_not_waited_for(monkeypatch, capfd):
    def run():
        return main(["doctor"]) if os.environ["SLURM_PROCID"] == "0" else None

    monkeypatch.setattr(collectives_probe, "PATIENCE_S", 0.5)
    with pytest.raises(RankError, match="it died with exit code 1"):
        on_tasks("aa", run)
    assert "have not all connected after 0.5 s" in capfd.readouterr().err


def test_several_ranks_do_not_run_pip(capfd):
    assert on_tasks("aa", main, ["doctor", "--fix"]) == [2, 2]
    assert "--fix takes one process" in capfd.readouterr().err
