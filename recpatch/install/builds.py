"""Which builds of torch and FBGEMM are installed, read without importing them."""

import re
from importlib import metadata

CUDA_FBGEMM = "fbgemm-gpu"
CPU_FBGEMM = "fbgemm-gpu-cpu"


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def fbgemm_build() -> str | None:
    """Return "cpu", "cuda" or "rocm", or None if no known package holds FBGEMM."""
    if version := installed_version(CUDA_FBGEMM):
        # Not every index gives each build a name of its own.
        info = _read(CUDA_FBGEMM, "fbgemm_gpu/docs/target.default.json.py")
        variant = re.search(r'"variant": *"(cpu|cuda|rocm)"', info)
        variant = variant or re.search(r"\+(cpu|rocm)", version)
        return variant[1] if variant else "cuda"
    return "cpu" if installed_version(CPU_FBGEMM) else None


def torch_is_cpu_build() -> bool:
    source = _read("torch", "torch/version.py")
    return bool(re.search(r"^cuda\b.*= None$", source, re.MULTILINE))


def cuda_of_torch() -> int | None:
    """Return the major version of the CUDA that torch was built for, if it was."""
    found = re.search(r"^cuda\b.*= ['\"](\d+)", _read("torch", "torch/version.py"), re.MULTILINE)
    return int(found[1]) if found else None


def _read(package: str, file: str) -> str:
    try:
        return metadata.distribution(package).locate_file(file).read_text()
    except (metadata.PackageNotFoundError, OSError):
        return ""
