"""Pair the queries of a model that learns from every position of a history with their targets."""

import torch

from recpatch.data.batch import NO_ID, Batch
from recpatch.errors import UserError
from recpatch.models.jagged import Tokens


class Window:
    """A batch's real rows. Each has a query before each event of its history, and one after all."""

    def __init__(self, batch: Batch, history: str) -> None:
        self._ids, self._all_lengths = batch.feature(history)
        self.tokens = Tokens(self._all_lengths[: batch.real_rows], self._count_events(batch))

    def queries(self, output: torch.Tensor, padded_length: int | None) -> torch.Tensor:
        """Return [tokens, width], from that or from [rows, `padded_length`, width]."""
        if padded_length is None:
            return output[: self.tokens.count]
        expected = [len(self._all_lengths), padded_length]
        if list(output.shape[:-1]) != expected:
            wanted = f"the shape [rows, 1 + max_length, width], {[*expected, output.shape[-1]]}"
            raise UserError(f"the model must give 'queries' {wanted}, not {list(output.shape)}")
        places = self.tokens.rows * padded_length + self.tokens.positions
        return output.flatten(0, 1).index_select(0, places)

    def next_items(self, own_items: torch.Tensor) -> torch.Tensor:
        """Return each token's target: the history's next item, and after the last the row's own."""
        events = self._ids[: len(self.tokens.of_events)]
        targets = events.new_full((self.tokens.count,), NO_ID)
        targets[self.tokens.of_events - 1] = events
        targets[self.tokens.lasts] = own_items
        return targets

    def _count_events(self, batch: Batch) -> int:
        # A micro-batch's filler row is a copy of a real one, with its ids.
        return len(self._ids) if batch.real_rows else 0
