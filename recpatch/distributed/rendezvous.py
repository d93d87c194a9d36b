"""A store that all ranks share, and that holds nothing of an earlier attempt."""

import os
import time
import uuid
from functools import cache
from itertools import count

import torch.distributed as dist

_uses_in_this_process = count()


def fresh_store() -> tuple[dist.Store, int, int]:
    """With this process's rank and the number of ranks."""
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = _torchruns_store()
    # The store outlives a group, whose old addresses would misdirect the next one.
    return dist.PrefixStore(str(next(_uses_in_this_process)), store), rank, size


@cache
def _torchruns_store() -> tuple[dist.Store, int, int]:
    store, rank, size = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"recpatch/{_name_of_attempt(store, rank, size)}", store), rank, size


def _name_of_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Machines count restarts apart, so the first rank hands a new name to each that asks."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"recpatch/asking/{rank}", own)
        name = store.get(f"recpatch/answer/{own}").decode()
        store.set(f"recpatch/{name}/present/{rank}", "")
        return name
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    for other in range(1, size):
        # The question may still be that of a dead process, so it is answered until one says so.
        while not store.check([f"recpatch/{own}/present/{other}"]):
            store.set(f"recpatch/answer/{store.get(f'recpatch/asking/{other}').decode()}", own)
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {other} has not joined")
            time.sleep(0.002)
    return own
