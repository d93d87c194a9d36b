"""Which set each row of `data.train` belongs to."""

from fractions import Fraction
from math import lcm

import numpy as np

from recpatch.config.data import Split

SETS = ("train", "eval", "test")


def sets_by_row(split: Split, row_numbers: np.ndarray) -> np.ndarray:
    """Indices into SETS. Of each shortest period, the last rows are test and those before eval."""
    shares = [Fraction(share).limit_denominator(10**6) for share in (split.eval, split.test)]
    period = lcm(*(share.denominator for share in shares))
    starts = [int(period * (1 - sum(shares))), int(period * (1 - shares[1]))]
    return np.searchsorted(starts, row_numbers % period, side="right")
