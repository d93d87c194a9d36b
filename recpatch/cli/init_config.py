"""`recpatch init`: a commented config, guessed from the first rows of some data."""

import json
import re
from collections.abc import Callable
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.schema.cross_checks import RECORD_KEYS
from recpatch.config.schema.data import Files
from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.lists import is_list
from recpatch.data.columns.numbers import read_binary_labels, read_numbers
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import BadValue, is_text
from recpatch.data.io.base import ColumnRequest, folded
from recpatch.data.io.csv_file import CsvFile
from recpatch.data.io.detect_format import open_file
from recpatch.errors import UserError, suggest
from recpatch.utils.filesystem import find_files

_LABEL_NAMES = (
    "label",
    "target",
    "y",
    "click",
    "clicked",
    "is_click",
    "liked",
    "converted",
    "rating",
)
_ID_NAME = re.compile(r"(?i:(^|[_. ])(id|key|code|user|item|movie|product|sku|zip)$)|[a-z]I[dD]$")
_TIME_NAME = re.compile(r"time|date|(^|_)ts$|_at$", re.IGNORECASE)


def starting_config(path: str, name: str, label: str | None) -> str:
    file, columns, headerless = _sample(path)
    label = _choose_label(file, columns, label)
    features = [
        line for n, column in columns.items() if n != label for line in _features(n, column)
    ]
    if not any(re.match(r"[^#].*\{type: (id|time)", line) for line in features):
        # A model needs a table, and buckets give numbers one.
        features = [
            re.sub(r"type: number(, transform: log1p)?\}", "type: bucket}", f) for f in features
        ]
    task = "target" if label in RECORD_KEYS else _quoted(label)
    lines = [
        "# Guessed from the first rows. `recpatch check` shows what is in all of them.",
        f"output_dir: {_quoted(f'runs/{name}')}",
        "data:",
        f"  train: {_quoted(path)}",
        "  split: {by: row, eval: 0.1, test: 0.1}  # of every ten rows, the 9th and the 10th",
        *([f"  columns: [{', '.join(columns)}]  # the file has no header"] if headerless else []),
        "features:",
        *(f"  {line}" for line in features),
        "tasks:",
        f"  {task}: {{{_task(label, columns[label])}}}  # --label chooses another column",
        "model: {type: deepfm, embedding_dim: 16, hidden: [256, 128]}  # or dlrm, dcnv2",
        "train:",
        "  batch_size: 1024  # over all ranks together",
        "  epochs: 2",
    ]
    return "\n".join(lines) + "\n"


def _sample(path: str) -> tuple[str, dict[str, pa.Array], bool]:
    files = (open_file(found, Files(), ColumnRequest([])) for found in find_files(".", path))
    if (file := next((file for file in files if file.column_names()), None)) is None:
        raise UserError(f"{path} is empty")
    stored = file.stored_names()
    headerless = isinstance(file, CsvFile) and any(re.fullmatch(r"-?[\d.]+", n) for n in stored)
    options = Files(columns=[f"c{n}" for n in range(1, len(stored) + 1)] if headerless else None)
    names = options.columns or [n for n in file.column_names() if n and len(file.matches(n)) == 1]

    def first_block(numeric: set[str]) -> dict[str, pa.Array]:
        for block in islice(
            open_file(file.found, options, ColumnRequest(names, frozenset(numeric))).read(names), 1
        ):
            if len(block):
                return {name: block.columns[name] for name in names}
        raise UserError(f"{file.name} has no rows")

    # Read twice, since only columns that hold numbers get their decimal commas mended.
    texts = {n: column for n, column in first_block(set()).items() if is_text(column)}
    numeric = {
        n
        for n, c in texts.items()
        if pc.all(pc.match_substring_regex(c, r"^[-+]?[\d.,]+$")).as_py()
    }
    return file.name, first_block(numeric), headerless


def _choose_label(file: str, columns: dict[str, pa.Array], chosen: str | None) -> str:
    if chosen:
        if chosen not in columns:
            raise UserError(f"--label: there is no column {chosen!r}; {suggest(chosen, columns)}")
        return chosen
    named = [name for word in _LABEL_NAMES for name in columns if folded(name) == word]
    binary = [name for name, column in columns.items() if _is_binary(column)]
    if named or len(binary) == 1:
        return (named or binary)[0]
    choices = ", ".join(binary or columns)
    raise UserError(f"{file}: cannot tell what to predict; name one of {choices} with --label")


def _attempt(read: Callable[[], np.ndarray]) -> np.ndarray | None:
    try:
        return read()
    except BadValue:
        return None


def _is_binary(column: pa.Array) -> bool:
    labels = _attempt(lambda: read_binary_labels(column, None, None))
    return labels is not None and {0, 1} <= set(labels)


def _task(name: str, column: pa.Array) -> str:
    keys = f"column: {_quoted(name)}" + ", missing: skip" * bool(column.null_count)
    if _is_binary(column):
        return f"type: binary, {keys}"
    if _attempt(lambda: read_numbers(column)) is not None:
        return f"type: regression, {keys}"
    rarest = min(pc.value_counts(column.drop_null()).to_pylist(), key=lambda seen: seen["counts"])
    return f"type: binary, {keys}, positive: {_quoted(str(rarest['values']))}"


def _features(name: str, column: pa.Array) -> list[str]:
    key = _quoted(name)
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if is_text(column) and pc.all(pc.match_substring_regex(column, r"^\s*\[.*\]\s*$")).as_py():
        return [f"{key}: {{type: id, is_list: true, pooling: mean}}"]
    if is_text(column) and pc.all(pc.match_substring_regex(column, r"^\d\d?/\d\d?/\d{4}")).as_py():
        return [f"# {key}: {{type: time, part: weekday}}  # needs data.format.day_first"]
    if is_list(column.type) and not pa.types.is_nested(column.type.value_type):
        lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
        if pa.types.is_floating(column.type.value_type) and len(lengths) == 1:
            return [f"{key}: {{type: number, length: {lengths[0]}}}"]
        return [f"{key}: {{type: id, pooling: mean}}  # several ids in a row"]
    numbers = _attempt(lambda: read_numbers(column))
    times = _attempt(lambda: read_times(column))
    is_stamp = numbers is None or (
        _TIME_NAME.search(name) and (np.nan_to_num(numbers, nan=1e9) > 1e8).all()
    )
    if is_stamp and times is not None and not np.isnan(times).all():
        return [
            f"{_quoted(f'{name}_{p}')}: {{type: time, column: {key}, part: {p}}}"
            for p in ("hour", "weekday")
        ]
    if numbers is not None and not np.isnan(numbers).all() and not _ID_NAME.search(name):
        is_skewed = np.nanmin(numbers) >= -10 and np.nanmax(numbers) > 20 * (
            1 + abs(np.nanmedian(numbers))
        )
        return [f"{key}: {{type: number{', transform: log1p' * bool(is_skewed)}}}  # or an id?"]
    codes = _attempt(lambda: id_codes(column))
    distinct = 0 if codes is None else len(np.unique(codes[codes != MISSING]))
    if is_text(column) and pc.any(pc.match_substring(column, "|")).as_py():
        return [f'{key}: {{type: id, separator: "|", pooling: mean}}']
    if distinct == 0 or distinct == len(column) > 100:
        return [f"# {key}: {{type: id}}  # left out, as {'all unique' if distinct else 'empty'}"]
    return [f"{key}: {{type: id}}  # {distinct:,} distinct so far; for millions, add hash or zch"]


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w./-]*", text) and text.lower() not in (
        "true",
        "false",
        "null",
    )
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
