"""The tests of `make test-fast`: a sample of every test file, chosen by rule."""

import inspect
from collections import defaultdict

from tests.support.processes import forked_command, started
from tests.support.runs import command, killed, train
from tests.support.servers import running_server


def select_fast(items):
    """Pick the first case of each test function that is not slow.

    Of a file whose tests train whole models, only the first such function counts.
    """
    selected = []
    functions_by_file = defaultdict(set)
    for item in items:
        if _is_slow(item):
            continue
        functions = functions_by_file[item.path]
        trains = getattr(item.module, "train", None) is train
        if trains and functions:
            continue
        if item.originalname not in functions:
            functions.add(item.originalname)
            selected.append(item)
    return selected


def _is_slow(item):
    """A slow test is marked so, reads the real data, exports ONNX, or needs new processes."""
    if "onnx" in inspect.getsource(item.function):
        return True
    if item.get_closest_marker("slow") or {"real_data", "server_of"} & set(item.fixturenames):
        return True
    used_names = item.function.__code__.co_names
    starts = command, forked_command, killed, started, running_server
    return any(start.__name__ in used_names for start in starts)
