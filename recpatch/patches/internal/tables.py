"""Read and write sharded tables and ZCH id maps. Importing this loads no TorchRec."""

from recpatch.patches._tables import (
    LocalShard,
    frozen_names,
    local_shards,
    sharded_table_config,
    table_configs,
    table_modules,
    weight_key,
)
from recpatch.patches._zch_ids import (
    FREE,
    Residents,
    count_residents,
    is_resident,
    owner_ranks,
    read_residents,
    replace_residents,
)

__all__ = [
    "FREE",
    "LocalShard",
    "Residents",
    "count_residents",
    "frozen_names",
    "is_resident",
    "local_shards",
    "owner_ranks",
    "read_residents",
    "replace_residents",
    "sharded_table_config",
    "table_configs",
    "table_modules",
    "weight_key",
]
