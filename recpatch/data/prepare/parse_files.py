"""Parse the files into raw rows on disk, a piece at a time, together with other processes."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from recpatch.data.features.parsing import parse
from recpatch.data.features.vocabulary import RawIdCollector
from recpatch.data.io import base
from recpatch.data.io.base import Block, FileSplit, Misaligned
from recpatch.data.io.chunk import BadRows, Chunk
from recpatch.data.io.source import DataSource
from recpatch.data.prepare.file_lock_jobs import run_once_across_processes
from recpatch.data.rows import Rows, write_rows
from recpatch.errors import UserError
from recpatch.utils.filesystem import FileInfo

_EXAMPLES = 3
# Takes a word on what is going on. It is called often, and may raise to stop the work.
Heartbeat = Callable[[str], None]


@dataclass
class ReadingReport:
    skipped_rows: int = 0
    examples: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: int = 0
    # For each side table, how many of the rows found their key in it.
    matches: dict[str, int] = field(default_factory=dict)

    def add(self, other: "ReadingReport") -> None:
        self.skipped_rows += other.skipped_rows
        self.rows += other.rows
        self.matches |= {name: self.matches.get(name, 0) + n for name, n in other.matches.items()}
        self.examples = [*self.examples, *other.examples][:_EXAMPLES]
        self.notes = list(dict.fromkeys([*self.notes, *other.notes]))

    def lines(self) -> list[str]:
        skipped = [f"Skipped {self.skipped_rows:,} bad rows, such as:"] if self.skipped_rows else []
        lacking = {name: self.rows - n for name, n in self.matches.items() if n < self.rows}
        joins = [
            f"{n:,} of {self.rows:,} rows have no match in {name}" for name, n in lacking.items()
        ]
        notes = [f"Note: {note}." for note in (*self.notes, *joins)]
        return [*skipped, *(f"  {example}" for example in self.examples), *notes]

    def save(self, folder: Path) -> None:
        (folder / "report.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "ReadingReport":
        return cls(**json.loads((folder / "report.json").read_text()))


class PartsWriter:
    def __init__(self, source: DataSource, folder: Path, heartbeat: Heartbeat) -> None:
        self._source, self._folder, self._heartbeat = source, folder, heartbeat

    def write(self) -> dict[str, list[Path]]:
        """Each set's folders of raw rows, in order."""
        files = [(name, found) for name, of_set in self._source.files.items() for found in of_set]
        pieces = [self._pieces(found) for _, found in files]
        parts = self._run(files, pieces)
        for index, of_file in enumerate(parts):
            if any((part / "misaligned").exists() for part in of_file):
                pieces[index] = [None]
        parts = self._run(files, pieces)
        return {
            name: [
                part
                for (of_set, _), of_file in zip(files, parts, strict=True)
                for part in of_file
                if of_set == name
            ]
            for name in self._source.files
        }

    def _pieces(self, found: FileInfo) -> list[FileSplit]:
        # Small files are not even opened, or every rank would touch each of thousands.
        return self._source.open(found).pieces() if found.size > base.PIECE_BYTES else [None]

    def _run(
        self, files: list[tuple[str, FileInfo]], pieces: list[list[FileSplit]]
    ) -> list[list[Path]]:
        by_file = [
            {
                self._folder / f"raw-{index}-{piece[0] if piece else 'all'}": (found, piece)
                for piece in of_file
            }
            for index, ((_, found), of_file) in enumerate(zip(files, pieces, strict=True))
        ]
        jobs = {folder: job for of_file in by_file for folder, job in of_file.items()}
        run_once_across_processes(
            {
                folder: partial(
                    self._parse, *job, f"Reading the data: part {number} of {len(jobs)}"
                )
                for number, (folder, job) in enumerate(jobs.items(), 1)
            },
            lambda: self._heartbeat("Reading the data: waiting for the last parts"),
        )
        return [list(of_file) for of_file in by_file]

    def _parse(self, found: FileInfo, piece: FileSplit, status: str, scratch: Path) -> None:
        report, spellings = ReadingReport(), RawIdCollector()

        def rows() -> Iterator[Rows]:
            for block in self._source.blocks(found, piece):
                self._heartbeat(f"{status}, {found.name}")
                yield from self._parse_block(block, report, spellings)
                spellings.flush(scratch)

        try:
            write_rows(scratch, rows())
        except Misaligned:
            (scratch / "misaligned").touch()
        report.save(scratch)

    def _parse_block(
        self, block: Block, report: ReadingReport, spellings: RawIdCollector
    ) -> Iterator[Rows]:
        def refuse(count: int, describe: Callable[[], str]) -> None:
            if self._source.config.data.on_bad_row == "error":
                raise UserError(describe())
            # Finding a line's number takes a pass over the file, so each piece names only one.
            report.add(ReadingReport(count, [] if report.examples else [describe()]))

        report.add(ReadingReport(notes=block.notes))
        for describe in block.bad_rows:
            refuse(1, describe)
        chunk = Chunk.of(block)
        while len(chunk):
            try:
                parsed = parse(self._source.config, self._source.joined(chunk), spellings)
            except BadRows as bad:
                rows, describe = bad.rows, bad.describe
            else:
                report.add(ReadingReport(rows=len(chunk), matches=chunk.matches))
                yield parsed
                return
            if self._source.config.data.on_bad_row == "error":
                describe = self._earliest(chunk, rows[0], describe)
            refuse(len(rows), describe)
            chunk = chunk.without(rows)

    def _earliest(self, chunk: Chunk, row: int, describe: Callable[[], str]) -> Callable[[], str]:
        """Columns are read one by one, and a later one may be bad in an earlier row."""
        try:
            if row:
                above = chunk.without(np.arange(row, len(chunk)))
                parse(self._source.config, self._source.joined(above), RawIdCollector())
        except BadRows as bad:
            return self._earliest(chunk, bad.rows[0], bad.describe)
        return describe
