"""A loss that misbehaves on one rank. FAULT=raise:1:5 gives the kind, the rank and the call."""

import os
import signal
import time
from itertools import count

import torch

_calls = count(1)


def loss(outputs, labels):
    kind, rank, call = os.environ.get("FAULT", "::").split(":")
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if (str(torch.distributed.get_rank()), str(next(_calls))) == (rank, call) and is_first_attempt:
        if kind == "raise":
            raise ZeroDivisionError("a fault on purpose")
        if kind == "stall":
            time.sleep(600)
        else:
            os.kill(os.getpid(), signal.Signals[kind])
    time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
    return torch.nn.functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")
