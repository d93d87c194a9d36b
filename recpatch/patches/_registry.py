"""Find the patches, keep the user's choice of them, and install the hooks of those in force."""

import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

from recpatch.console import format_table
from recpatch.errors import UserError, suggest
from recpatch.install.diagnosis import require
from recpatch.install.matched_sets import release
from recpatch.patches._record import (
    BAGS,
    NEWEST,
    OLDEST,
    SEQUENCES,
    Hook,
    Original,
    Patch,
    warn_once,
)
from recpatch.patches._sites import Site, owner_of, rebind_imports

# The folders that hold the patches, in the order of docs/patches.md.
TOPICS = (
    *("pooling", "batches", "lookups", "initial_values", "optimizers"),
    *("pipelines", "sharding", "resharding", "zch", "quantized"),
)

State = Literal["applied", "not applied", "not needed", "cannot apply"]


@dataclass(frozen=True)
class PatchStatus:
    """Whether one patch is in force.

    Attributes:
        state: "applied"; "not applied" if it was skipped or reverted, or nothing has applied it
            yet; "not needed" on a TorchRec without the fault; or "cannot apply", in which
            case the fault may remain.
        reason: Why it is in that state.
    """

    state: State
    reason: str


class StatusReport(dict[str, PatchStatus]):
    """Each patch's `PatchStatus` by name. It prints as a table."""

    def __repr__(self) -> str:
        rows = ([name, entry.state, entry.reason] for name, entry in self.items())
        return format_table(["patch", "state", "why"], rows)


class Gap(NamedTuple):
    """Why a patch does not reach the instances of a class.

    Attributes:
        patch: The patch's name.
        reason: What stands in its way.
        affected: The class.
        base: TorchRec's class, which is `affected` or one of its bases.
        concerns: The patch's own, narrower test of an instance.
    """

    patch: str
    reason: str
    affected: type
    base: type
    concerns: Callable[[Any], bool]


class GapWatch:
    """Speaks up about a patch that cannot apply, once the program builds what it patches.

    It wraps the constructors of the affected classes, outside any patch's hooks.
    """

    def __init__(self) -> None:
        self._gaps: list[Gap] = []
        self._sites: list[Site] = []

    def start(self, gaps: list[Gap], told: set[str]) -> None:
        """Watch for `gaps`. `told` has the patches that were named before, and gains the others."""
        self._gaps, self._told = gaps, told
        for base in dict.fromkeys(gap.base for gap in gaps):
            self._sites.append(Site(f"{base.__module__}:{base.__name__}.__init__"))
            self._sites[-1].install([self._construct])

    def stop(self) -> None:
        while self._sites:
            self._sites.pop().install([])

    def _construct(self, original: Original, instance: Any, *args: Any, **kwargs: Any) -> None:
        original(instance, *args, **kwargs)
        gaps = [
            gap
            for gap in self._gaps
            if gap.patch not in self._told
            and isinstance(instance, gap.affected)
            and gap.concerns(instance)
        ]
        if not gaps:
            return
        names = sorted({gap.patch for gap in gaps})
        self._told.update(names)
        reasons = "; ".join(dict.fromkeys(gap.reason for gap in gaps))
        warn_once(
            f"recpatch cannot apply {', '.join(names)} to this {type(instance).__name__}: "
            f"{reasons}. Check the model with recpatch.verify; if it agrees, call "
            f"recpatch.patches.apply(skip={names})"
        )


@dataclass
class _Choices:
    mode: Literal["untouched", "on", "reverted"] = "untouched"
    skipped: set[str] = field(default_factory=set)
    # The patches that cannot apply, and that the user was told of.
    told: set[str] = field(default_factory=set)


_choices = _Choices()
# By target.
_sites: dict[str, Site] = {}
_watch = GapWatch()


