"""Servers of the released samples, shared by the tests since each takes seconds to start."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.bundles import SAMPLES
from tests.support.servers import running_server


@pytest.fixture(scope="package")
def server_of():
    with ExitStack() as stack:
        yield cache(lambda sample: stack.enter_context(running_server(SAMPLES / sample / "bundle")))
