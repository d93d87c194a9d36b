"""How large a model is at the least, so that one that cannot fit is refused before it is built."""

from itertools import pairwise
from typing import NamedTuple


class InputSizes(NamedTuple):
    """What a model gets.

    Attributes:
        widths: The `dim` of each of a row's id and sequence features.
        sequences: The `max_length` and the `dim` of each sequence.
        has_numbers: Whether a row has any number.
        item_width: The `dim` of a retrieval task's item, or 0.
        longest_history: The most events in a training row, if the model trains on windows.
    """

    widths: list[int]
    sequences: list[tuple[int, int]]
    has_numbers: bool
    item_width: int
    longest_history: int


class LeastSizes(NamedTuple):
    """Lower bounds. Leave out whatever is not certain.

    Attributes:
        parameters: Those of the dense model.
        row_values: The activations that one row, or one event of a window, holds at the same time.
        longest_row_values: What the row with the longest history holds beside them.
        labelled_columns: The weights' columns that are labelled for warm starts.
    """

    parameters: int = 0
    row_values: int = 0
    longest_row_values: int = 0
    labelled_columns: int = 0

    def plus(self, other: "LeastSizes") -> "LeastSizes":
        return LeastSizes(*(own + others for own, others in zip(self, other, strict=True)))


def mlp_sizes(input_width: int, hidden: list[int], copies: int = 1) -> LeastSizes:
    """Count the weights, and the outputs that the backward pass needs."""
    weights = sum(inputs * outputs for inputs, outputs in pairwise([input_width, *hidden]))
    return LeastSizes(copies * weights, copies * sum(hidden))


def encoder_sizes(dim: int, max_length: int, layers: int) -> LeastSizes:
    """Count what SASRec's and HSTU's blocks both have. The activations are one event's."""
    return LeastSizes(max_length * dim + layers * 5 * dim**2, layers * 6 * dim)
