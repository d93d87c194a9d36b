"""Whether the installed builds, or those that pip would install, can use a machine's GPUs."""

from recpatch.install.builds import CUDA_FBGEMM, cuda_of_torch, fbgemm_build, torch_is_cpu_build
from recpatch.install.machine import Machine
from recpatch.install.matched_sets import MatchedSet, release

# The first driver for each major version of CUDA. It also runs that version's later minor ones.
_FIRST_DRIVER = {12: 525, 13: 580}


def gpu_problems(machine: Machine) -> list[str]:
    """Describe what keeps the installed builds from the GPUs that this process sees."""
    if machine.driver_error:
        return [f"the NVIDIA driver does not start ({machine.driver_error}); see `nvidia-smi`"]
    if not machine.gpus:
        return []
    problems = []
    if torch_is_cpu_build():
        problems.append("torch is a CPU build, and this machine has a GPU")
    if too_old := _driver_too_old(machine, cuda_of_torch()):
        problems.append(f"the installed torch {too_old}")
    if fbgemm_build() == "cpu":
        problems.append("FBGEMM is the CPU build, and this machine has a GPU")
    return problems


def cuda_of_wheels(matched: MatchedSet) -> int:
    """Return the major version of CUDA in the set's default wheels."""
    return 13 if release(matched.torch) >= (2, 11) else 12


def why_wheel_cannot_work(matched: MatchedSet, machine: Machine) -> str | None:
    """Say why the default CUDA wheel of the set's FBGEMM is not for this machine, and what is."""
    wheel = f"the default wheel of {CUDA_FBGEMM} {matched.fbgemm}"
    other_build = "install torch and FBGEMM from PyTorch's own index, or build FBGEMM from source"
    if machine.processor != "x86_64":
        return f"{wheel} does not exist for {machine.processor}; {other_build}"
    majors = _architectures(matched)
    for gpu in machine.gpus:
        # Code for sm_80 runs on sm_86 and sm_89. That for sm_90a and sm_100a runs on nothing else.
        if gpu.major not in majors or (gpu.major >= 9 and gpu.minor > 0):
            listed = ", ".join(f"sm_{major}0" for major in majors)
            return f"{wheel} is for {listed}, and not for the {gpu}; {other_build}"
    if too_old := _driver_too_old(machine, cuda_of_wheels(matched)):
        return f"{wheel} {too_old}; update the driver, or for an older CUDA {other_build}"
    return None


def _architectures(matched: MatchedSet) -> tuple[int, ...]:
    """The default wheels hold fewer than FBGEMM's release notes list, to keep their size down."""
    if release(matched.fbgemm) >= (1, 4):
        return 8, 9, 10
    return (7, 8, 9) if release(matched.fbgemm) == (1, 1) else (8, 9)


def _driver_too_old(machine: Machine, cuda: int | None) -> str | None:
    if cuda is None or machine.cuda is None or machine.cuda[0] >= cuda:
        return None
    driver = f"driver {_FIRST_DRIVER[cuda]} or later" if cuda in _FIRST_DRIVER else "a newer driver"
    major, minor = machine.cuda
    return f"is for CUDA {cuda} and needs {driver}, and this driver is for CUDA {major}.{minor}"
