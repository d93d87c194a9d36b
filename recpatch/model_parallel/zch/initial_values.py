"""Draw a new row's values from the seed, the table's name and the raw id."""

from collections.abc import Sequence
from typing import Any

import torch

from recpatch.model_parallel.zch.hashing import GOLDEN_RATIO, hash_ids
from recpatch.patches.internal.tables import derive_seed, record, seeded

# Changing this changes every user's initial values.
_SAMPLE_ROWS = 2**12


class InitialValues:
    """Each table's `init_fn` fills a sample of rows once. An id's hash then picks, for each column,
    one of the sample's values. That suits any `init_fn`, and gives the same bits on any device.
    """

    def __init__(self, configs: Sequence[Any], seed: int, device: torch.device) -> None:
        seeds = [derive_seed(seed, config.name) for config in configs]
        width = max(config.embedding_dim for config in configs)
        samples = torch.zeros(len(configs), _SAMPLE_ROWS, width, device="cpu")
        for sample, config, table_seed in zip(samples, configs, seeds, strict=True):
            sample[:, : config.embedding_dim] = _draw_sample(config, table_seed)
        self._samples = samples.to(device)
        self._seeds = torch.tensor(seeds, device=device)
        self._columns = torch.arange(width, device=device)

    def of(self, tables: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Return a row for each id, as wide as the widest table."""
        keys = hash_ids(ids ^ self._seeds[tables])
        picks = hash_ids(keys[:, None] + self._columns * GOLDEN_RATIO) // (2**62 // _SAMPLE_ROWS)
        return self._samples[tables[:, None], picks, self._columns]


@torch.no_grad()
def _draw_sample(config: Any, seed: int) -> torch.Tensor:
    sample = torch.empty(_SAMPLE_ROWS, config.embedding_dim, dtype=torch.float32, device="cpu")
    # Recorded for the table's shape, on which Xavier's bounds, for example, depend.
    recipe = record(config.init_fn, (config.num_embeddings, config.embedding_dim))
    if recipe is not None:
        rows = torch.arange(_SAMPLE_ROWS, device="cpu") % config.num_embeddings
        return recipe.fill(sample, rows, seed)
    with seeded(seed):
        sample.uniform_(config.get_weight_init_min(), config.get_weight_init_max())
        config.init_fn(sample)
    return sample
