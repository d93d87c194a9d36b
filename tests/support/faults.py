"""A loss that misbehaves on one rank. FAULT=raise:1:5 gives the kind, the rank and the call."""

import os
import signal
import time
from itertools import count

import torch

_calls = count(1)


def loss(outputs, labels):
    _inject_fault(next(_calls))
    time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
    return torch.nn.functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")


def _inject_fault(call):
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if "FAULT" not in os.environ or is_restart:
        return
    kind, faulty_rank, faulty_call = os.environ["FAULT"].split(":")
    if torch.distributed.get_rank() != int(faulty_rank) or call != int(faulty_call):
        return
    if kind == "raise":
        raise ZeroDivisionError("a fault on purpose")
    if kind == "stall":
        time.sleep(600)
    else:
        os.kill(os.getpid(), signal.Signals[kind])
