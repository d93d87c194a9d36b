"""Hooks add no graph breaks under `torch.compile`. benchmarks/graph_breaks.py has a real model."""

import pytest
import torch
from torch._dynamo.utils import counters

from recpatch.patches._sites import Site
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.new_ranks


class Parent:
    def with_break(self, values):
        torch._dynamo.graph_break()
        return values + 1

    def without_break(self, values):
        return values + 1


class Child(Parent):
    pass


def doubled(original, self, values):
    return 2 * original(self, values)


def tripled(original, self, values):
    return 3 * original(self, values)


def compiled_call(wrappers):
    """Return the result of a compiled call of a hooked method, and its number of graph breaks."""
    Site(f"{__name__}:Child.with_break").install(wrappers)
    child = Child()
    compiled = torch.compile(lambda x: child.with_break(x), backend="eager")
    return compiled(torch.ones(1)).item(), counters["graph_break"].total()


def test_wrappers_do_not_repeat_the_breaks_of_their_target():
    ((_, stock_breaks),) = on_ranks(0, compiled_call, [])
    assert on_ranks(0, compiled_call, [doubled, tripled]) == [(12, stock_breaks)]


def test_wrappers_are_still_traced_into_one_graph():
    def run():
        Site(f"{__name__}:Parent.without_break").install([doubled, tripled])
        parent = Parent()
        compiled = torch.compile(lambda x: parent.without_break(x), backend="eager", fullgraph=True)
        return compiled(torch.ones(1)).item()

    assert on_ranks(0, run) == [12]
