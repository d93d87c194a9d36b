"""The pip commands that put a matched set in place."""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata

from recpatch.install.matched_sets import TORCHREC_REQUIREMENTS, MatchedSet, release

CUDA_FBGEMM, CPU_FBGEMM = "fbgemm-gpu", "fbgemm-gpu-cpu"


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def pip_steps(wanted: MatchedSet, cuda: bool, broken: Sequence[str] = ()) -> list[list[str]]:
    """The arguments of each pip call, in order."""
    fbgemm, other = (CUDA_FBGEMM, CPU_FBGEMM) if cuda else (CPU_FBGEMM, CUDA_FBGEMM)
    steps = []
    # Both builds fill one folder, so removing one leaves the other broken.
    clashing = [other, fbgemm] if installed_version(other) else []
    if doomed := list(filter(installed_version, dict.fromkeys([*clashing, *broken]))):
        steps.append(["uninstall", "--yes", *doomed])
    packages = [f"torch=={wanted.torch}", f"{fbgemm}=={wanted.fbgemm}", *TORCHREC_REQUIREMENTS]
    packages += ["iopath"] if release(wanted.torchrec) < (1, 8) else []
    steps.append(["install", *packages])
    steps.append(["install", "--no-deps", f"torchrec=={wanted.torchrec}"])
    return steps


def run_pip(steps: list[list[str]]) -> int:
    """Run the steps in this interpreter's environment, up to the first that fails."""
    for step in steps:
        if status := subprocess.call([sys.executable, "-m", "pip", *step]):
            return status
    return 0
