"""Make a forked rank cheap.

A fork shares its parent's memory until it writes to it, and Python writes to every object that it
so much as looks at. Whatever walks over all of torch's objects therefore has the kernel copy some
hundred megabytes, which takes longer than most tests do.
"""

import ctypes
import gc
import os
import pkgutil
import sys
import warnings
from contextlib import chdir, contextmanager, suppress
from importlib import import_module
from itertools import islice
from unittest import mock

import pytest
import torch

import recpatch
from tests.support import seams

# These are imported on first use, which would be once in every fork. Not every release has all.
_LAZY_TORCH_MODULES = [
    "torch._dynamo",
    "torch._inductor.config",
    "torch._subclasses.schema_check_mode",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
    "torch.utils.tensorboard",
]
_PACKAGES_WITH_COPIES = (
    *("torchrec", "fbgemm_gpu", "recpatch", "tests", "examples"),
    *("torch.nn", "torch.quantization", "torch.ao.quantization"),
)
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

# The trainer applies the patches anyway, so its tests need not start on stock TorchRec.
patches_may_stay = False
_changes, _until_the_fork_ends = pytest.MonkeyPatch(), pytest.MonkeyPatch()
# On a rank, sets an attribute until the function that `on_ranks` called has returned.
patch_for_this_call = _changes.setattr


class _ModulesWithHookedFunctions:
    """Stands in for `sys` where a patch looks for copies of a TorchRec function in every module.

    Of the thousands of modules that the parent has loaded, it keeps the few that hold a copy.
    """

    def __init__(self):
        self.count_at_start = len(sys.modules)
        targets = [target.split(":") for target in seams.hooked_functions()]
        hooked = {id(getattr(sys.modules.get(module), name, self)) for module, name in targets}
        self._at_start = {
            name: module
            for name, module in list(sys.modules.items())
            if name.startswith(_PACKAGES_WITH_COPIES)
            and not hooked.isdisjoint(map(id, vars(module).values()))
        }

    @property
    def modules(self):
        count_since = max(0, len(sys.modules) - self.count_at_start)
        return self._at_start | dict(islice(reversed(sys.modules.items()), count_since))


def prepare_parent():
    if getattr(pkgutil.resolve_name(seams.SYS_OF_PATCHES), "count_at_start", 0) != len(sys.modules):
        _let_patches_search(_ModulesWithHookedFunctions())


def _let_patches_search(stand_in):
    module, _, name = seams.SYS_OF_PATCHES.rpartition(".")
    setattr(import_module(module), name, stand_in)


def prepare_child():
    # The collector must not visit the parent's objects.
    gc.freeze()
    # With frozen objects every search is a full one. Each call would count them to find that out.
    _until_the_fork_ends.setattr(seams.CALLS_PER_FULL_SEARCH, 1)
    # glibc would hand each step's tensors back to the kernel, and fault them in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def collect_garbage_as_outside_the_tests():
    _until_the_fork_ends.undo()


@contextmanager
def restoring_process():
    """Undo what a test's function usually changes, so that the next one starts as in a new fork."""
    with (
        chdir("."),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", list(sys.path)),
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
    ):
        yield
    _changes.undo()
    if comm_ops := sys.modules.get("torchrec.distributed.comm_ops"):
        comm_ops.set_gradient_division(True)
    seams.reset_patches(patches_may_stay)
    # The patches keep weak references to pipelines and tables.
    gc.collect()
    gc.freeze()  # What is left stays, as a library's caches do, and would slow each search.


def search_every_module():
    """Let the patches of this process look through all modules, as they do outside the tests."""
    _let_patches_search(sys)


def _preload_modules():
    for name in _LAZY_TORCH_MODULES:
        with suppress(ImportError):
            import_module(name)
    for module in pkgutil.walk_packages(recpatch.__path__, "recpatch."):
        if set(module.name.split(".")).isdisjoint(seams.NOT_PRELOADED):
            import_module(module.name)
    # This leaves the signatures of the hooks and their targets in a cache.
    recpatch.patches.apply()
    seams.reset_patches()


_preload_modules()
