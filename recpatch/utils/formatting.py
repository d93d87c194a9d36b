"""Tables and numbers for a terminal."""

import time
from collections.abc import Callable, Iterable, Sequence


def format_value(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def printable(text: str) -> str:
    """Spell out control characters, which would otherwise drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns of text are set flush left, the others flush right."""
    rows = list(rows)
    cells = [[format_value(value) for value in row] for row in (header, *rows)]
    for column in range(len(header)):
        width = max(len(row[column]) for row in cells)
        is_text = any(isinstance(row[column], str) for row in rows)
        for row in cells:
            row[column] = row[column].ljust(width) if is_text else row[column].rjust(width)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def slow_progress(every_s: float = 5.0) -> Callable[[str], None]:
    """A function that prints what it is given, but only once work has gone on for a while."""
    last = time.monotonic()

    def show(status: str) -> None:
        nonlocal last
        if time.monotonic() - last > every_s:
            last = time.monotonic()
            print(printable(status), flush=True)

    return show
