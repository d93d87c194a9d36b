"""What a run shows: a progress bar on a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any

from tqdm import tqdm

from recpatch.runs.metrics_log import scalars
from recpatch.utils.formatting import format_table, format_value, printable

_SECONDS_BETWEEN_PLAIN_LINES = 5


class Console:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._last_line = -float("inf")
        self._bar = tqdm(
            initial=first_step,
            total=total_steps,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            leave=False,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}",
        )

    def say(self, text: str) -> None:
        tqdm.write(text, sys.stdout)
        sys.stdout.flush()

    def advance(self) -> None:
        self._bar.update()

    def show(self, record: dict[str, Any]) -> None:
        step = record["step"]
        if record["split"] != "train":
            hidden = ("step", "epoch", "elapsed_s", "rows")
            shown = [f"{k} {format_value(v)}" for k, v in scalars(record) if k not in hidden]
            self.say(printable(f"step {step} {record['split']}: {', '.join(shown)}"))
            return
        state = f"loss {record['loss']:.4f}, {record['rows_per_s']:,.0f} rows/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(state)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = time.monotonic()
            left = tqdm.format_interval(record["elapsed_s"] * (self._total_steps / step - 1))
            self.say(f"step {step}/{self._total_steps}: {state}, {left} left")

    def close(self) -> None:
        self._bar.close()


def metrics_table(sets: dict[str, dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """The header and the rows, with a column for each set."""
    columns = [dict(scalars(metrics)) for metrics in sets.values()]
    names = dict.fromkeys(name for column in columns for name in column)
    return ["metric", *sets], [[name, *(column.get(name) for column in columns)] for name in names]


def summarize(result: dict[str, Any], folder: str) -> str:
    sets = {name: result[name] for name in ("eval", "test") if result.get(name)}
    blocks = [format_table(*metrics_table(sets))] if sets else []
    ranks = (
        [r["rank"], r["host"], r["rows"], r["rows_per_s"], r["data_wait_s"], r["peak_memory_mb"]]
        for r in result["ranks"]
    )
    header = ["rank", "host", "rows", "rows/s", "data wait (s)", "peak memory (MB)"]
    blocks.append(format_table(header, ranks))
    return "\n" + "\n\n".join([*blocks, f"Results are in {printable(folder)}"])
