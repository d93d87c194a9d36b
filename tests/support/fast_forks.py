"""Make a forked rank cheap.

A fork shares its parent's memory until it writes to it, and Python writes to every object that it
so much as looks at. Whatever walks over all of torch's objects therefore has the kernel copy some
hundred megabytes, which takes longer than most tests do.
"""

import ctypes
import gc
import pkgutil
import sys
from contextlib import suppress
from importlib import import_module
from itertools import islice

import recpatch
from recpatch.patches import _sites

# torch imports these on first use, which would be once in every fork. Not every release has all.
_LAZY_TORCH_MODULES = [
    "torch._dynamo",
    "torch._subclasses.schema_check_mode",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
]
# These run the command, or load large libraries that few tests need.
_NOT_PRELOADED = ("__main__", "charts", "onnx_export", "serving")
_PACKAGES_THAT_USE_TORCHREC = ("torchrec", "fbgemm_gpu", "recpatch", "tests", "examples")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class _ModulesThatUseTorchRec:
    """Stands in for `sys` where a patch looks for copies of a TorchRec function in every module.

    It leaves out the thousands of modules of torch, SciPy and the like that the parent has loaded.
    """

    def __init__(self):
        self._count_at_start = len(sys.modules)
        self._at_start = {
            name: module
            for name, module in list(sys.modules.items())
            if name.startswith(_PACKAGES_THAT_USE_TORCHREC)
        }

    @property
    def modules(self):
        count_since = max(0, len(sys.modules) - self._count_at_start)
        return self._at_start | dict(islice(reversed(sys.modules.items()), count_since))


def prepare_parent():
    _sites.sys = _ModulesThatUseTorchRec()


def prepare_child():
    # The collector must not visit the parent's objects.
    gc.freeze()
    # glibc would hand each step's tensors back to the kernel, and fault them in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def search_every_module():
    """Let the patches of this process look through all modules, as they do outside the tests."""
    _sites.sys = sys


def _preload_modules():
    for name in _LAZY_TORCH_MODULES:
        with suppress(ImportError):
            import_module(name)
    for module in pkgutil.walk_packages(recpatch.__path__, "recpatch."):
        if set(module.name.split(".")).isdisjoint(_NOT_PRELOADED):
            import_module(module.name)


_preload_modules()
