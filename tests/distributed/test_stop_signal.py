"""A SIGTERM after Ctrl-C cuts the save short only if it is the launcher's second Ctrl-C."""

import os
import signal

import pytest

from recpatch.distributed.stop_signal import StopSignal


@pytest.mark.parametrize("launcher", ["alive", "dead", "none"])
def test_sigterm_after_ctrl_c(monkeypatch, launcher):
    if launcher != "none":
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    stop = StopSignal(None)
    if launcher == "dead":
        monkeypatch.setattr(os, "getppid", lambda: -1)
    was_interrupted = False
    with stop.listening():
        signal.raise_signal(signal.SIGINT)
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            was_interrupted = True
    assert was_interrupted == (launcher == "alive")
