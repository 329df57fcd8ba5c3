"""Opens a text file however it was saved: compressed or not, in any usual encoding, with any line endings."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from flatlm.common.console import UserError, first_line, warn

CHUNK = 1 << 20
BOMS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_bytes(path: Path) -> Any:
    """The file's bytes, decompressed if its content (not its name) says gzip or zstd."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic == b"\x28\xb5\x2f\xfd":
        import pyarrow

        return pyarrow.input_stream(str(path), compression="zstd")
    return path.open("rb")


def sniff(head: bytes) -> str | None:
    """The encoding that a file's first bytes suggest, or None if they are not text."""
    for bom, encoding in BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(1, len(head) / 20) and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    controls = sum(head.count(byte) for byte in range(7))  # text may have a stray one, but no more
    return None if controls > 4 or head.startswith((b"%PDF", b"PK\x03\x04")) else "utf-8"


def undecodable_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while chunk := file.read(CHUNK):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return None


def find_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        encoding = sniff(file.read(4096))
    if encoding is None:
        raise UserError(f"{path} is not a text file. Save it as text, JSON Lines, CSV or Parquet")
    line = undecodable_line(path, encoding)
    if line is None:
        return encoding
    if encoding == "utf-8" and undecodable_line(path, "cp1252") is None:
        warn(f"{path} is not UTF-8 (line {line}), so it is read as Windows-1252. If it is neither, save it as UTF-8")
        return "cp1252"
    raise UserError(f"{path}, line {line}: these bytes are not valid {encoding}. Save the file as UTF-8")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    try:
        encoding = find_encoding(path)  # reads the whole file, so damage is found before any of it is used
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Check that it is whole and readable") from None
    with io.TextIOWrapper(open_bytes(path), encoding=encoding) as file:
        yield file
