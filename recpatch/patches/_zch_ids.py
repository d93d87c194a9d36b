"""Which rank a raw id belongs to, and putting ids into a sharded ZCH table from outside."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from recpatch.patches._registry import is_in_force

FREE = _LOW_BITS = 2**63 - 1
# TorchRec routes by an id's top bits. Multiplying by 2^63 over the golden ratio spreads any run of
# ids evenly over them, and an odd factor can be undone, so the tables still hold the raw ids.
_SPREAD = 0x4F1BBCDCBFA53E0B
_UNDO = pow(_SPREAD, -1, 2**63)


def spread(ids: torch.Tensor, *, undo: bool = False) -> torch.Tensor:
    ids = ids.to(torch.int64)
    return (ids * (_UNDO if undo else _SPREAD) & _LOW_BITS) | (ids & ~_LOW_BITS)


def places(known: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Where each id is or would be among an id map's, searching only the rows that are taken.

    All ids halve their ranges in step, so that no branch is guessed wrong and the reads overlap.
    """
    found, left = np.zeros(len(ids), np.int64), int(np.searchsorted(known[:-1], FREE)) + 1
    while half := left // 2:
        found += (known[half - 1 :].take(found, mode="clip") < ids) * half
        left -= half
    return found


def block_size(ranks: int, id_range: int = _LOW_BITS) -> int:
    return -(-id_range // ranks)


def owners(ids: torch.Tensor, id_map: Any, ranks: int) -> torch.Tensor:
    """As FBGEMM routes: by block, or for an id outside all blocks by its unsigned remainder."""
    block = block_size(ranks, id_map.input_size())
    if is_in_force("zch_even_routing"):
        ids, block = spread(ids), block_size(ranks)
    remainders = (ids % ranks + (ids < 0) * (2**64 % ranks)) % ranks
    if not block:
        return remainders
    return torch.where((ids >= 0) & (ids // block < ranks), ids // block, remainders)


@dataclass(frozen=True)
class Residents:
    """Ids that own a row, and what the eviction policy knows of each, such as `counts`."""

    ids: torch.Tensor
    rows: torch.Tensor
    history: dict[str, torch.Tensor]

    @classmethod
    def of(cls, id_map: Any) -> "Residents":
        everything = cls(
            id_map._mch_sorted_raw_ids,
            id_map._mch_remapped_ids_mapping,
            {name: getattr(id_map, f"_mch_{name}") for name in id_map._mch_metadata},
        )
        return everything.take(everything.ids != FREE)

    def take(self, which: torch.Tensor) -> "Residents":
        history = {name: values[which] for name, values in self.history.items()}
        return Residents(self.ids[which], self.rows[which], history)

    def hottest(self, count: int) -> "Residents":
        """In the order of their ids. Ties in heat go to the smaller id."""
        ranked = self.take(self.ids.argsort())
        if ranked.history:
            heat = ranked.history.get("counts", next(iter(ranked.history.values())))
            ranked = ranked.take(heat.argsort(descending=True, stable=True))
        return ranked.take(ranked.ids[:count].argsort())


def settle(id_map: Any, residents: Residents) -> Residents:
    """Make the hottest that fit the only ids of this shard. The nth returned owns local row n."""
    kept = residents.hottest(id_map.output_size() - 1)
    count, first_row = len(kept.ids), id_map._output_global_offset
    id_map._mch_sorted_raw_ids.fill_(FREE)[:count] = kept.ids
    id_map._mch_remapped_ids_mapping.copy_(torch.arange(id_map.output_size()) + first_row)
    for name, values in id_map._mch_metadata.items():
        values.zero_()
        if name in kept.history:
            values[:count] = kept.history[name]
    return kept
