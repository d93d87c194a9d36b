"""What is wrong with the installed torch, TorchRec and FBGEMM, found without importing them."""

import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

from recpatch.install.matched_sets import MATCHED_SETS, PINNED, MatchedSet, release
from recpatch.install.pip_steps import (
    CPU_FBGEMM,
    CUDA_FBGEMM,
    has_nvidia_driver,
    installed_version,
    pip_steps,
)

PACKAGES = ("torch", "torchrec", CUDA_FBGEMM, CPU_FBGEMM)
_MARK = "recpatch-patches:"
_PROBE = f"""
import torchrec
from recpatch import patches
print({_MARK!r}, patches.apply(), sep="")
"""


@dataclass(frozen=True)
class Diagnosis:
    problems: list[str]
    # The arguments of the pip calls that mend them.
    remedy: list[list[str]]
    patches: str = ""


def diagnose() -> Diagnosis:
    problems, patches, broken = version_problems(), "", []
    if not problems:
        failure, patches = _try_import(_PROBE)
        if failure:
            torch_failure, _ = _try_import("import torch")
            culprit = "torch" if torch_failure else "TorchRec"
            problems = [f"{culprit} does not import: {torch_failure or failure}"]
            broken = ["torch"] if torch_failure else [CUDA_FBGEMM, CPU_FBGEMM, "torchrec"]
    if not problems:
        return Diagnosis([], [], patches)

    torch, wanted = installed_version("torch"), matched_set()
    if torch and wanted:
        wanted = wanted._replace(torch=torch.split("+")[0])
    elif torch:
        problems.append(f"no known TorchRec fits torch {torch}, so the remedy replaces torch")
    # A torch that is about to be installed is PyPI's, which is a CUDA build.
    cuda = has_nvidia_driver() and not (wanted and _torch_lacks_cuda())
    return Diagnosis(problems, pip_steps(wanted or PINNED, cuda, broken))


def matched_set() -> MatchedSet | None:
    """The set of the installed torch."""
    torch = release(installed_version("torch") or "")
    return next((known for known in MATCHED_SETS if release(known.torch) == torch), None)


def version_problems() -> list[str]:
    torch, torchrec, cuda, cpu = map(installed_version, PACKAGES)
    fbgemm = cuda or cpu or installed_version("fbgemm-gpu-nightly")
    present = {"torch": torch, "torchrec": torchrec, "fbgemm": fbgemm}
    problems = [f"{name} is not installed" for name, version in present.items() if not version]
    problems += mismatches()
    if cuda and cpu:
        problems.append(f"{CUDA_FBGEMM} and {CPU_FBGEMM} are both installed, over each other")
    elif cuda and "+cpu" not in cuda and not has_nvidia_driver():
        problems.append(f"{CUDA_FBGEMM} is the CUDA build, and this machine has no NVIDIA driver")
    elif cuda and "+cpu" not in cuda and _torch_lacks_cuda():
        problems.append(f"{CUDA_FBGEMM} is the CUDA build, and torch is a CPU build")
    return problems


def mismatches() -> list[str]:
    """Only among known releases: a nightly or a source build gets the benefit of the doubt."""
    torch, wanted = installed_version("torch"), matched_set()
    found = []
    for package, field in (
        ("torchrec", "torchrec"),
        (CUDA_FBGEMM, "fbgemm"),
        (CPU_FBGEMM, "fbgemm"),
    ):
        version = installed_version(package)
        own = [
            s for s in MATCHED_SETS if version and release(getattr(s, field)) == release(version)
        ]
        is_old = version is not None and release(version) < release(MATCHED_SETS[0].torchrec)
        if torch and own and wanted not in own:
            needed = ".".join(map(str, release(own[0].torch)))
            found.append(f"{package} {version} goes with torch {needed}, not with torch {torch}")
        elif is_old:
            found.append(f"{package} {version} is older than any that recpatch supports")
    return found


def _torch_lacks_cuda() -> bool:
    try:
        facts = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    except (metadata.PackageNotFoundError, OSError):
        return False
    return any(line.startswith("cuda") and line.endswith("= None") for line in facts.splitlines())


def _try_import(code: str) -> tuple[str | None, str]:
    """The failure or the patches. In a process of its own, since a bad pair can crash it."""
    probe = f"import sys; sys.path[:] = {sys.path!r}\n{code}"
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if done.returncode < 0:
        return f"it crashes with signal {-done.returncode}", ""
    if done.returncode:
        return (done.stderr.strip().splitlines() or ["no message"])[-1], ""
    return None, done.stdout.partition(_MARK)[2].rstrip()
