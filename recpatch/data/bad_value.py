"""A value that cannot be used, before it is known which file and line it came from."""

import numpy as np
import pyarrow as pa


class BadValue(Exception):
    def __init__(self, row: int, value: object, problem: str) -> None:
        super().__init__(problem)
        self.row, self.value, self.problem = row, value, problem
        self.column = ""

    def describe(self) -> str:
        shown = "an empty value" if self.value in (None, "") else f"{self.value!r:.80}"
        return f"column {self.column!r}: {shown} {self.problem}"


def refuse_where(bad: np.ndarray, column: pa.Array, problem: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise BadValue(row, column[row].as_py(), problem)
