"""Explain why gloo cannot connect the ranks."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from recpatch.errors import UserError

# The last is the store's, when a rank does not publish its address.
_CANNOT_CONNECT = re.compile(r"connectFullMesh|gloo/transport|[Ww]ait timeout")


@contextmanager
def explaining_gloo_errors() -> Iterator[None]:
    """Raise a UserError that names the remedy, if the block cannot connect a gloo group."""
    try:
        yield
    except RuntimeError as error:
        if not _CANNOT_CONNECT.search(str(error)):
            raise
        raise UserError(gloo_problem(error)) from error


def gloo_problem(error: Exception) -> str:
    return f"gloo cannot connect the ranks ({first_line(error)}). {gloo_remedy()}"


def gloo_remedy() -> str:
    host = socket.gethostname()
    chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    listens = f"on {chosen}" if chosen else "at the address of the host's name"
    interfaces = ", ".join(name for _, name in socket.if_nameindex())
    return (
        f"The ranks need gloo even beside NCCL, and on {host} it listens {listens}. On every "
        "machine, set GLOO_SOCKET_IFNAME to an interface that the others can reach, with no "
        f"firewall between them; {host} has {interfaces}"
    )


def first_line(error: Exception) -> str:
    """Return a backend's message without the C++ stack that follows it."""
    return str(error).strip().partition("\n")[0][:300]
