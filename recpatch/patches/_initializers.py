"""Run a table's `init_fn` for some of its rows, as if it had been given the whole table."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_RANDOM = {_aten.uniform_, _aten.normal_}
_OVERWRITING = _RANDOM | {_aten.fill_, _aten.zero_, _aten.copy_}
_ELEMENTWISE = _OVERWRITING | {_aten.add_, _aten.sub_, _aten.mul_, _aten.div_}
_ELEMENTWISE |= {_aten.clamp_, _aten.erfinv_}


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator, and afterwards give the caller's random numbers back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class _Step:
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Set where the step concerns only some rows, such as a padding row.
    only: range | None


@dataclass(frozen=True)
class Recipe:
    """The in-place steps that an `init_fn` takes on a table of `shape`, such as Xavier's draw."""

    shape: tuple[int, int]
    steps: list[_Step]

    def fill(self, values: torch.Tensor, rows: torch.Tensor, seed: int) -> torch.Tensor:
        """Take the steps on `values`, which stands for `rows` of the table."""

        def cut(argument: Any) -> Any:
            if not isinstance(argument, torch.Tensor):
                return argument
            if argument.dim() == 2:
                argument = argument.expand(self.shape)[rows.to(argument.device)]
            return argument.to(values.device)

        generator = torch.Generator(values.device).manual_seed(seed)
        for step in self.steps:
            drawn = {"generator": generator} if step.operation.overloadpacket in _RANDOM else {}
            target = values if step.only is None else values.clone()
            step.operation(target, *map(cut, step.args), **step.kwargs | drawn)
            if step.only is not None:
                concerned = (rows >= step.only.start) & (rows < step.only.stop)
                values.copy_(target.where(concerned[:, None], values))
        return values


class _NotElementwise(Exception):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.table = table
        self.steps: list[_Step] = []
        # The views of some rows, which are kept so that no id is used again.
        self._views: dict[int, tuple[torch.Tensor, range]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        touches_table = [tensor.data_ptr() == self.table.data_ptr() for tensor in tensors]
        if (
            tensors
            and not any(touches_table)
            and torch.Tag.nondeterministic_seeded not in func.tags
        ):
            return func(*args, **kwargs)  # Such as casting pretrained values.
        if touches_table[:1] != [True] or any(touches_table[1:]):
            raise _NotElementwise
        only = self._views[id(args[0])][1] if id(args[0]) in self._views else None
        if kind in (_aten.detach, _aten.alias):
            return self._view(func(*args), only)
        if kind in (_aten.select, _aten.slice) and args[1] == 0 and only is None:
            every = range(len(self.table))
            rows = every[args[2] :][:1] if kind is _aten.select else every[slice(*args[2:])]
            if rows.step == 1:
                return self._view(func(*args), rows)
        if kind not in _ELEMENTWISE or (only is not None and any(t.dim() > 1 for t in tensors[1:])):
            raise _NotElementwise
        self.steps.append(_Step(func, args[1:], kwargs, only))
        return args[0]

    def _view(self, view: torch.Tensor, rows: range | None) -> torch.Tensor:
        if rows is not None:
            self._views[id(view)] = view, rows
        return view


def record(init_fn: Callable[[torch.Tensor], Any], shape: tuple[int, int]) -> Recipe | None:
    """None if `init_fn` does anything but in-place, elementwise steps on the whole table."""
    # It has the table's shape and one number's memory; the recorder runs no step on it.
    recorder = _Recorder(torch.empty((), device="cpu").expand(shape))
    try:
        with torch.no_grad(), recorder:
            init_fn(recorder.table)
    except Exception:  # A real fault shows again when the function runs on real rows.
        return None
    if not recorder.steps or recorder.steps[0].only is not None:
        return None
    if recorder.steps[0].operation.overloadpacket not in _OVERWRITING:
        return None
    return Recipe(shape, recorder.steps)
