"""Values that cannot be used, before it is known which file and line they came from."""

import numpy as np
import pyarrow as pa


class BadValue(Exception):
    def __init__(self, rows: np.ndarray, first_value: object, problem: str) -> None:
        super().__init__(problem)
        self.rows, self.value, self.problem = rows, first_value, problem
        self.column = ""

    def describe(self) -> str:
        shown = "an empty value" if self.value in (None, "") else f"{self.value!r:.80}"
        return f"column {self.column!r}: {shown} {self.problem}"


def raise_where(bad: np.ndarray, column: pa.Array, problem: str) -> None:
    if bad.any():
        rows = np.flatnonzero(bad)
        raise BadValue(rows, column[int(rows[0])].as_py(), problem)


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def mask(condition: pa.Array) -> np.ndarray:
    return condition.fill_null(False).to_numpy(zero_copy_only=False)
