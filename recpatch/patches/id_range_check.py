from typing import Any

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from recpatch.patches._features import as_jagged
from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import table_configs
from recpatch.patches._targets import BAGS, SEQUENCES

_NONE = -1


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    # The largest first, so that a feature of several tables is held to the smallest.
    configs = sorted(table_configs(self), key=lambda config: -config.num_embeddings)
    table_of = {
        feature: config
        for config in configs
        if not getattr(config, "use_virtual_table", False)
        for feature in config.feature_names
    }
    # All ranks hear of it, or the others would wait for this rank's batch forever.
    group = self._env.process_group
    reports = [_first_bad_id(features, table_of)]
    if group is not None and group.size() > 1:
        own, reports = reports[0], [torch.empty_like(reports[0]) for _ in range(group.size())]
        dist.all_gather(reports, own, group)
    for rank, (feature, value) in enumerate(torch.stack(reports).tolist()):
        if feature != _NONE:
            name, table = list(table_of.items())[feature]
            raise IndexError(
                f"feature {name!r} has the id {value} on rank {rank}, but table {table.name!r} "
                f"has the rows 0 to {table.num_embeddings - 1}"
            )
    return original(self, ctx, features)


def _first_bad_id(features: KeyedJaggedTensor, table_of: dict[str, Any]) -> torch.Tensor:
    """The feature's place in `table_of`, and the id."""
    counts = features.length_per_key()
    parts = features.values()[: sum(counts)].split(counts)
    for name, ids in zip(features.keys(), parts, strict=True):
        if name in table_of and len(ids):
            low, high = map(int, ids.aminmax())
            if low < 0 or high >= table_of[name].num_embeddings:
                found = [list(table_of).index(name), low if low < 0 else high]
                return torch.tensor(found, device=ids.device)
    return torch.tensor([_NONE, 0], device=features.device())


PATCH = Patch(
    fault=(
        "An id that is negative or past its table's end silently reads another row. Which one "
        "depends on the plan and on the number of ranks."
    ),
    fix="Every rank raises an IndexError that names the feature, the id and the table.",
    example="id 15 in a row-wise table of 12 rows on 2 ranks",
    stock="6",
    right="IndexError",
    opt_in="it stops pipelines that ran before, and each step waits for the device and the ranks",
    hooks=tuple(Hook(f"{kind}.input_dist", input_dist, layer=-2) for kind in (BAGS, SEQUENCES)),
)
