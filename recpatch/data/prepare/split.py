"""Which set each row of `data.train` belongs to."""

from collections.abc import Iterable
from fractions import Fraction
from math import lcm

import numpy as np
import pyarrow as pa

from recpatch.config.schema.data import Split
from recpatch.config.schema.root import Config
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import BadValue
from recpatch.data.features.statistics import Quantiles

SETS = ("train", "eval", "test")


def sets_by_row(split: Split, row_numbers: np.ndarray) -> np.ndarray:
    """Indices into SETS. Of each shortest period, the last rows are test and those before eval."""
    shares = [Fraction(share).limit_denominator(10**6) for share in (split.eval, split.test)]
    period = lcm(*(share.denominator for share in shares))
    starts = [int(period * (1 - sum(shares))), int(period * (1 - shares[1]))]
    return np.searchsorted(starts, row_numbers % period, side="right")


def time_limits(config: Config, times: Iterable[np.ndarray]) -> list[float]:
    """The first times of the eval and of the test set. Rows of one time stay together."""
    split = config.data.split
    if split.eval or split.test:
        sample = Quantiles()
        for part in times:
            sample.add(part)
        return list(sample.at([1 - split.eval - split.test, 1 - split.test]))
    test = _limit(config, "test_from", np.inf)
    if (first := _limit(config, "eval_from", test)) > test:
        raise config.error(("data", "split", "eval_from"), "must come before test_from")
    return [first, test]


def _limit(config: Config, key: str, default: float) -> float:
    if (value := getattr(config.data.split, key)) is None:
        return default
    try:
        return float(read_times(pa.array([value]), config.data.day_first)[0])
    except BadValue as bad:
        raise config.error(("data", "split", key), f"{value!r} {bad.problem}") from None