def apply(*, skip: Iterable[str] = (), enable: Iterable[str] = ()) -> StatusReport:
    """Apply the patches to TorchRec. Call it on every rank, before planning or sharding.

    Choices add up over several calls, but a call without arguments brings the skipped patches
    back. A patch that cannot be applied gives one `PatchWarning`, when the program builds
    something that it patches.

    Args:
        skip: The names of patches to leave out.
        enable: The names of skipped patches to bring back.

    Returns:
        Each patch's status, as from `status`.

    Raises:
        UserError: If a name is unknown or is in both lists, or if TorchRec cannot be imported.
    """
    skipped = _checked_names(skip)
    enabled = _checked_names(enable)
    if skipped & enabled:
        raise UserError(f"patch {min(skipped & enabled)!r} is both skipped and enabled")
    if skipped or enabled:
        _choices.skipped = (_choices.skipped - enabled) | skipped
    else:
        _choices.skipped = set()
    _choices.mode = "on"
    return _install_hooks()


def revert() -> None:
    """Restore stock TorchRec, and forget which patches were skipped.

    The patches stay off, even for `recpatch.DistributedModelParallel`, until `apply` is called.

    Raises:
        UserError: If TorchRec cannot be imported.
    """
    _choices.mode = "reverted"
    _choices.skipped = set()
    _install_hooks()


def status() -> StatusReport:
    """Report which patches are in force, without changing anything.

    Returns:
        A dict from each patch's name to its `state` and the `reason` for it. It prints as a table.

    Raises:
        UserError: If TorchRec cannot be imported.
    """
    report = StatusReport()
    for name in catalogue():
        report[name] = _why_not_installed(name) or _installed_status(name)
    return report


def apply_unless_reverted() -> None:
    """Apply the patches with the user's choices so far, unless the user has called `revert`."""
    if _choices.mode != "reverted":
        _choices.mode = "on"
        _install_hooks()


def is_in_force(name: str) -> bool:
    """Return whether the hooks of the named patch are installed."""
    return _why_not_installed(name) is None


@cache
def catalogue() -> dict[str, Patch]:
    """Import TorchRec and every patch, and return the patches' records, sorted by name."""
    patches = {name: patch for topic in TOPICS for name, patch in patches_of(topic).items()}
    return dict(sorted(patches.items()))


def patches_of(topic: str) -> dict[str, Patch]:
    """Return the records in a topic's folder by name, in the order in which they stand there."""
    require("torchrec")
    folder = import_module(f"{__package__}.{topic}")
    return {
        name.lower(): value
        for file in pkgutil.iter_modules(folder.__path__)
        if not file.name.startswith("_")
        for name, value in vars(import_module(f"{folder.__name__}.{file.name}")).items()
        if isinstance(value, Patch)
    }


def torchrec_version() -> str:
    import torchrec

    return getattr(torchrec, "__version__", None) or metadata.version("torchrec")


