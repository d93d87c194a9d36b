"""Recognise a stream of batches again, without keeping an abandoned one alive."""

import gc
import io
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FrameType
from typing import Any

# Unrelated streams may share these, and no batch comes from them.
_NOT_SOURCES = (io.IOBase, itertools.count, itertools.repeat)
# Wrappers are shallow, so the search stops early rather than walk through a data set.
_MOST_OBJECTS = 64


class Sources:
    """An iterator and those that it wraps, as `map(f, inner)` or a generator does."""

    def __init__(self, iterator: Any) -> None:
        self._references = [_reference(source) for source in _find_sources(iterator)]
        self._positions = self._read_positions()

    def starts_with(self, iterator: Any) -> bool:
        """Return whether `iterator` is the outermost one."""
        return self._references[0]() is iterator

    def overlap(self, other: "Sources") -> bool:
        """Return whether both read from one iterator."""
        mine = {id(source) for source in self._alive()}
        return any(id(source) in mine for source in other._alive())

    def are_abandoned(self) -> bool:
        """Return whether the program holds none of them any more."""
        return not self._alive()

    def were_rewound(self) -> bool:
        """Return whether a DataLoader has begun another epoch since the last call of this."""
        before = self._positions
        self._positions = self._read_positions()
        return any(now < before[key] for key, now in self._positions.items() if key in before)

    def _alive(self) -> list[Any]:
        # Outermost first, since letting a wrapper go may free what it wraps.
        sources = (reference() for reference in self._references)
        return [source for source in sources if source is not None]

    def _read_positions(self) -> dict[int, int]:
        """A DataLoader with persistent workers rewinds its one iterator, and this count with it."""
        counts = {id(source): getattr(source, "_num_yielded", None) for source in self._alive()}
        return {key: count for key, count in counts.items() if isinstance(count, int)}


class _CountedReference:
    """Acts as a weak reference to a built-in iterator, which cannot have a real one."""

    def __init__(self, target: Any) -> None:
        self._target = object()
        self._count_if_unshared = sys.getrefcount(self._target)
        self._target = target

    def __call__(self) -> Any:
        if sys.getrefcount(self._target) <= self._count_if_unshared:
            self._target = None
        return self._target


def _reference(target: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(target)
    except TypeError:
        return _CountedReference(target)


def _find_sources(iterator: Any) -> list[Any]:
    found = [iterator]
    seen = {id(iterator)}
    for holder in found:  # It grows during the loop.
        for part in (*gc.get_referents(holder), *getattr(holder, "__dict__", {}).values()):
            if len(found) < _MOST_OBJECTS and id(part) not in seen and _may_lead_to_source(part):
                seen.add(id(part))
                found.append(part)
    return [iterator, *(part for part in found[1:] if isinstance(part, Iterator))]


def _may_lead_to_source(part: Any) -> bool:
    if type(part) in (tuple, list):
        return len(part) <= _MOST_OBJECTS
    return isinstance(part, Iterator | CellType | FrameType) and not isinstance(part, _NOT_SOURCES)
