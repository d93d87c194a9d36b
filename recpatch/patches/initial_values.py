from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from recpatch.patches._initializers import derive_seed, record, seeded
from recpatch.patches._record import Hook, Original, Patch, warn_once
from recpatch.patches._tables import (
    LocalShard,
    broadcast_from_first_rank,
    holds_values,
    local_shards,
    overridden,
    table_configs,
)
from recpatch.patches._targets import BAGS, SEQUENCES

# Changing either changes every user's initial values.
WHOLE_TABLE_LIMIT = 2**24
BLOCK_SIZE = 2**20


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    # Kernels draw as many numbers as their shards hold. Hide that from whatever is drawn next.
    self.__dict__["_recpatch_seed"] = _draw_seed()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if _uses_cuda() else []):
        original(self, *args, **kwargs)


def _uses_cuda() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_initialized()


def reset_parameters(original: Original, self: Any) -> None:
    if not holds_values(self):
        return original(self)
    drawn = self.__dict__.pop("_recpatch_seed", None) or _draw_seed()
    seed = torch.tensor(drawn, device=self._device or "cpu")
    broadcast_from_first_rank(seed, self)
    shards = local_shards(self)
    with ExitStack() as stack:
        for config in table_configs(self):
            table_seed = derive_seed(int(seed), config.name)
            fill = partial(_fill, config, config.init_fn, table_seed, shards.get(config.name, []))
            stack.enter_context(overridden(config, "init_fn", fill))
        original(self)


@torch.no_grad()
def _fill(
    config: Any, init_fn: Any, seed: int, shards: list[LocalShard], weight: torch.Tensor
) -> torch.Tensor:
    """`weight` holds this rank's shards of the table, one below the other."""
    if not weight.numel():
        return weight
    parts = weight.data.split([shard.table.local_rows for shard in shards])
    first, last = min(s.rows.start for s in shards), max(s.rows.stop for s in shards)
    for start, block in _blocks(config, init_fn, seed, first, last):
        for shard, part in zip(shards, parts, strict=True):
            low, high = max(start, shard.rows.start), min(start + len(block), shard.rows.stop)
            if low < high:
                rows = slice(low - shard.rows.start, high - shard.rows.start)
                part[rows] = block[low - start : high - start, shard.columns]
    return weight


def _blocks(
    config: Any, init_fn: Any, seed: int, first: int, last: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """The first row and the values of each block that covers the rows from `first` to `last`."""
    rows, columns = config.num_embeddings, config.embedding_dim
    recipe, height = None, rows
    if rows * columns > WHOLE_TABLE_LIMIT:
        recipe, height = record(init_fn, (rows, columns)), max(1, BLOCK_SIZE // columns)
        if recipe is None:
            warn_once(
                f"table {config.name!r} is too large to build whole, so its init_fn is called on "
                f"blocks of {height} rows; it must not depend on the shape or on row numbers"
            )
    for start in range(first - first % height, last, height):
        block = torch.empty(min(height, rows - start), columns, dtype=torch.float32, device="cpu")
        if recipe:
            recipe.fill(
                block,
                torch.arange(start, start + len(block), device="cpu"),
                derive_seed(seed, start),
            )
        else:
            with seeded(derive_seed(seed, start)):
                init_fn(_as_a_kernel_starts(block, config, init_fn))
        yield start, block


def _as_a_kernel_starts(block: torch.Tensor, config: Any, init_fn: Any) -> torch.Tensor:
    """For an init_fn that sets only some of the values."""
    if (
        block.numel() > BLOCK_SIZE
        and block.numel() % 2 == 0
        and record(init_fn, (len(block), block.shape[1]))
    ):
        # This one sets them all, so it is enough to draw as many bits, which takes half the time.
        block.view(-1).view(torch.int64).random_(-(2**63), None)
        return block
    return block.uniform_(config.get_weight_init_min(), config.get_weight_init_max())


PATCH = Patch(
    fault=(
        "Each rank runs `init_fn` on its own shard with its own generator. Under one seed the "
        "shards repeat each other, and an initialiser that looks at the shape gets the shard's."
    ),
    fix=(
        "Values follow from the first rank's seed, the table's name and the global row. A table "
        "of up to 2^24 values is built whole on the CPU, so any `init_fn` works. A larger one is "
        "built in blocks of 2^20 values. There, in-place elementwise steps (uniform, normal, "
        "constant, Xavier, Kaiming, `copy_` from a tensor, zeroing a padding row) are recorded "
        "for the whole shape and "
        "taken on each block. Any other `init_fn` is called on each block, with a warning: it "
        "sees the block's shape, and still gives the same values on any number of ranks."
    ),
    example="distinct rows in a row-wise table of 12 on 2 ranks with one seed",
    stock="6",
    right="12",
    hooks=(
        Hook(f"{BAGS}.__init__", construct, layer=1),
        Hook(f"{BAGS}.reset_parameters", reset_parameters),
        Hook(f"{SEQUENCES}.__init__", construct, layer=1),
        Hook(f"{SEQUENCES}.reset_parameters", reset_parameters),
    ),
)
