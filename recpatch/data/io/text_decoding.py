"""A text file as blocks of whole UTF-8 lines, whatever its compression and encoding."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import pyarrow as pa

from recpatch.data.io import base
from recpatch.data.io.base import FileSplit, Misaligned
from recpatch.errors import UserError
from recpatch.utils.filesystem import FileInfo

MAX_LINE_BYTES = 2**24
BLOCK_BYTES = 2**22
_SAMPLE_BYTES = 2**18
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh1": "bz2", b"BZh9": "bz2"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zX": "an xz archive",
}

# How many of some bytes are whole records.
Cutter = Callable[[bytes], int]


def whole_lines(data: bytes) -> int:
    return data.rfind(b"\n") + 1


@dataclass(frozen=True)
class Lines:
    data: bytes
    # The number of the first, as an editor counts. It takes a pass over the file, so it is lazy.
    first: Callable[[], int]

    def after(self, skipped: int, rest: bytes) -> "Lines":
        return Lines(rest, lambda: self.first() + skipped)


class TextFile:
    def __init__(self, found: FileInfo, encoding: str | None) -> None:
        self._found, self._chosen_encoding = found, encoding
        with found.open() as file:
            magic = file.read(4)
        for start, kind in _OTHER_FORMATS.items():
            if magic.startswith(start):
                raise UserError(f"{found.name} is {kind}; unpack it, or save it as CSV")
        self.compression = next((n for m, n in _COMPRESSIONS.items() if magic.startswith(m)), None)

    @cached_property
    def encoding(self) -> str:
        """Of the start. Windows-1252 may still turn up later in a file that began as ASCII."""
        if self._chosen_encoding:
            return self._chosen_encoding
        head = self._head
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-32" if head.startswith(codecs.BOM_UTF32_LE) else "utf-16"
        if head[:200].count(0) > len(head[:200]) // 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        return "utf-8" if _is_utf8(head[: whole_lines(head)]) or _has_utf8(head) else "cp1252"

    @cached_property
    def sample(self) -> str:
        """The first lines. At least one, however long."""
        first = next(self.blocks(None, whole_lines, _SAMPLE_BYTES), None)
        return "" if first is None else first.data.decode()

    def pieces(self) -> list[FileSplit]:
        """Ranges of bytes. Each holds the lines that start in it."""
        step = base.PIECE_BYTES
        if (
            self.compression
            or self._is_wide
            or self._ends_lines_with_cr
            or self._found.size <= step
        ):
            return [None]
        return [(start, start + step) for start in range(0, self._found.size, step)]

    def blocks(self, piece: FileSplit, cut: Cutter, size: int | None = None) -> Iterator[Lines]:
        pending, lines = b"", 0

        def number(lines: int) -> Callable[[], int]:
            return lambda: 1 + lines + before()

        def next_line() -> int:
            return number(lines + pending.count(b"\n"))()

        before = cache(lambda: self._lines_before(piece, cut))
        for data in self._utf8(piece, size or BLOCK_BYTES, next_line):
            pending += data
            if end := cut(pending):
                yield Lines(pending[:end], number(lines))
                pending, lines = pending[end:], lines + pending.count(b"\n", 0, end)
            if len(pending) > MAX_LINE_BYTES:
                break
        if pending and piece:
            raise Misaligned
        if pending:
            where = f"{self._found.name}, line {number(lines)()}"
            raise UserError(
                f"{where}: a quote is never closed; if it is text, set format.quotes: false"
            )

    @cached_property
    def _head(self) -> bytes:
        with self._open() as stream:
            return stream.read(2**16)

    @property
    def _is_wide(self) -> bool:
        return self.encoding.startswith(("utf-16", "utf-32"))

    @cached_property
    def _ends_lines_with_cr(self) -> bool:
        return self._head.count(b"\r") > 2 * self._head.count(b"\n")

    def _lines_before(self, piece: FileSplit, cut: Cutter) -> int:
        """Raises Misaligned if the piece's first line turns out to be part of a quoted value."""
        if not piece or not piece[0]:
            return 0
        return sum(lines.data.count(b"\n") for lines in self.blocks((0, piece[0]), cut))

    def _utf8(self, piece: FileSplit, size: int, line: Callable[[], int]) -> Iterator[bytes]:
        """Runs of whole lines, each of which ends in a line feed."""
        decoder = codecs.getincrementaldecoder(self.encoding)("replace") if self._is_wide else None
        rest, at_start = b"", not piece or not piece[0]
        for data in self._bytes(piece, size):
            data = decoder.decode(data).encode() if decoder else data
            rest += data.replace(b"\r", b"\n") if self._ends_lines_with_cr else data
            if at_start:
                rest, at_start = rest.removeprefix(codecs.BOM_UTF8), False
            if end := whole_lines(rest):
                yield self._recoded(rest[:end], line)
                rest = rest[end:]
            if len(rest) > MAX_LINE_BYTES:
                raise UserError(
                    f"{self._found.name}, line {line()}: longer than {MAX_LINE_BYTES:,} bytes"
                )
        if rest := rest.rstrip(b"\x1a"):  # DOS's mark for the end of a file.
            yield self._recoded(rest + b"\n", line)

    def _recoded(self, data: bytes, line: Callable[[], int]) -> bytes:
        if self._is_wide or data.isascii():
            return data
        encoding = self._chosen_encoding or (
            "utf-8" if _is_utf8(data) or _has_utf8(data) else "cp1252"
        )
        try:
            return data.decode(encoding).encode()
        except UnicodeDecodeError as error:
            number = line() + data.count(b"\n", 0, error.start)
            raise UserError(
                f"{self._found.name}, line {number}: not {encoding}; set format.encoding"
            ) from None

    def _bytes(self, piece: FileSplit, size: int) -> Iterator[bytes]:
        with self._open() as stream:
            if piece is None:
                yield from iter(lambda: stream.read(size), b"")
                return
            if piece[0]:
                stream.seek(piece[0] - 1)
                stream.readline(MAX_LINE_BYTES + 1)
            data = b"\n"
            while stream.tell() < piece[1] and (
                data := stream.read(min(size, piece[1] - stream.tell()))
            ):
                yield data
            if not data.endswith(b"\n"):
                yield stream.readline(MAX_LINE_BYTES + 1)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._found.open() as raw:
            try:
                yield pa.CompressedInputStream(raw, self.compression) if self.compression else raw
            except OSError as error:
                raise UserError(f"{self._found.name}: cannot be read to its end: {error}") from None


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _has_utf8(data: bytes) -> bool:
    """Whether most of what is not ASCII is UTF-8, so that the rest is damage and not cp1252."""
    text = re.sub(rb"[\x00-\x7f]+", b" ", data).decode(errors="replace").replace(" ", "")
    return 2 * text.count("\N{REPLACEMENT CHARACTER}") <= len(text)
