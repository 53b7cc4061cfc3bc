"""From an uploaded file to plain files, whatever it is packed in and however its text is encoded."""

import codecs
import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import IO, TextIO

import charset_normalizer
from django.conf import settings

from core.imports.errors import Unreadable

MB = 2**20
MAX_NESTING = 2
MAX_MEMBERS = 1000
ENCODINGS = ["utf_8", "cp1252"]
WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # Each of their line breaks has a zero byte.
DETECTION_BYTES = 8 * MB  # A file may not fit in memory.
# A multi-byte character, except for the bytes that Windows-1252 text has too, as in `groß“` or `été »`.
UTF_8_CHARACTER = re.compile(rb"(?![\xc9\xdf]|[\xd7\xe9]\xa0)([\xc2-\xdf]|[\xe0-\xf4][\x80-\xbf])[\x80-\xbf]")
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    b"%PDF": "a PDF",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
}
DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError)


@dataclass(frozen=True)
class UnpackedFile:
    name: str
    path: Path
    is_workbook: bool = False
    is_parquet: bool = False

    @cached_property
    def encoding(self) -> str:
        with self.path.open("rb") as file:
            sample = file.read(DETECTION_BYTES)
        # Plausibility is judged on the header: the measure is made for prose, and takes `€2` for noise.
        candidates = ENCODINGS + WIDE_ENCODINGS if b"\0" in sample else ENCODINGS
        match = charset_normalizer.from_bytes(
            sample, steps=1, chunk_size=16, threshold=1.5, cp_isolation=candidates
        ).best()
        # UTF-8 with one stray byte is valid Windows-1252. It must fail at that byte, not garble every name.
        if sample.startswith(codecs.BOM_UTF8) or self._has_utf_8_character():
            return "utf_8_sig"
        if not match:
            raise Unreadable(f"{self.name} is not text. Use CSV, TSV, XLSX, JSON or Parquet.")
        # A long file may have its first accent past the sample.
        return "cp1252" if match.encoding == "utf_8" and sample.isascii() else match.encoding

    def _has_utf_8_character(self) -> bool:
        with self.path.open("rb") as file:
            lines = filterfalse(bytes.isascii, iter(lambda: file.readline(MB), b""))
            return any(UTF_8_CHARACTER.search(line) for line in lines if b"\0" not in line)  # Not UTF-16.

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Raises Unreadable, with its line, when a byte that cannot be decoded is read."""
        try:
            with self.path.open(encoding=self.encoding, newline="") as file:
                yield file
        except UnicodeDecodeError:
            number = 1
            with self.path.open(encoding=self.encoding, errors="replace") as file:
                while block := file.read(MB):
                    before, bad_byte, _ = block.partition("\ufffd")
                    number += before.count("\n")
                    if bad_byte:
                        break
            raise Unreadable(
                f"Line {number:,} of {self.name} is not in the encoding of the other lines. Save it as UTF-8."
            ) from None

    @cached_property
    def head(self) -> str:
        with self.open_text() as file:
            return file.read(64_000).lstrip("\ufeff \t\r\n")

    def whole_text(self) -> str:
        """All of the text, for JSON, YAML and other formats that cannot be streamed."""
        if self.path.stat().st_size > settings.MAX_DOCUMENT_BYTES:
            raise too_large(self.name, settings.MAX_DOCUMENT_BYTES, "for JSON and YAML")
        with self.open_text() as file:
            return file.read().lstrip("\ufeff").rstrip("\x1a\0")


def too_large(name: str, limit: int, scope: str) -> Unreadable:
    return Unreadable(f"{name} is larger than the limit of {limit / MB:,.0f} MB {scope}.")


def too_many_rows(name: str) -> Unreadable:
    return Unreadable(f"{name} has more than the limit of {settings.MAX_FILE_ROWS:,} rows.")


class Unpacker:
    """Writes what is packed into `folder`, and counts it against one limit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.bytes_left = settings.MAX_UNPACKED_BYTES
        self.files = 0

    def parts(self, name: str, path: Path, depth: int = 0) -> Iterator[UnpackedFile]:
        if not depth and path.stat().st_size > settings.MAX_UPLOAD_BYTES:
            raise too_large(name, settings.MAX_UPLOAD_BYTES, "as sent")
        with path.open("rb") as file:
            magic = file.read(4)
        if other := OTHER_FORMATS.get(magic):
            raise Unreadable(f"{name} is {other}. Save it as CSV or XLSX.")
        if not magic.startswith((b"\x1f\x8b", b"PK\x03\x04", b"PK\x05\x06")):
            yield UnpackedFile(name, path, is_parquet=magic == b"PAR1")
            return
        if depth > MAX_NESTING:
            raise Unreadable(f"{name} is packed more than {MAX_NESTING} times over. Unpack it first.")
        try:
            if magic.startswith(b"PK"):
                yield from self._members(name, path, depth)
            else:
                with gzip.open(path) as packed:
                    yield from self.parts(name.removesuffix(".gz"), self._write(name, packed), depth + 1)
        except DAMAGE as error:
            raise Unreadable(f"{name} is damaged or cut off, and cannot be unpacked: {error}") from None

    def _members(self, name: str, path: Path, depth: int) -> Iterator[UnpackedFile]:
        with zipfile.ZipFile(path) as archive:
            members, names = archive.infolist(), archive.namelist()
            if sum(member.file_size for member in members) > self.bytes_left:
                raise too_large(name, settings.MAX_UNPACKED_BYTES, "when unpacked")
            if "xl/workbook.xml" in names:
                yield UnpackedFile(name, path, is_workbook=True)
                return
            if {"content.xml", "xl/workbook.bin", "word/document.xml"} & set(names):
                raise Unreadable(f"{name} is an office file of another format. Save it as CSV or XLSX.")
            if len(members) > MAX_MEMBERS:
                raise Unreadable(f"{name} holds more than the limit of {MAX_MEMBERS:,} files.")
            for member in sorted(members, key=lambda member: member.filename):
                inside = PurePosixPath(member.filename)
                if member.is_dir() or inside.name.startswith((".", "~$")) or "__MACOSX" in inside.parts:
                    continue
                if member.flag_bits & 1:
                    raise Unreadable(f"{name} is protected by a password. Unpack it first.")
                with archive.open(member) as packed:
                    yield from self.parts(inside.name, self._write(name, packed), depth + 1)

    def _write(self, name: str, packed: IO[bytes] | gzip.GzipFile) -> Path:
        self.files += 1
        path, lines, unbroken = self.folder / str(self.files), 0, 0
        with path.open("wb") as file:
            while chunk := packed.read(MB):
                self.bytes_left -= file.write(chunk)
                # These end most bombs long before the limit on size does.
                breaks = chunk.count(b"\n") or chunk.count(b"\r")
                lines, unbroken = lines + breaks, 0 if breaks else unbroken + len(chunk)
                if self.bytes_left < 0:
                    raise too_large(name, settings.MAX_UNPACKED_BYTES, "when unpacked")
                if unbroken > settings.MAX_DOCUMENT_BYTES:
                    raise too_large(f"A line of {name}", settings.MAX_DOCUMENT_BYTES, "when unpacked")
                if lines > 2 * settings.MAX_FILE_ROWS:
                    raise too_many_rows(name)
        return path
