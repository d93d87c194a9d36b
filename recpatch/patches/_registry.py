"""Which patches there are, which the user wants, and which are in force."""

import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal

from recpatch.errors import UserError, suggest
from recpatch.install.matched_sets import release
from recpatch.install.require import require
from recpatch.patches._record import NEWEST, OLDEST, Hook, Patch, warn_once
from recpatch.patches._sites import Site
from recpatch.utils.formatting import format_table

State = Literal["applied", "not applied", "not needed", "opt-in", "cannot apply"]


@dataclass(frozen=True)
class PatchStatus:
    state: State
    reason: str


class StatusReport(dict[str, PatchStatus]):
    """Each patch's status by name. Prints as a table."""

    def __repr__(self) -> str:
        rows = ([name, found.state, found.reason] for name, found in self.items())
        return format_table(["patch", "state", "why"], rows)


@dataclass
class _Choices:
    mode: Literal["untouched", "on", "reverted"] = "untouched"
    skipped: set[str] = field(default_factory=set)
    enabled: set[str] = field(default_factory=set)


_choices = _Choices()
_sites: dict[str, Site] = {}


def apply(*, skip: Iterable[str] = (), enable: Iterable[str] = ()) -> StatusReport:
    """Put the default patches in force, less those in `skip`, plus the opt-in ones in `enable`.

    Earlier choices stand, but a call without arguments brings skipped patches back.
    Call it before you plan or build a model.
    """
    skipped, enabled = _known(skip), _known(enable)
    if skipped & enabled:
        raise UserError(f"patch {min(skipped & enabled)!r} is both skipped and enabled")
    _choices.skipped = (_choices.skipped - enabled) | skipped if skipped or enabled else set()
    _choices.enabled = (_choices.enabled - skipped) | enabled
    _choices.mode = "on"
    return _enforce()


def revert() -> None:
    """Restore stock TorchRec, and keep it so until `apply` is called."""
    _choices.mode, _choices.skipped, _choices.enabled = "reverted", set(), set()
    _enforce()


def status() -> StatusReport:
    """Each patch's `state` and the `reason` for it. Changes nothing."""
    report = StatusReport()
    for name in catalogue():
        report[name] = _obstacle(name) or _in_force(name)
    return report


def apply_unless_reverted() -> None:
    if _choices.mode != "reverted":
        _choices.mode = "on"
        _enforce()


@contextmanager
def opted_in(names: Iterable[str]) -> Iterator[None]:
    """Enable opt-in patches for a while. What the user skipped or reverted stays off."""
    before = _choices.enabled
    _choices.enabled = before | _known(names)
    try:
        apply_unless_reverted()
        yield
    finally:
        _choices.enabled = before
        _enforce()


def is_in_force(name: str) -> bool:
    return _obstacle(name) is None


@cache
def catalogue() -> dict[str, Patch]:
    require("torchrec")
    files = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = sorted(file.name for file in files if not (file.ispkg or file.name.startswith("_")))
    return {name: import_module(f"{__package__}.{name}").PATCH for name in names}


def torchrec_version() -> str:
    return getattr(import_module("torchrec"), "__version__", None) or metadata.version("torchrec")


def _known(names: Iterable[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    for name in sorted(chosen - set(catalogue())):
        raise UserError(f"there is no patch {name!r}; {suggest(name, catalogue())}")
    return chosen


def _enforce() -> StatusReport:
    hooks = [hook for name in catalogue() if is_in_force(name) for hook in _hooks(name)]
    hooks.sort(key=lambda hook: hook.layer)
    for target, site in list(_sites.items()):
        site.install([hook.wrapper for hook in hooks if hook.target == target])
        if site.is_stock:
            del _sites[target]  # Other code may change the target before we next need it.

    report = status()
    if _choices.mode == "on":
        if release(torchrec_version()) > NEWEST:
            warn_once(f"{_untested()}: hold your model against the unsharded one (recpatch.verify)")
        for name, found in report.items():
            if found.state == "cannot apply":
                warn_once(f"recpatch cannot apply {name}, so its fault may remain: {found.reason}")
    return report


def _hooks(name: str) -> list[Hook]:
    installed = release(torchrec_version())
    return [hook for hook in catalogue()[name].hooks if hook.since <= installed]


def _obstacle(name: str) -> PatchStatus | None:
    """Why the hooks of a patch are not to be installed, or None if they are."""
    patch, version = catalogue()[name], torchrec_version()
    installed = release(version)
    if OLDEST <= installed < patch.since or (patch.fixed_in and installed >= patch.fixed_in):
        return PatchStatus("not needed", f"TorchRec {version} does not have the fault")
    if name in _choices.skipped:
        return PatchStatus("not applied", "skipped by name")
    if patch.opt_in and name not in _choices.enabled:
        return PatchStatus("opt-in", patch.opt_in)
    if _choices.mode != "on":
        reverted = _choices.mode == "reverted"
        return PatchStatus("not applied", "reverted" if reverted else "apply() has not run")
    if installed < OLDEST:
        return PatchStatus("cannot apply", f"TorchRec {version} is older than any supported")
    if patch.requires and not is_in_force(patch.requires):
        return PatchStatus("cannot apply", f"it builds on {patch.requires}, which is off")
    for hook in _hooks(name):
        try:
            if hook.target not in _sites:
                _sites[hook.target] = Site(hook.target)
        except (AttributeError, ImportError):
            return PatchStatus("cannot apply", f"{hook.target} is gone")
        if change := _sites[hook.target].mismatch(hook.wrapper):
            return PatchStatus("cannot apply", change)
    return None


def _in_force(name: str) -> PatchStatus:
    for hook in _hooks(name):
        if cause := _sites[hook.target].hidden_by():
            return PatchStatus("cannot apply", cause)
    if release(torchrec_version()) > NEWEST:
        return PatchStatus("applied", _untested())
    return PatchStatus("applied", f"TorchRec {torchrec_version()} has the fault")


def _untested() -> str:
    newest = ".".join(map(str, NEWEST))
    return f"TorchRec {torchrec_version()} is newer than {newest}, the last that recpatch has seen"
