"""`recpatch init`: guess a commented config from the first rows of some data."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.cross_checks import RECORD_KEYS
from recpatch.config.schema.data import Files
from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.lists import is_list
from recpatch.data.columns.numbers import read_binary_labels, read_numbers
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import BadValue, is_text
from recpatch.data.io.base import ColumnRequest, DataFile, folded
from recpatch.data.io.csv_file import CsvFile
from recpatch.data.io.detect_format import open_file
from recpatch.errors import UserError, suggest
from recpatch.utils.filesystem import FileInfo, find_files

# In order of preference.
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


@dataclass(frozen=True)
class _Sample:
    """The first rows of the first file that is not empty."""

    file_name: str
    columns: dict[str, pa.Array]
    has_header: bool


def starting_config(path: str, name: str, label: str | None) -> str:
    """Return the YAML of a config for the data at `path`, whose run is called `name`.

    `label` is the column to predict. It is guessed if it is not given.
    """
    sample = _read_sample(path)
    label = _choose_label(sample, label)
    task_name = "target" if label in RECORD_KEYS else _yaml_text(label)
    task_options = _task_options(label, sample.columns[label])
    lines = [
        "# Guessed from the first rows. `recpatch check` shows what is in all of them.",
        f"output_dir: {_yaml_text(f'runs/{name}')}",
        "data:",
        f"  train: {_yaml_text(path)}",
        "  split: {by: row, eval: 0.1, test: 0.1}  # of every ten rows, the 9th and the 10th",
    ]
    if not sample.has_header:
        lines.append(f"  columns: [{', '.join(sample.columns)}]  # the file has no header")
    lines += [
        "features:",
        *(f"  {line}" for line in _all_feature_lines(sample, label)),
        "tasks:",
        f"  {task_name}: {{{task_options}}}  # --label chooses another column",
        "model: {type: deepfm, embedding_dim: 16, hidden: [256, 128]}  # or dlrm, dcnv2",
        "train:",
        "  batch_size: 1024  # over all ranks together",
        "  epochs: 2",
    ]
    return "\n".join(lines) + "\n"


def _read_sample(path: str) -> _Sample:
    file = _first_file_with_columns(path)
    stored_names = file.stored_names()
    has_number_as_name = any(re.fullmatch(r"-?[\d.]+", name) for name in stored_names)
    has_header = not (isinstance(file, CsvFile) and has_number_as_name)
    if has_header:
        names = [name for name in file.column_names() if name and len(file.matches(name)) == 1]
        options = Files()
    else:
        names = [f"c{number}" for number in range(1, len(stored_names) + 1)]
        options = Files(columns=names)

    # Read twice, because decimal commas are converted only in columns that are known as numeric.
    columns = _first_block(file.found, options, ColumnRequest(names))
    numeric = [name for name in names if _all_match(columns[name], r"^[-+]?[\d.,]+$")]
    columns = _first_block(file.found, options, ColumnRequest(names, frozenset(numeric)))
    return _Sample(file.name, columns, has_header)


def _first_file_with_columns(path: str) -> DataFile:
    for file_info in find_files(".", path):
        file = open_file(file_info, Files(), ColumnRequest([]))
        if file.column_names():
            return file
    raise UserError(f"{path} is empty")


def _first_block(
    file_info: FileInfo, options: Files, request: ColumnRequest
) -> dict[str, pa.Array]:
    block = next(open_file(file_info, options, request).read(request.names), None)
    if block is None or len(block) == 0:
        raise UserError(f"{file_info.name} has no rows")
    return {name: block.columns[name] for name in request.names}


def _choose_label(sample: _Sample, requested: str | None) -> str:
    columns = sample.columns
    if requested:
        if requested not in columns:
            hint = suggest(requested, columns)
            raise UserError(f"--label: there is no column {requested!r}; {hint}")
        return requested
    for usual_name in _LABEL_NAMES:
        for name in columns:
            if folded(name) == usual_name:
                return name
    binary_columns = [name for name, column in columns.items() if _is_binary(column)]
    if len(binary_columns) == 1:
        return binary_columns[0]
    choices = ", ".join(binary_columns or columns)
    raise UserError(
        f"{sample.file_name}: cannot tell what to predict; name one of {choices} with --label"
    )


def _task_options(name: str, column: pa.Array) -> str:
    options = f"column: {_yaml_text(name)}"
    if column.null_count:
        options += ", missing: skip"
    if _is_binary(column):
        return f"type: binary, {options}"
    if _try_read(read_numbers, column) is not None:
        return f"type: regression, {options}"
    value_counts = pc.value_counts(column.drop_null()).to_pylist()
    rarest = min(value_counts, key=lambda entry: entry["counts"])["values"]
    return f"type: binary, {options}, positive: {_yaml_text(str(rarest))}"


def _is_binary(column: pa.Array) -> bool:
    try:
        labels = read_binary_labels(column, at_least=None, positive=None)
    except BadValue:
        return False
    return {0, 1} <= set(labels)


def _all_feature_lines(sample: _Sample, label: str) -> list[str]:
    lines = []
    for name, column in sample.columns.items():
        if name != label:
            lines += _feature_lines(name, column)
    if any(re.match(r"[^#].*\{type: (id|time)", line) for line in lines):
        return lines
    # A model needs at least one embedding table, and buckets give the numbers one.
    return [re.sub(r"type: number(, transform: log1p)?\}", "type: bucket}", line) for line in lines]


def _feature_lines(name: str, column: pa.Array) -> list[str]:
    """Guess the features of one column. One that cannot be used as it is becomes a comment."""
    key = _yaml_text(name)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if _all_match(column, r"^\s*\[.*\]\s*$"):
        return [f"{key}: {{type: id, is_list: true, pooling: mean}}"]
    if _all_match(column, r"^\d\d?/\d\d?/\d{4}"):
        return [f"# {key}: {{type: time, part: weekday}}  # needs data.format.day_first"]
    if is_list(column.type) and not pa.types.is_nested(column.type.value_type):
        return [_list_feature_line(key, column)]
    numbers = _try_read(read_numbers, column)
    if _holds_times(name, column, numbers):
        return [
            f"{_yaml_text(f'{name}_{part}')}: {{type: time, column: {key}, part: {part}}}"
            for part in ("hour", "weekday")
        ]
    if numbers is not None and not np.isnan(numbers).all() and not _ID_NAME.search(name):
        return [_number_feature_line(key, numbers)]
    return [_id_feature_line(key, column)]


def _holds_times(name: str, column: pa.Array, numbers: np.ndarray | None) -> bool:
    if numbers is not None:
        # Numbers are times only under a fitting name, and if none is before 1973.
        are_large = (numbers[~np.isnan(numbers)] > 1e8).all()
        if not (_TIME_NAME.search(name) and are_large):
            return False
    times = _try_read(read_times, column)
    return times is not None and not np.isnan(times).all()


def _list_feature_line(key: str, column: pa.Array) -> str:
    lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
    if pa.types.is_floating(column.type.value_type) and len(lengths) == 1:
        return f"{key}: {{type: number, length: {lengths[0]}}}"
    return f"{key}: {{type: id, pooling: mean}}  # several ids in a row"


def _number_feature_line(key: str, numbers: np.ndarray) -> str:
    has_long_tail = np.nanmax(numbers) > 20 * (1 + abs(np.nanmedian(numbers)))
    if has_long_tail and np.nanmin(numbers) >= -10:
        return f"{key}: {{type: number, transform: log1p}}  # or an id?"
    return f"{key}: {{type: number}}  # or an id?"


def _id_feature_line(key: str, column: pa.Array) -> str:
    if is_text(column) and pc.any(pc.match_substring(column, "|")).as_py():
        return f'{key}: {{type: id, separator: "|", pooling: mean}}'
    codes = _try_read(id_codes, column)
    distinct = 0 if codes is None else len(np.unique(codes[codes != MISSING]))
    if distinct == 0:
        return f"# {key}: {{type: id}}  # left out, as empty"
    if distinct == len(column) and distinct > 100:
        return f"# {key}: {{type: id}}  # left out, as all unique"
    return f"{key}: {{type: id}}  # {distinct:,} distinct so far; for millions, add hash or zch"


def _try_read(read: Callable[[pa.Array], np.ndarray], column: pa.Array) -> np.ndarray | None:
    try:
        return read(column)
    except BadValue:
        return None


def _all_match(column: pa.Array, pattern: str) -> bool:
    """Whether the column is text, has values, and all of them match."""
    return is_text(column) and bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())


def _yaml_text(text: str) -> str:
    """Quote `text`, unless YAML is sure to read it as a string anyway."""
    is_keyword = text.lower() in ("true", "false", "null")
    if re.fullmatch(r"[A-Za-z_][\w./-]*", text) and not is_keyword:
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())
