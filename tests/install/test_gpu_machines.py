"""The doctor on described machines, with described builds."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from recpatch.cli import doctor, main
from recpatch.install import __main__ as installer
from recpatch.install import diagnosis
from recpatch.install.machine import Gpu, Machine, this_machine

H100, A10, T4 = Gpu("H100", 9, 0), Gpu("A10", 8, 6), Gpu("T4", 7, 5)
B300, RTX5090 = Gpu("B300", 10, 3), Gpu("RTX 5090", 12, 0)
ON_CPU = "recpatch-report:\nA lookup and an update are right on cpu.\n"
ON_GPU = ON_CPU + "A lookup and an update are right on cuda:0.\n"
NO_KERNEL = "on cuda:0: CUDA error: no kernel image is available for execution on the device"


def node(gpu, cuda=(13, 0), processor="x86_64"):
    return Machine(processor, True, cuda, (gpu,) * 8 if gpu else ())


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Replace the installed packages. `fbgemm` is a package's name and its build."""

    def distribution(name):
        if not (tmp_path / name).exists():
            raise metadata.PackageNotFoundError(name)
        return metadata.Distribution.at(tmp_path / name)

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    def run(torch_cuda, fbgemm, torch="2.13.0"):
        write("torch/METADATA", f"Version: {torch}\n")
        write("torch/version.py", f"debug = False\ncuda: Optional[str] = {torch_cuda!r}\n")
        if fbgemm:
            write("torchrec/METADATA", "Version: 1.8.0\n")
            write(f"{fbgemm[0]}/METADATA", "Version: 1.8.0\n")
            write("fbgemm_gpu/docs/target.default.json.py", f'{{"variant": "{fbgemm[1]}"}}')

    monkeypatch.setattr(metadata, "distribution", distribution)
    return run


@pytest.fixture
def examine(monkeypatch, capsys):
    """Run `doctor --fix`, and return its exit code, its output and the pip calls."""

    def run(machine, probe=(None, ON_CPU)):
        calls = []
        monkeypatch.setattr(doctor, "this_machine", lambda: machine)
        monkeypatch.setattr(doctor, "run_pip", lambda steps: calls.extend(steps) or 1)
        monkeypatch.setattr(diagnosis, "has_nvidia_driver", lambda: machine.has_driver)
        monkeypatch.setattr(diagnosis, "_run_in_subprocess", lambda code: probe)
        code = main(["doctor", "--fix"])
        return code, capsys.readouterr().out, "\n".join(map(" ".join, calls))

    return run


CPU_BUILD, CUDA_BUILD = ("fbgemm-gpu-cpu", "cpu"), ("fbgemm-gpu", "cuda")


@pytest.mark.parametrize(
    ("torch_cuda", "fbgemm", "removed"),
    [
        ("13.0", CPU_BUILD, "fbgemm-gpu-cpu"),
        ("13.0", ("fbgemm-gpu", "cpu"), "fbgemm-gpu"),
        (None, CPU_BUILD, "fbgemm-gpu-cpu torch"),
        ("12.6", CPU_BUILD, "fbgemm-gpu-cpu torch"),
    ],
)
def test_cpu_builds_on_a_gpu_node_are_replaced(install, examine, torch_cuda, fbgemm, removed):
    install(torch_cuda, fbgemm)
    code, output, pip = examine(node(A10))
    assert code == 1
    assert "FBGEMM is the CPU build, and this machine has a GPU" in output
    assert ("torch is a CPU build" in output) == (torch_cuda is None)
    assert "8 x A10 (sm_86)" in output
    assert f"uninstall --yes {removed}\ninstall torch==2.13.0 fbgemm-gpu==1.8.0 " in pip


UNSUITED = [
    (node(T4), "sm_80, sm_90, sm_100, and not for the T4 (sm_75)"),
    (node(B300), "not for the B300 (sm_103)"),
    (node(RTX5090), "not for the RTX 5090 (sm_120)"),
    (node(H100, cuda=(12, 4)), "needs driver 580 or later, and this driver is for CUDA 12.4"),
    (node(H100, processor="aarch64"), "does not exist for aarch64"),
]


@pytest.mark.parametrize(("machine", "reason"), UNSUITED)
@pytest.mark.parametrize("fbgemm", [None, CPU_BUILD, CUDA_BUILD])
def test_a_wheel_that_cannot_work_is_never_offered(install, examine, machine, reason, fbgemm):
    install("13.0", fbgemm)
    code, output, pip = examine(machine, (NO_KERNEL if fbgemm == CUDA_BUILD else None, ON_CPU))
    assert (code, reason in output) == (1, True), output
    assert "fbgemm-gpu==" not in output + pip
    assert "fbgemm-gpu-cpu==1.8.0" in pip if fbgemm is None else not pip


@pytest.mark.parametrize(("machine", "reason"), [*UNSUITED, (node(H100), "")])
def test_the_installer_follows_the_same_rule(monkeypatch, capsys, machine, reason):
    monkeypatch.setattr(sys, "argv", ["install"])
    monkeypatch.setattr(installer, "this_machine", lambda: machine)
    monkeypatch.setattr(installer, "run_pip", str)
    assert ("fbgemm-gpu==" in installer.main()) == (not reason)
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("machine", "torch_cuda", "fbgemm", "output"),
    [
        (node(H100), "13.0", CUDA_BUILD, ON_GPU),
        (node(T4, cuda=(12, 2)), "12.6", CUDA_BUILD, ON_GPU),
        (node(None), None, CPU_BUILD, ON_CPU),
    ],
    ids=["default-wheels", "other-builds", "gpus-hidden"],
)
def test_what_computes_rightly_passes(install, examine, machine, torch_cuda, fbgemm, output):
    install(torch_cuda, fbgemm)
    assert examine(machine, (None, output))[::2] == (0, "")


@pytest.mark.parametrize(
    ("machine", "probe", "problem"),
    [
        (node(H100), (NO_KERNEL, ON_CPU), "no kernel image"),
        (node(H100), (None, ON_CPU), "torch cannot use it"),
        (node(None)._replace(driver_error="CUDA error 802"), (None, ON_CPU), "CUDA error 802"),
    ],
)
def test_the_same_wheel_is_not_installed_again(install, examine, machine, probe, problem):
    install("13.0", CUDA_BUILD)
    code, output, pip = examine(machine, probe)
    assert (code, problem in output, pip) == (1, True, "")


def test_an_older_set_suits_an_older_driver_and_skips_the_yanked_wheel(install, examine):
    install("12.8", None, torch="2.9.1")
    assert "install torch==2.9.1 fbgemm-gpu==1.4.0 " in examine(node(H100, cuda=(12, 4)))[2]


DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int gpu) { strcpy(name, gpu ? "T4" : "A10"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 8 - device : attribute == 76 ? 6 - device : -1;
    return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it takes a C compiler")
def test_the_machine_is_read_from_the_drivers_library(tmp_path, monkeypatch):
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    monkeypatch.setattr("recpatch.install.machine.has_nvidia_driver", lambda: True)
    assert this_machine()[1:] == (True, (12, 4), (A10, T4), None)
