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
        self.wrappers: list[Wrapper] = []
        self.current = self.original

    def mismatch(self, wrapper: Wrapper) -> str | None:
        """How the target's parameters differ from those that `wrapper` was written for."""
        actual = list(inspect.signature(self.original).parameters)
        parameters = list(inspect.signature(wrapper).parameters.values())[1:]
        named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        takes_more = len(named) < len(parameters)
        if (actual[: len(named)] if takes_more else actual) == named:
            return None
        return f"{self.label} has changed: it takes ({', '.join(actual)}), not ({', '.join(named)})"

    def install(self, wrappers: list[Wrapper]) -> None:
        """Make `wrappers`, outermost first, the only ones here. With none, stock is back."""
        if wrappers == self.wrappers:
            return
        previous, self.wrappers = self.current, wrappers
        self.current = self._chain() if wrappers else self.original
        if self.inherited and not wrappers:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.current)
        if isinstance(self.owner, ModuleType):
            _rebind_copies(previous, self.current)

    def hidden_by(self) -> str | None:
        """What keeps some calls from reaching the wrappers, if anything does."""
        found = getattr(self.owner, self.name)
        if inspect.unwrap(found, stop=lambda f: f is self.current) is not self.current:
            return f"other code has replaced {self.label}"
        if isinstance(self.owner, type):
            for subclass in _subclasses(self.owner):
                override = vars(subclass).get(self.name)
                if override is not None and not self._calls_its_parent(override):
                    name = f"{subclass.__module__}.{subclass.__qualname__}"
                    return f"{name} overrides {self.label} without calling it"
        return None

    def _calls_its_parent(self, override: Any) -> bool:
        code = getattr(inspect.unwrap(override), "__code__", None)
        if code is None or self.name not in code.co_names:
            return False
        return bool({"super", self.owner.__name__} & {*code.co_names, *code.co_freevars})

    def _chain(self) -> Wrapper:
        def call_parent(instance: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(self.owner, instance), self.name)(*args, **kwargs)

        call: Wrapper = call_parent if self.inherited else self.original
        for wrapper in reversed(self.wrappers):
            call = partial(wrapper, call)

        @wraps(self.original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        return patched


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
