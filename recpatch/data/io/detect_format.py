"""Tell a file's format by its contents, and check that it has some columns."""

import re
from collections.abc import Iterable

from recpatch.config.schema.base import KeyPath
from recpatch.config.schema.data import Files
from recpatch.config.schema.root import Config
from recpatch.data.io.base import ColumnRequest, DataFile
from recpatch.data.io.csv_file import CsvFile
from recpatch.data.io.json_file import JsonFile
from recpatch.data.io.parquet_file import ParquetFile
from recpatch.data.io.text_decoding import TextFile
from recpatch.errors import UserError, suggest
from recpatch.utils.filesystem import FileInfo


def open_file(found: FileInfo, options: Files, wanted: ColumnRequest) -> DataFile:
    with found.open() as file:
        magic = file.read(4)
    if magic == b"PAR1" or (magic and found.name.lower().endswith(".parquet")):
        return ParquetFile(found, options, wanted)
    text = TextFile(found, options.format.encoding)
    is_json = text.sample.lstrip().startswith('{"') or re.search(
        r"\.(nd)?jsonl?(\.\w+)?$", found.name.lower()
    )
    opened = (JsonFile if is_json else CsvFile)(found, options, wanted)
    opened.text = text
    return opened


def require_columns(
    config: Config, file: DataFile, wanted: dict[str, KeyPath], elsewhere: Iterable[str] = ()
) -> None:
    for name, key in wanted.items():
        if not (matches := file.matches(name)):
            hint = suggest(name, [*file.column_names(), *(n for n in elsewhere if n != name)])
            if isinstance(file, CsvFile) and not any(map(file.matches, wanted)):
                hint += ". If it has no header, name its columns with the key columns"
            raise config.error(key, f"{file.name} has no column {name!r}; {hint}")
        if len(matches) > 1:
            raise UserError(f"{file.name} has more than one column {name!r}")