def _checked_names(names: Iterable[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    unknown = chosen - set(catalogue())
    if unknown:
        name = min(unknown)
        raise UserError(f"there is no patch {name!r}; {suggest(name, catalogue())}")
    return chosen


def _install_hooks() -> StatusReport:
    """Make the hooks on TorchRec match the user's choices."""
    _watch.stop()
    why_not = {name: _why_not_installed(name) for name in catalogue()}
    hooks = [hook for name in catalogue() if not why_not[name] for hook in _hooks(name)]
    wrappers = defaultdict(list)
    for hook in sorted(dict.fromkeys(hooks), key=lambda hook: hook.stage):  # Patches may share one.
        wrappers[hook.target].append(hook.wrapper)
    rebind_imports([new for at, site in _sites.items() for new in site.install(wrappers[at])])
    for target, site in list(_sites.items()):
        if not site.is_installed:
            del _sites[target]  # Other code may change the target before it is next needed.

    report = StatusReport({name: why or _installed_status(name) for name, why in why_not.items()})
    if _choices.mode == "on":
        if note := _untested_version_note():
            warn_once(f"{note}: compare your model with the unsharded one (recpatch.verify)")
        lacking = [name for name, entry in report.items() if entry.state == "cannot apply"]
        _watch.start([gap for name in lacking for gap in _gaps(name)], _choices.told)
    return report


def _gaps(name: str) -> Iterator[Gap]:
    """Yield the classes that a patch which cannot apply should have reached."""
    concerns = catalogue()[name].concerns
    whole = _why_not_installed(name)
    for reason, affected, base in [(whole.reason, None, object)] if whole else _bypasses(name):
        if isinstance(affected, type):
            yield Gap(name, reason, affected, base, concerns)
            continue
        # A patch of functions alone is for any sharded collection.
        classes = _classes(hook.target for hook in _hooks(name))
        for each in classes or _classes([f"{BAGS}.__init__", f"{SEQUENCES}.__init__"]):
            yield Gap(name, reason, each, each, concerns)


def _classes(targets: Iterable[str]) -> list[type]:
    owners = []
    for target in targets:
        with suppress(AttributeError, ImportError):
            owners.append(owner_of(target))
    return [owner for owner in dict.fromkeys(owners) if isinstance(owner, type)]


def _bypasses(name: str) -> list[tuple[str, Any, Any]]:
    """Return what hides an installed patch, each with what it hits and with the hook's owner."""
    return [
        (reason, affected, site.owner)
        for hook in _hooks(name)
        for site in [_sites[hook.target]]
        for reason, affected in site.bypasses(hook.torchrec_overrides, hook.any_overrides)
    ]


def _hooks(name: str) -> list[Hook]:
    """Return those of a patch's hooks whose targets the installed TorchRec should have."""
    installed = release(torchrec_version())
    return [
        hook
        for hook in catalogue()[name].hooks
        if hook.since <= installed
        and (not hook.if_imported or hook.target.partition(":")[0] in sys.modules)
    ]


def _why_not_installed(name: str) -> PatchStatus | None:
    """Return the status of a patch whose hooks are not to be installed, and otherwise None."""
    patch = catalogue()[name]
    version = torchrec_version()
    installed = release(version)
    if OLDEST <= installed < patch.since:
        return PatchStatus("not needed", f"TorchRec {version} does not have the fault")
    if name in _choices.skipped:
        return PatchStatus("not applied", "skipped by name")
    if _choices.mode == "reverted":
        return PatchStatus("not applied", "reverted")
    if _choices.mode == "untouched":
        return PatchStatus("not applied", "apply() has not run")
    if installed < OLDEST:
        return PatchStatus("cannot apply", f"TorchRec {version} is older than any supported")
    if patch.package and not _is_installed(patch.package):
        return PatchStatus("not applied", f"it needs `pip install {patch.package}`")
    if patch.requires and (required := _why_not_installed(patch.requires)):
        state: State = "cannot apply" if required.state == "cannot apply" else "not applied"
        return PatchStatus(state, f"it builds on {patch.requires}, which is off")
    for hook in _hooks(name):
        if problem := _target_problem(hook):
            return PatchStatus("cannot apply", problem)
    return None


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _target_problem(hook: Hook) -> str | None:
    """Look the hook's target up, keep its `Site`, and say so if it is gone or has changed."""
    if hook.target not in _sites:
        try:
            _sites[hook.target] = Site(hook.target)
        except (AttributeError, ImportError):
            return f"{hook.target} is gone"
    return _sites[hook.target].signature_mismatch(hook.wrapper)


def _installed_status(name: str) -> PatchStatus:
    for reason, _, _ in _bypasses(name):
        return PatchStatus("cannot apply", reason)
    reason = _untested_version_note() or f"TorchRec {torchrec_version()} has the fault"
    return PatchStatus("applied", reason)


def _untested_version_note() -> str | None:
    version = torchrec_version()
    if release(version) <= NEWEST:
        return None
    newest = ".".join(map(str, NEWEST))
    return f"TorchRec {version} is newer than {newest}, the last that recpatch is tested on"
