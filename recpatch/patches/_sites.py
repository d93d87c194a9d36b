"""Put wrappers around one function or method, and take them away again."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

Wrapper = Callable[..., Any]


class Site:
    """One target. Its original is saved once, however many patches come and go."""

    def __init__(self, target: str) -> None:
        module, _, path = target.partition(":")
        owner, _, self.name = path.rpartition(".")
        self.label = path
        self.owner: Any = getattr(import_module(module), owner) if owner else import_module(module)
        self.original = getattr(self.owner, self.name)
        self.inherited = self.name not in vars(self.owner)
        self._is_installed = False

        @wraps(self.original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self.patched = patched

    def mismatch(self, wrapper: Wrapper) -> str | None:
        """How the target's parameters differ from those that `wrapper` was written for."""
        actual = list(inspect.signature(self.original).parameters)
        parameters = list(inspect.signature(wrapper).parameters.values())[1:]
        named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        takes_more = len(named) < len(parameters)
        if (actual[: len(named)] if takes_more else actual) == named:
            return None
        return f"{self.label} has changed: it takes ({', '.join(actual)}), not ({', '.join(named)})"

    @property
    def is_stock(self) -> bool:
        return not self._is_installed

    def install(self, wrappers: list[Wrapper]) -> None:
        """Make `wrappers`, outermost first, the only ones here. With none, stock is back."""

        def call_parent(instance: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(self.owner, instance), self.name)(*args, **kwargs)

        self._call: Wrapper = call_parent if self.inherited else self.original
        for wrapper in reversed(wrappers):
            self._call = partial(wrapper, self._call)
        if wrappers and not self._is_installed:
            self._swap(self.original, self.patched)
        # If other code has wrapped ours since, ours stays beneath it and only passes calls on.
        elif not wrappers and getattr(self.owner, self.name) is self.patched:
            self._swap(self.patched, self.original)

    def _swap(self, old: Wrapper, new: Wrapper) -> None:
        self._is_installed = new is self.patched
        if self.inherited and not self._is_installed:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, new)
        if isinstance(self.owner, ModuleType):
            _rebind_copies(old, new)

    def hidden_by(self) -> str | None:
        """What keeps some calls from reaching the wrappers, if anything does."""
        found = getattr(self.owner, self.name)
        if inspect.unwrap(found, stop=lambda f: f is self.patched) is not self.patched:
            return f"other code has replaced {self.label}"
        if isinstance(self.owner, type):
            for subclass in _subclasses(self.owner):
                if self.name in vars(subclass) and not self._calls_its_parent(subclass):
                    name = f"{subclass.__module__}.{subclass.__qualname__}"
                    return f"{name} overrides {self.label} without calling it"
        return None

    def _calls_its_parent(self, subclass: type) -> bool:
        """From any of its methods, since the override may leave that to a helper."""
        for member in vars(subclass).values():
            code = inspect.unwrap(member).__code__ if inspect.isfunction(member) else None
            names = {*code.co_names, *code.co_freevars} if code else set()
            if self.name in names and names & {"super", self.owner.__name__}:
                return True
        return False


def _subclasses(parent: type) -> Iterator[type]:
    children: list[type] = parent.__subclasses__()
    for child in children:
        yield child
        yield from _subclasses(child)


def _rebind_copies(old: Wrapper, new: Wrapper) -> None:
    """`from x import y` leaves a copy of the name that patching x does not reach."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = vars(module)
            for name in [name for name, value in list(names.items()) if value is old]:
                names[name] = new
