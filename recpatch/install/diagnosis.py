"""Find what is wrong with the installed torch, TorchRec and FBGEMM.

They are never imported into this process, because a mismatched set can crash it.
"""

import subprocess
import sys
from collections.abc import Sequence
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
# The field of MatchedSet that gives the version of each package that must match torch.
_VERSION_FIELDS = {"torchrec": "torchrec", CUDA_FBGEMM: "fbgemm", CPU_FBGEMM: "fbgemm"}

# Separates the table of patches from whatever the imports print.
_PATCHES_MARKER = "recpatch-patches:"
_APPLY_PATCHES_SCRIPT = f"""
import torchrec
from recpatch import patches
print({_PATCHES_MARKER!r}, patches.apply(), sep="")
"""


@dataclass(frozen=True)
class Diagnosis:
    """The state of the installation.

    Attributes:
        problems: One sentence for each problem. It is empty if the installation works.
        remedy: The arguments of each pip call that fixes the problems, in order.
        patches: The table of patches and their status, if the installation works.
    """

    problems: list[str]
    remedy: list[list[str]]
    patches: str = ""


def diagnose() -> Diagnosis:
    """Check the installed versions, and then that TorchRec imports and can be patched."""
    problems = version_problems()
    if problems:
        return _with_remedy(problems)

    torchrec_error, output = _run_in_subprocess(_APPLY_PATCHES_SCRIPT)
    if torchrec_error is None:
        patches = output.partition(_PATCHES_MARKER)[2].rstrip()
        return Diagnosis(problems=[], remedy=[], patches=patches)

    torch_error, _ = _run_in_subprocess("import torch")
    if torch_error is not None:
        return _with_remedy([f"torch does not import: {torch_error}"], broken=["torch"])
    return _with_remedy(
        [f"TorchRec does not import: {torchrec_error}"],
        broken=[CUDA_FBGEMM, CPU_FBGEMM, "torchrec"],
    )


def version_problems() -> list[str]:
    """Describe the packages that are missing, mismatched, or the wrong build for this machine."""
    cuda_fbgemm = installed_version(CUDA_FBGEMM)
    cpu_fbgemm = installed_version(CPU_FBGEMM)
    versions = {
        "torch": installed_version("torch"),
        "torchrec": installed_version("torchrec"),
        "fbgemm": cuda_fbgemm or cpu_fbgemm or installed_version("fbgemm-gpu-nightly"),
    }
    problems = [f"{name} is not installed" for name, version in versions.items() if not version]
    problems += version_mismatches()

    if cuda_fbgemm and cpu_fbgemm:
        problems.append(
            f"{CUDA_FBGEMM} and {CPU_FBGEMM} are both installed, and overwrite each other's files"
        )
    elif cuda_fbgemm and "+cpu" not in cuda_fbgemm:
        if not has_nvidia_driver():
            problems.append(
                f"{CUDA_FBGEMM} is the CUDA build, and this machine has no NVIDIA driver"
            )
        elif _torch_is_cpu_build():
            problems.append(f"{CUDA_FBGEMM} is the CUDA build, and torch is a CPU build")
    return problems


def version_mismatches() -> list[str]:
    """Describe the packages that are too old, or that belong to another release of torch.

    A version that is in no matched set, such as a nightly or a source build, is accepted.
    """
    torch_version = installed_version("torch")
    set_of_torch = _set_of_installed_torch()
    problems = []
    for package, field in _VERSION_FIELDS.items():
        version = installed_version(package)
        if version is None:
            continue
        sets_of_package = [
            matched
            for matched in MATCHED_SETS
            if release(getattr(matched, field)) == release(version)
        ]
        if torch_version and sets_of_package and set_of_torch not in sets_of_package:
            needed = ".".join(map(str, release(sets_of_package[0].torch)))
            problems.append(
                f"{package} {version} goes with torch {needed}, not with torch {torch_version}"
            )
        elif release(version) < release(MATCHED_SETS[0].torchrec):
            problems.append(f"{package} {version} is older than any that recpatch supports")
    return problems


def _with_remedy(problems: list[str], broken: Sequence[str] = ()) -> Diagnosis:
    """Add the pip calls that fix `problems`. They keep the installed torch if a set has it."""
    torch_version = installed_version("torch")
    set_of_torch = _set_of_installed_torch()
    if torch_version and set_of_torch:
        target = set_of_torch._replace(torch=torch_version.split("+")[0])
        cuda = has_nvidia_driver() and not _torch_is_cpu_build()
        return Diagnosis(problems, pip_steps(target, cuda, broken))

    if torch_version:
        notice = f"no known TorchRec fits torch {torch_version}, so the remedy replaces torch"
        problems = [*problems, notice]
    # pip will install PyPI's torch, which is a CUDA build, so only the driver matters.
    return Diagnosis(problems, pip_steps(PINNED, has_nvidia_driver(), broken))


def _set_of_installed_torch() -> MatchedSet | None:
    torch_release = release(installed_version("torch") or "")
    for matched in MATCHED_SETS:
        if release(matched.torch) == torch_release:
            return matched
    return None


def _torch_is_cpu_build() -> bool:
    try:
        source = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    except (metadata.PackageNotFoundError, OSError):
        return False
    return any(line.startswith("cuda") and line.endswith("= None") for line in source.splitlines())


def _run_in_subprocess(code: str) -> tuple[str | None, str]:
    """Run Python code with this process's import path.

    Returns:
        Why it failed, or None if it succeeded, and what it printed.
    """
    script = f"import sys; sys.path[:] = {sys.path!r}\n{code}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if process.returncode == 0:
        return None, process.stdout
    if process.returncode < 0:
        return f"it crashes with signal {-process.returncode}", process.stdout
    error_lines = process.stderr.strip().splitlines() or ["no message"]
    return error_lines[-1], process.stdout
