"""Raise on every rank when a batch has an id that is outside its table."""

from typing import Any

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from recpatch.patches._features import as_jagged
from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._serving import QUANT_BAGS, QUANT_INPUT_DISTS, QUANT_SEQUENCES, served_tables
from recpatch.patches._tables import table_configs

_NO_FEATURE = -1


def input_dist(original: Original, self: Any, ctx: Any, features: Any) -> Any:
    features = as_jagged(features)
    table_by_feature = _smallest_tables(table_configs(self))
    # All ranks must raise, or the others would wait for this rank's batch forever.
    reports = _gather(_first_bad_id(features, table_by_feature), self._env.process_group)
    for rank, (feature_index, bad_id) in enumerate(reports):
        if feature_index != _NO_FEATURE:
            feature, table = list(table_by_feature.items())[feature_index]
            raise IndexError(
                f"feature {feature!r} has the id {bad_id} on rank {rank}, but table {table.name!r} "
                f"has the rows 0 to {table.num_embeddings - 1}"
            )
    return original(self, ctx, features)


def _smallest_tables(configs: list[Any]) -> dict[str, Any]:
    """Return the config of the smallest table that each feature is looked up in."""
    table_by_feature = {}
    largest_first = sorted(configs, key=lambda config: -config.num_embeddings)
    for config in largest_first:
        if getattr(config, "use_virtual_table", False):  # Such a table takes any id.
            continue
        for feature in config.feature_names:
            table_by_feature[feature] = config
    return table_by_feature


def _first_bad_id(features: KeyedJaggedTensor, table_by_feature: dict[str, Any]) -> torch.Tensor:
    """Return a feature's index in `table_by_feature` and its bad id, or `_NO_FEATURE` and 0."""
    counts = features.length_per_key()
    ids_per_feature = features.values()[: sum(counts)].split(counts)
    for feature, ids in zip(features.keys(), ids_per_feature, strict=True):
        if feature not in table_by_feature or len(ids) == 0:
            continue
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= table_by_feature[feature].num_embeddings:
            feature_index = list(table_by_feature).index(feature)
            bad_id = lowest if lowest < 0 else highest
            return torch.tensor([feature_index, bad_id], device=ids.device)
    return torch.tensor([_NO_FEATURE, 0], device=features.device())


def _gather(report: torch.Tensor, group: Any) -> list[list[int]]:
    if group is None or group.size() == 1:
        return [report.tolist()]
    reports = [torch.empty_like(report) for _ in range(group.size())]
    dist.all_gather(reports, report, group)
    return torch.stack(reports).tolist()


def serve(original: Original, self: Any, features: KeyedJaggedTensor) -> Any:
    return original(self, _checked(features, *_served_limits(table_configs(self))))


def send_to_shards(original: Original, self: Any, features: KeyedJaggedTensor) -> Any:
    return original(self, _checked(features, *_served_limits(served_tables(self))))


def _served_limits(configs: list[Any]) -> tuple[list[str], list[str], list[int]]:
    """Return the features, and the name and the number of rows of each one's smallest table."""
    table_by_feature = _smallest_tables(configs)
    tables = table_by_feature.values()
    sizes = [table.num_embeddings_post_pruning or table.num_embeddings for table in tables]
    return list(table_by_feature), [table.name for table in tables], sizes


@torch.fx.wrap
def _checked(
    features: KeyedJaggedTensor, names: list[str], tables: list[str], sizes: list[int]
) -> KeyedJaggedTensor:
    """Return the batch, so that a trace keeps this call. It is valid TorchScript."""
    offsets = features.offset_per_key()
    for position, key in enumerate(features.keys()):
        if key in names:
            index = names.index(key)
            ids = features.values()[offsets[position] : offsets[position + 1]]
            bad_ids = ids[(ids < 0) | (ids >= sizes[index])]
            if bad_ids.numel() > 0:
                raise IndexError(
                    f"feature '{key}' has the id {int(bad_ids[0])}, but table '{tables[index]}' "
                    f"has the rows 0 to {sizes[index] - 1}"
                )
    return features


PATCH = Patch(
    fault=(
        "An id that is negative or past its table's end silently reads another row. Which one "
        "depends on the plan and on the number of ranks."
    ),
    fix=(
        "Every rank raises an IndexError that names the feature, the id and the table. So does a "
        "quantized collection."
    ),
    example="id 15 in a row-wise table of 12 rows on 2 ranks",
    stock="6",
    right="IndexError",
    opt_in="it stops pipelines that ran before, and each step waits for the device and the ranks",
    hooks=(
        Hook(f"{BAGS}.input_dist", input_dist, layer=-2),
        Hook(f"{SEQUENCES}.input_dist", input_dist, layer=-2),
        Hook(f"{QUANT_BAGS}.forward", serve, layer=-2),
        Hook(f"{QUANT_SEQUENCES}.forward", serve, layer=-2),
        *(Hook(f"{module}.forward", send_to_shards, layer=-2) for module in QUANT_INPUT_DISTS),
    ),
)
