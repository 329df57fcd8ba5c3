"""Open text files, compressed or not. The encoding comes from the byte-order mark, else the config, else is UTF-8.

Encodings are never guessed: detectors confuse code pages, and take UTF-8 with one stray byte for a code page.
"""

import codecs
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from xopen import xopen

from flatlm.common.errors import UserError, first_line

Note = Callable[[str], object]  # a callback that receives a warning about a file

CHUNK = 1 << 20
HEAD = 4096  # the number of leading characters used to detect a file's type
BOMS = {  # UTF-32 comes first, because its mark starts with UTF-16's mark
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a bad byte


class File(Protocol):
    """The interface that readers need, which both Path and RemoteFile have."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Any) -> Any: ...


@contextlib.contextmanager
def read_errors(path: File) -> Iterator[None]:
    """Report a failure to open, decompress or parse the file as a UserError that names it."""
    try:
        yield
    except (UserError, ConnectionError, MemoryError):  # a broken connection is retried
        raise
    except Exception as error:  # each decompressor raises its own exception type
        raise UserError(f"cannot read {path} ({first_line(error)}). Check that it is complete and readable") from None


@contextlib.contextmanager
def open_bytes(path: File) -> Iterator[io.BufferedReader]:
    """Yield the file's bytes, decompressed if they are gzip, xz, bzip2 or zstd."""
    with read_errors(path), path.open("rb") as raw:
        raw.raw.name = ""  # make xopen detect compression from the content, since extensions can be wrong
        with xopen(raw, "rb", threads=0) as file:
            yield io.BufferedReader(file, 2**16)  # type: ignore[arg-type]


def encoding_of(file: io.BufferedReader, named: str | None) -> str:
    start = file.peek()
    return next((encoding for mark, encoding in BOMS.items() if start.startswith(mark)), named or "utf-8")


def head_of(file: io.BufferedReader, encoding: str | None) -> str | None:
    head = file.peek()[: 4 * HEAD].decode(encoding_of(file, encoding), errors="replace")[:HEAD]
    controls = len(re.findall("[\0-\6]", head))  # real text has at most a few control characters
    return head if controls <= min(4, len(head) // 4) and not head.startswith(("%PDF", "PK\3\4")) else None


def text_head(path: File, encoding: str | None = None) -> str | None:
    """Return the file's first characters, or None if it is not text."""
    with open_bytes(path) as file:
        return head_of(file, encoding)


def undecodable(encoding: str) -> str:
    name = encoding.removesuffix("-sig").upper()
    return (
        f"not valid {name}. Correct that line, or save the file as UTF-8. If this is a data file in another encoding, "
        "add --set data.encoding=cp1252 for Western European text from Excel (cp1250 for Central European, cp1251 for "
        "Cyrillic)"
    )


def undecodable_line(path: File, encoding: str) -> int:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with open_bytes(path) as file:
        try:
            while chunk := file.read(CHUNK):
                line += decoder.decode(chunk).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, errors="replace").count("\n")
        except UnicodeError:  # UTF-16 that lacks its byte-order mark
            pass
    return line


@contextlib.contextmanager
def open_text(path: File, encoding: str | None = None, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    with open_bytes(path) as file:
        if head_of(file, encoding) is None:
            raise UserError(
                f"{path} is not a text file. Save it as text, JSON Lines, CSV or Parquet. "
                "If it is UTF-16 with no byte-order mark, set data.encoding=utf-16-le, or utf-16-be"
            )
        encoding = encoding_of(file, encoding)
        try:
            yield io.TextIOWrapper(file, encoding, errors)
        except UnicodeError as error:
            problem = f"{path}, line {undecodable_line(path, encoding)}: {undecodable(encoding)}"
            if isinstance(error, UnicodeDecodeError):
                around = error.object[max(0, error.start - 20) : error.end + 20]
                problem += f". Near: {' '.join(around.decode(error.encoding, 'backslashreplace').split())}"
            raise UserError(problem) from None
