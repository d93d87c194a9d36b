"""Parse the data files into rows on disk, a split at a time, together with other processes."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from recpatch.data.features.parsing import RowParser
from recpatch.data.features.vocabulary import RawIdCollector
from recpatch.data.io import base
from recpatch.data.io.base import Block, FileSplit, Misaligned
from recpatch.data.io.chunk import BadRows, Chunk
from recpatch.data.io.source import DataSource
from recpatch.data.prepare.file_lock_jobs import run_once_across_processes
from recpatch.data.rows import Rows, write_rows
from recpatch.errors import UserError
from recpatch.utils.filesystem import FileInfo

# Takes a line about the progress. It is called often, and may raise to stop the work.
Heartbeat = Callable[[str], None]

_MAX_EXAMPLES = 3
# Marks a split that turned out to start or end inside a quoted value.
_MISALIGNED = "misaligned"


@dataclass
class ReadingReport:
    """What to tell the user about the files. Caches store it under these field names."""

    skipped_rows: int = 0
    # Descriptions of a few of the skipped rows.
    examples: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: int = 0
    # For each side table, how many of the rows found their key in it.
    matches: dict[str, int] = field(default_factory=dict)

    def add(self, other: "ReadingReport") -> None:
        self.skipped_rows += other.skipped_rows
        self.rows += other.rows
        for name, count in other.matches.items():
            self.matches[name] = self.matches.get(name, 0) + count
        self.examples = [*self.examples, *other.examples][:_MAX_EXAMPLES]
        self.notes = list(dict.fromkeys([*self.notes, *other.notes]))

    def lines(self) -> list[str]:
        lines = []
        if self.skipped_rows:
            lines.append(f"Skipped {self.skipped_rows:,} bad rows, such as:")
        lines += [f"  {example}" for example in self.examples]
        lines += [f"Note: {note}." for note in self.notes]
        for name, count in self.matches.items():
            if unmatched := self.rows - count:
                lines.append(f"Note: {unmatched:,} of {self.rows:,} rows have no match in {name}.")
        return lines

    def save(self, folder: Path) -> None:
        (folder / "report.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "ReadingReport":
        return cls(**json.loads((folder / "report.json").read_text()))


def parse_files(source: DataSource, folder: Path, heartbeat: Heartbeat) -> dict[str, list[Path]]:
    """Parse each split into a folder of its own. Returns each set's folders, in order."""
    files = [(name, info) for name, infos in source.files.items() for info in infos]
    infos = [info for _, info in files]
    splits = [_splits_of(source, info) for info in infos]
    parts = _parse_splits(source, infos, splits, folder, heartbeat)

    # A file with a quoted value across two of its splits is parsed again, as a whole.
    for index, file_parts in enumerate(parts):
        if any((part / _MISALIGNED).exists() for part in file_parts):
            splits[index] = [None]
    parts = _parse_splits(source, infos, splits, folder, heartbeat)

    parts_by_set: dict[str, list[Path]] = {name: [] for name in source.files}
    for (name, _), file_parts in zip(files, parts, strict=True):
        parts_by_set[name] += file_parts
    return parts_by_set


def _splits_of(source: DataSource, info: FileInfo) -> list[FileSplit]:
    # Small files are not even opened, or every rank would touch each of thousands.
    return source.open(info).pieces() if info.size > base.PIECE_BYTES else [None]


def _parse_splits(
    source: DataSource,
    files: list[FileInfo],
    splits: list[list[FileSplit]],
    folder: Path,
    heartbeat: Heartbeat,
) -> list[list[Path]]:
    """Parse the splits that have no folder yet. Returns each file's folders."""
    parser = RowParser(source.config)
    total = sum(map(len, splits))
    jobs: dict[Path, Callable[[Path], object]] = {}
    parts: list[list[Path]] = []
    for index, (info, file_splits) in enumerate(zip(files, splits, strict=True)):
        parts.append([folder / f"raw-{index}-{s[0] if s else 'all'}" for s in file_splits])
        for part, split in zip(parts[-1], file_splits, strict=True):
            status = f"Reading the data: part {len(jobs) + 1} of {total}, {info.name}"
            on_block = partial(heartbeat, status)
            jobs[part] = partial(_parse_split, source, parser, info, split, on_block)
    run_once_across_processes(
        jobs, lambda: heartbeat("Reading the data: waiting for the last parts")
    )
    return parts


def _parse_split(
    source: DataSource,
    parser: RowParser,
    info: FileInfo,
    split: FileSplit,
    on_block: Callable[[], None],
    folder: Path,
) -> None:
    block_parser = _BlockParser(source, parser)

    def slices() -> Iterator[Rows]:
        for block in source.blocks(info, split):
            on_block()
            rows = block_parser.parse(block)
            block_parser.raw_ids.flush(folder)
            if rows is not None:
                yield rows

    try:
        write_rows(folder, slices())
    except Misaligned:
        (folder / _MISALIGNED).touch()
    block_parser.report.save(folder)


class _BlockParser:
    """Parses the blocks of one split, and follows `data.on_bad_row`."""

    def __init__(self, source: DataSource, parser: RowParser) -> None:
        self._source = source
        self._parser = parser
        self._skips_bad_rows = source.config.data.on_bad_row == "skip"
        self.report = ReadingReport()
        self.raw_ids = RawIdCollector(source.config)

    def parse(self, block: Block) -> Rows | None:
        """Return the block's good rows, if it has any."""
        self.report.add(ReadingReport(notes=block.notes))
        for describe in block.bad_rows:
            if not self._skips_bad_rows:
                raise UserError(describe())
            self._count_skipped(1, describe)
        chunk = Chunk.of(block)

        def on_bad_rows(bad: BadRows) -> None:
            if not self._skips_bad_rows:
                raise UserError(self._earliest(chunk, bad).describe()) from None
            self._count_skipped(len(bad.rows), bad.describe)

        _, rows = chunk.convert_good_rows(self._join_and_parse, on_bad_rows)
        return rows

    def _join_and_parse(self, chunk: Chunk) -> Rows:
        joined = self._source.joined(chunk)
        rows = self._parser.parse(joined, self.raw_ids.add)
        self.report.add(ReadingReport(rows=len(joined), matches=joined.matches))
        return rows

    def _count_skipped(self, count: int, describe: Callable[[], str]) -> None:
        # Finding a line's number takes a pass over the file, so each split describes only one.
        examples = [] if self.report.examples else [describe()]
        self.report.add(ReadingReport(count, examples))

    def _earliest(self, chunk: Chunk, bad: BadRows) -> BadRows:
        """Columns are parsed one by one, so a later column may be bad in an earlier row."""
        while bad.rows[0]:
            try:
                self._parser.parse(self._source.joined(chunk.take(np.arange(bad.rows[0]))))
                break
            except BadRows as earlier:
                bad = earlier
        return bad
