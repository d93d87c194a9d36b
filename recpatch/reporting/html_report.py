"""One page that needs no network and runs no script."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from recpatch.reporting.console import metrics_table
from recpatch.runs.metrics_log import read_records
from recpatch.utils.atomic_io import atomic_write_text
from recpatch.utils.formatting import format_value

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d8dee4; }
p { color: #59636e; margin-top: .3rem; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: .5rem; }
.wide, pre { overflow-x: auto; }
svg { width: 100%; height: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #eaeef2; }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere; }
.shard { min-width: 6rem; padding: .2rem .3rem; }
.whole { position: relative; height: 1.5rem; background: #eaeef2; }
.whole div { position: absolute; background: #1f77b4; min-width: 2px; }
pre { background: #f6f8fa; padding: 1rem; }
"""


def write_report(folder: Path, result: dict[str, Any]) -> None:
    from recpatch.reporting import charts  # matplotlib takes a second to load.

    records, ranks = list(read_records(folder)), result["ranks"]
    sets = {name: result[name] for name in ("eval", "test") if result.get(name)}
    best = (
        f"; the results are those of step {result['best_step']:,}" if "best_step" in result else ""
    )
    count = f"{len(ranks)} rank{'s' * (len(ranks) > 1)}"
    by_rank = _table(
        ["rank", "host", "rows", "rows/s", "data wait (s)", "peak memory (MB)"],
        (
            [r[k] for k in ("rank", "host", "rows", "rows_per_s", "data_wait_s", "peak_memory_mb")]
            for r in ranks
        ),
    )
    sections = {
        "Results": sets and _table(*metrics_table(sets)),
        "Loss and metrics": _grid(charts.curves(records)),
        "Calibration": _grid(charts.calibration(result["calibration"])),
        "Throughput": _grid(charts.throughput(records, ranks)) + by_rank,
        "Which rank holds which table": result["shards"] and _placement(result),
        "Zero-collision tables": _grid(charts.zch(records)),
        "Config": f"<pre>{escape((folder / 'config.yaml').read_text('utf-8'))}</pre>",
    }
    body = "\n".join(f"<h2>{title}</h2>\n{html}" for title, html in sections.items() if html)
    page = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(folder.name)}</title>
<style>{_STYLE}</style>
<h1>{_text(folder.name)}</h1>
<p>{result["steps"]:,} steps, finished on {count}{best}.</p>
{body}
</html>
"""
    atomic_write_text(folder / "report.html", page)


def _text(value: object) -> str:
    return escape(format_value(value))


def _grid(charts: Iterable[str]) -> str:
    drawn = "".join(charts)
    return drawn and f'<div class="charts">{drawn}</div>'


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return _laid_out(header, ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows))


def _laid_out(header: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "".join(f"<tr>{row}</tr>\n" for row in (head, *rows))
    return f'<div class="wide"><table>\n{body}</table></div>'


def _placement(result: dict[str, Any]) -> str:
    ranks, rows = range(result["world_size"]), []
    for name, shards in result["shards"].items():
        size = [max(shard[axis][1] for shard in shards) for axis in ("rows", "columns")]
        cells = [f"<td>{_text(value)}</td>" for value in (name, *size, result["sharding"][name])]
        for rank in ranks:
            boxes = "".join(_box(shard, *size) for shard in shards if shard["rank"] == rank)
            cells.append(f'<td class="shard"><div class="whole">{boxes}</div></td>')
        rows.append("".join(cells))
    key = (
        "<p>A grey bar is a whole table, its rows from left to right. The rank holds the blue.</p>"
    )
    return key + _laid_out(
        ["table", "rows", "width", "sharding", *(f"rank {n}" for n in ranks)], rows
    )


def _box(shard: dict[str, Any], rows: int, columns: int) -> str:
    (left, right), (top, bottom) = shard["rows"], shard["columns"]
    if left >= right or top >= bottom:
        return ""
    place = f"left:{left / rows:.2%};width:{(right - left) / rows:.2%};"
    place += f"top:{top / columns:.2%};height:{(bottom - top) / columns:.2%}"
    hint = f"rows {left:,} to {right - 1:,}, columns {top} to {bottom - 1}"
    return f'<div style="{place}" title="{hint}"></div>'
