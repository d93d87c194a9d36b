"""`proves` accepts only the failure that a proof names."""

import os
import time

import pytest
import torch.distributed as dist

from tests.support import proofs
from tests.support.ranks import RankError, on_ranks

pytestmark = pytest.mark.new_ranks


@pytest.fixture
def run_with_patch_off(monkeypatch):
    monkeypatch.setattr(proofs, "PROVEN", set())

    def run(function, pattern, ranks=1):
        proofs.proves("key_order", stock_fails_with=pattern, ranks=ranks)(function)((), "off")

    return run


def raise_key_error():
    raise KeyError("a typo")  # ValueError: wrong sum


def abort_on_rank_one():
    dist.barrier()
    if dist.get_rank() == 1:
        os.abort()
    dist.barrier()


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (raise_key_error, "ValueError: wrong sum"),
        (raise_key_error, "KeyError: 'another key'"),
        (os.abort, "KeyError: 'a typo'"),
        (os.abort, "it died of SIGSEGV"),
    ],
    ids=["only-in-the-traceback", "another-message", "a-crash", "another-signal"],
)
def test_a_failure_of_another_kind_is_no_proof(run_with_patch_off, function, pattern):
    with pytest.raises(AssertionError, match="but got another"):
        run_with_patch_off(function, pattern)


@pytest.mark.parametrize("pattern", ["", "KeyError", "KeyError: .*"])
def test_the_type_of_an_error_is_not_enough(run_with_patch_off, pattern):
    with pytest.raises(AssertionError, match="does not say what went wrong"):
        run_with_patch_off(raise_key_error, pattern)


def test_a_function_that_passes_without_the_patch_is_no_proof(run_with_patch_off):
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        run_with_patch_off(lambda: None, "KeyError: 'a typo'")


def test_a_crash_is_blamed_on_its_rank_and_shows_its_stack():
    with pytest.raises(RankError, match=r"(?s)^rank 1: it died of SIGABRT.* in abort_on_rank_one"):
        on_ranks(2, abort_on_rank_one)


def test_a_hang_shows_its_stack():
    def sleep_for_long():
        time.sleep(600)

    with pytest.raises(RankError, match=r"(?s)^rank 0: it hangs.* in sleep_for_long"):
        on_ranks(0, sleep_for_long, deadline_s=1)
