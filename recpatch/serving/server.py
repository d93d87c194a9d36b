"""Listen, load the bundle, and answer until a signal comes."""

import gc
import signal
import socket
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import uvicorn

from recpatch.errors import UserError
from recpatch.serving.app import create_app
from recpatch.serving.metrics import Metrics
from recpatch.serving.reloading import Reloader
from recpatch.utils.formatting import printable

_MAX_CONNECTIONS = 1000
# Less than the 30 s after which Kubernetes kills.
_SHUTDOWN_S = 25


def serve(path: Path, host: str, port: int, allow_code: bool) -> None:
    # Collections then skip torch's million objects, and do not stall requests.
    gc.freeze()
    # Stopping during the first load must remove its temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _listen(host, port) as listener:
        metrics = Metrics()
        reloader = Reloader(path, allow_code, metrics)
        config = uvicorn.Config(
            create_app(reloader, metrics),
            log_level="warning",
            access_log=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has stopped, which would make that a failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        _note_warnings_about_requests()
        step = reloader.model.manifest.step
        line = f"Serving the model of step {step:,} from {path} at {_url(listener)}"
        print(printable(line), flush=True)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # As from a variable that is not set. Python would listen on every address.
        raise UserError("--host is empty; give an address, or leave it out for 127.0.0.1")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UserError(f"cannot listen on {host}, port {port}: {reason}") from None
    # Connections inherit it. Otherwise an answer's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _note_warnings_about_requests() -> None:
    """Print each warning once, but remember only the latest.

    Warnings quote a client's keys, so Python's own record of them would grow without end.
    """

    @lru_cache(maxsize=1024)
    def note(text: str) -> None:
        with suppress(OSError):  # A log that cannot be written must not fail the request.
            print(printable(f"Note: {text}"), file=sys.stderr, flush=True)

    warnings.filterwarnings("always", category=UserWarning, module="recpatch")
    warnings.showwarning = lambda message, *_, **__: note(str(message)[:500])
