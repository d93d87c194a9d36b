"""A proof of a patch passes with the patch, and fails without it."""

import pytest

from recpatch import patches
from recpatch.patches._registry import catalogue
from tests.support.ranks import RankError, on_ranks

PROVEN = set()


def with_patches(function, *args, skip=(), enable=()):
    patches.apply(skip=skip, enable=enable)
    return function(*args)


def proves(name, ranks=2, cases=None, stock_fails_with=None):
    """Make two tests of a function that runs on each rank, for each tuple of `cases`."""
    PROVEN.add(name)
    enable = [name] if catalogue()[name].opt_in else []

    def make_test(function):
        @pytest.mark.parametrize("patch", ["on", "off"])
        @pytest.mark.parametrize(
            "case",
            cases or [()],
            ids=lambda case: "-".join(getattr(v, "__name__", str(v)) for v in case),
        )
        def test(case, patch):
            if patch == "on":
                on_ranks(ranks, lambda: with_patches(function, *case, enable=enable))
                return
            if (found := patches.status()[name]).state == "not needed":
                pytest.skip(found.reason)
            with pytest.raises(RankError, match=stock_fails_with):
                on_ranks(ranks, lambda: with_patches(function, *case, skip=[name]))

        return test

    return make_test
