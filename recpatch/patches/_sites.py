"""Put wrappers around one function or method, and take them away again."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

Wrapper = Callable[..., Any]
# Each function of a module that has been replaced, with its replacement.
Replaced = list[tuple[Wrapper, Wrapper]]


class Site:
    """One hooked function or method. Its original is saved once, however many patches wrap it.

    One function, `_patched`, takes the original's place, and calls the current chain of wrappers.
    """

    def __init__(self, target: str) -> None:
        self._label = target.partition(":")[2]
        self._name = self._label.rpartition(".")[2]
        self.owner = owner_of(target)
        self._is_classmethod = isinstance(vars(self.owner).get(self._name), classmethod)
        self._original = self._current()
        self._is_inherited = self._name not in vars(self.owner)
        self._chain: Wrapper = self._original
        self.is_installed = False
        self._wrappers: list[Wrapper] = []

        @wraps(self._original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._chain(*args, **kwargs)

        self._patched = patched
        _keep_from_compiling_alone(patched)
        if self._is_inherited:
            _keep_from_compiling_alone(self._call_parent)

    def signature_mismatch(self, wrapper: Wrapper) -> str | None:
        """Say how the target's parameters differ from those that `wrapper` expects, if they do."""
        difference = _difference_in_parameters(self._original, wrapper)
        return difference and f"{self._label} has changed: {difference}"

    def install(self, wrappers: list[Wrapper]) -> Replaced:
        """Make `wrappers`, outermost first, the only ones here. With none, restore the original.

        The result is for `rebind_imports`.
        """
        if wrappers and wrappers == self._wrappers:
            return []
        self._wrappers = wrappers
        self._chain = self._call_parent if self._is_inherited else self._original
        for wrapper in reversed(wrappers):
            self._chain = partial(wrapper, self._chain)
            _keep_from_compiling_alone(wrapper)

        if wrappers and not self.is_installed:
            self.is_installed = True
            return self._replace(self._original, self._patched)
        # If other code has wrapped `_patched` since, it stays in place and only passes calls on.
        if not wrappers and self._current() is self._patched:
            self.is_installed = False
            if not self._is_inherited:
                return self._replace(self._patched, self._original)
            delattr(self.owner, self._name)
        return []

    def bypasses(
        self, torchrec_overrides: bool = False, any_overrides: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Yield what keeps calls from the wrappers, each with the class or module that it hits."""
        innermost = self._current()
        if innermost is not self._patched:
            innermost = inspect.unwrap(innermost, stop=lambda function: function is self._patched)
        if innermost is not self._patched:
            yield f"other code has replaced {self._label}", self.owner
        if isinstance(self.owner, type) and not any_overrides:
            for subclass in _all_subclasses(self.owner):
                if self._name not in vars(subclass):
                    continue
                is_hooked = torchrec_overrides and subclass.__module__.startswith("torchrec.")
                if not is_hooked and not self._is_called_by(subclass):
                    name = f"{subclass.__module__}.{subclass.__qualname__}"
                    yield f"{name} overrides {self._label} without calling it", subclass

    def _current(self) -> Wrapper:
        """Return the function that is at the target now. Of a classmethod, it takes the class."""
        current = getattr(self.owner, self._name)
        return getattr(current, "__func__", current) if self._is_classmethod else current

    def _call_parent(self, instance: Any, *args: Any, **kwargs: Any) -> Any:
        """Look the inherited method up at each call, since the parent may be patched too."""
        return getattr(super(self.owner, instance), self._name)(*args, **kwargs)

    def _replace(self, old: Wrapper, new: Wrapper) -> Replaced:
        setattr(self.owner, self._name, classmethod(new) if self._is_classmethod else new)
        return [(old, new)] if isinstance(self.owner, ModuleType) else []

    def _is_called_by(self, subclass: type) -> bool:
        """Guess, from the names in its code, whether a subclass calls the target."""
        # Any method counts, since the override may leave the call to a helper.
        for member in vars(subclass).values():
            if not inspect.isfunction(member):
                continue
            code = inspect.unwrap(member).__code__
            names = {*code.co_names, *code.co_freevars}
            if self._name in names and ("super" in names or self.owner.__name__ in names):
                return True
        return False


def owner_of(target: str) -> Any:
    """Return the class of a hook's target, or its module if it is a function."""
    module_name, _, label = target.partition(":")
    class_name = label.rpartition(".")[0]
    module = import_module(module_name)
    return getattr(module, class_name) if class_name else module


@cache
def _difference_in_parameters(original: Wrapper, wrapper: Wrapper) -> str | None:
    actual = list(inspect.signature(original).parameters)
    _, *parameters = inspect.signature(wrapper).parameters.values()  # Without `original`.
    expected = [
        parameter.name
        for parameter in parameters
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    has_varargs = len(expected) < len(parameters)
    compared = actual[: len(expected)] if has_varargs else actual
    if compared == expected:
        return None
    return f"it takes ({', '.join(actual)}), not ({', '.join(expected)})"


def _keep_from_compiling_alone(function: Wrapper) -> None:
    """Let `torch.compile` trace `function` as a part of its caller, but never start a graph there.

    After a graph break it starts anew in each function on the way to the cause, and breaks again.
    So every wrapper would repeat each break of its target. The target itself is still compiled.
    """
    from torch._dynamo.eval_frame import skip_code  # Importing the patches must not load torch.

    skip_code(function.__code__)


def _all_subclasses(parent: type) -> Iterator[type]:
    children: list[type] = parent.__subclasses__()
    for child in children:
        yield child
        yield from _all_subclasses(child)


def rebind_imports(replaced: Replaced) -> None:
    """Replace each old function in every module that has taken it by `from x import old`."""
    new = {id(old): function for old, function in reversed(replaced)}
    for module in list(sys.modules.values()) if new else ():
        if type(module) is not ModuleType:  # A lazy module would load if it were inspected.
            continue
        namespace = vars(module)
        if not new.keys().isdisjoint(map(id, namespace.values())):  # Thousands have no copy.
            namespace.update({k: new[id(v)] for k, v in list(namespace.items()) if id(v) in new})
