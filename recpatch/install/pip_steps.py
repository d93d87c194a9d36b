"""The pip commands that install a matched set."""

import subprocess
import sys
from collections.abc import Sequence

from recpatch.install.builds import CPU_FBGEMM, CUDA_FBGEMM, installed_version
from recpatch.install.matched_sets import TORCHREC_REQUIREMENTS, MatchedSet, release

# Versions whose CUDA build was withdrawn, and what stands in for it.
_YANKED_CUDA_FBGEMM = {"1.4.2": "1.4.0"}


def pip_steps(target: MatchedSet, cuda: bool, broken: Sequence[str] = ()) -> list[list[str]]:
    """Return the arguments of each pip call that installs a matched set, in order.

    Args:
        target: The versions to install.
        cuda: Whether to install the CUDA build of FBGEMM rather than the CPU build.
        broken: Packages to uninstall first, even if their version is right.
    """
    fbgemm = CUDA_FBGEMM if cuda else CPU_FBGEMM
    other_fbgemm = CPU_FBGEMM if cuda else CUDA_FBGEMM

    unwanted = list(broken)
    if installed_version(other_fbgemm):
        # Both builds install into one folder, so removing one breaks the other.
        unwanted = [other_fbgemm, fbgemm, *broken]
    to_uninstall = [package for package in dict.fromkeys(unwanted) if installed_version(package)]

    version = _YANKED_CUDA_FBGEMM.get(target.fbgemm, target.fbgemm) if cuda else target.fbgemm
    to_install = [f"torch=={target.torch}", f"{fbgemm}=={version}", *TORCHREC_REQUIREMENTS]
    if release(target.torchrec) < (1, 8):
        to_install.append("iopath")

    steps = []
    if to_uninstall:
        steps.append(["uninstall", "--yes", *to_uninstall])
    steps.append(["install", *to_install])
    steps.append(["install", "--no-deps", f"torchrec=={target.torchrec}"])
    return steps


def run_pip(steps: list[list[str]]) -> int:
    """Run the pip calls in this interpreter's environment, and stop at the first that fails.

    Returns:
        The exit code of the call that failed, or 0.
    """
    for step in steps:
        exit_code = subprocess.call([sys.executable, "-m", "pip", *step])
        if exit_code != 0:
            return exit_code
    return 0
