"""Run a table's `init_fn` for some of its rows, as if it had been given the whole table."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
class Recipe:
    """The in-place steps that an `init_fn` takes on a table of `shape`, such as Xavier's draw."""

    shape: tuple[int, int]
    steps: list[tuple[Any, tuple[Any, ...], dict[str, Any]]]

    def fill(self, values: torch.Tensor, rows: slice | torch.Tensor, seed: int) -> torch.Tensor:
        """Take the steps on `values`, which stands for `rows` of the table."""

        def cut(argument: Any) -> Any:
            if not isinstance(argument, torch.Tensor):
                return argument
            if argument.dim() == 2:
                where = rows if isinstance(rows, slice) else rows.to(argument.device)
                argument = argument.expand(self.shape)[where]
            return argument.to(values.device)

        generator = torch.Generator(values.device).manual_seed(seed)
        for operation, args, kwargs in self.steps:
            if operation.overloadpacket in _RANDOM:
                kwargs = {**kwargs, "generator": generator}
            operation(values, *map(cut, args), **kwargs)
        return values


class _NotElementwise(Exception):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.table = table
        self.steps: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (_aten.detach, _aten.alias, _aten.lift_fresh):
            return func(*args)
        touches_table = [self._is_table(argument) for argument in args]
        if (
            func.overloadpacket not in _ELEMENTWISE
            or not touches_table[0]
            or any(touches_table[1:])
        ):
            raise _NotElementwise
        self.steps.append((func, args[1:], kwargs or {}))
        return args[0]

    def _is_table(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.data_ptr() == self.table.data_ptr()


def record(init_fn: Callable[[torch.Tensor], Any], shape: tuple[int, int]) -> Recipe | None:
    """None if `init_fn` does anything but in-place, elementwise steps on the whole table."""
    # It has the table's shape and one number's memory; the recorder runs no step on it.
    recorder = _Recorder(torch.empty((), device="cpu").expand(shape))
    try:
        with torch.no_grad(), recorder:
            init_fn(recorder.table)
    except Exception:  # A real fault shows again when the function runs on real rows.
        return None
    if not recorder.steps or recorder.steps[0][0].overloadpacket not in _OVERWRITING:
        return None
    return Recipe(shape, recorder.steps)
