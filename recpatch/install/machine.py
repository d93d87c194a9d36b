"""Ask NVIDIA's driver what this machine has. As a script, this file prints the answer."""

import ctypes
import json
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_DRIVER_LIBRARY = "libcuda.so.1"
_DRIVER_TIMEOUT_S = 60
# Constants of cuda.h.
_NO_DEVICE = 100
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


class Gpu(NamedTuple):
    """A card's name and its compute capability."""

    name: str
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.major}{self.minor})"


class Machine(NamedTuple):
    """What decides which builds can run here.

    Attributes:
        processor: Such as "x86_64".
        has_driver: Whether NVIDIA's driver is installed.
        cuda: The newest CUDA that the driver supports, such as (12, 4), if it tells.
        gpus: Those that CUDA_VISIBLE_DEVICES leaves to this process.
        driver_error: Why the driver does not work, on a machine that has GPUs.
    """

    processor: str = "x86_64"
    has_driver: bool = False
    cuda: tuple[int, int] | None = None
    gpus: tuple[Gpu, ...] = ()
    driver_error: str | None = None


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def this_machine() -> Machine:
    """Ask in another process: a driver may hang, and once started it does not survive a fork."""
    machine = Machine(platform.machine(), has_nvidia_driver())
    if not machine.has_driver:
        return machine
    try:
        command = [sys.executable, "-I", "-S", __file__]
        answer = subprocess.check_output(command, timeout=_DRIVER_TIMEOUT_S)
    except subprocess.SubprocessError:
        return machine._replace(driver_error="it hangs or crashes")
    version, status, gpus = json.loads(answer)
    # A login node may have the driver's library and nothing for it to drive.
    fails = status not in (0, _NO_DEVICE) and any(Path("/dev").glob("nvidia[0-9]*"))
    return machine._replace(
        cuda=(version // 1000, version % 1000 // 10) if version else None,
        gpus=tuple(Gpu(*gpu) for gpu in gpus),
        driver_error=f"CUDA error {status}" if fails else None,
    )


def _ask_driver() -> tuple[int, int, list[Gpu]]:
    driver = ctypes.CDLL(_DRIVER_LIBRARY)

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(value), *arguments)
        return value.value

    status = driver.cuInit(0)
    gpus = []
    for index in range(0 if status else number("cuDeviceGetCount")):
        device = number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(Gpu(name.value.decode(errors="replace"), major, minor))
    return number("cuDriverGetVersion"), status, gpus


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
