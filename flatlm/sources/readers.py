"""Read one text, JSON Lines, JSON, CSV, TSV, Parquet or Arrow file into records, each with its file and line.

The same readers parse local, downloaded and streamed files, so all three give the same documents. They take files as
people save them: JSON inside a wrapper, or a table with any common delimiter, a title above the header or no quoting.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

from config import Source
from flatlm.common.errors import UserError
from flatlm.common.textfiles import CHUNK, UNDECODED, File, open_text, text_head, undecodable
from flatlm.sources.records import Record, key_of, listed, names_any, setting

Reader = Callable[[File, Source, Collection[str]], Iterator[Record]]
Value = tuple[Any, str]  # a parsed JSON value, and its file and line

MAX_ROW = 2**28  # characters in one record; a plain text file has no limit
MAX_NESTING = 200  # levels of lists and objects in one record
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
TOKEN_FILES = (".bin", ".npy")
NOTEBOOK = ".ipynb"  # a notebook is JSON, but is read as one text document
COPY = re.compile(r"\.(\d+|bak|backup|old|orig)")  # as in a.jsonl.1
JSON_START = re.compile(r'\s*(\[[\s\[]*\{\s*|\{ ?)"')
JSON_KEY = re.compile(r'"([^"]*)"\s*:')
DECODER = json.JSONDecoder(strict=False)  # strict=False allows a raw tab in a string
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined with `cat` keep their byte-order marks
MESSAGE_LIST = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:')
LOOKAHEAD = 16  # characters; a number, an escape or a word such as `false` may continue in the next chunk
HEADER_LINES = 20  # lines searched for the header, which may be below a title
QUOTING_SAMPLE = 2**22  # characters examined to decide whether a TSV uses quoting
NO_DELIMITER = "\x1f"  # ASCII's unit separator, used as the delimiter of a one-column table
csv.field_size_limit(MAX_ROW)


def too_large(where: str) -> UserError:
    return UserError(f"{where}: a record is limited to {MAX_ROW:,} characters and {MAX_NESTING} levels. Split it")


def lines_of(file: IO[str], path: File) -> Iterator[str]:
    """Yield the file's lines. A line longer than MAX_ROW raises an error before it can fill the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW and not line.endswith("\n"):
            raise too_large(f"{path}, line {number}")
        yield line


def read_text(path: File, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    """Yield a text file as one document, in chunks. A file that holds only whitespace yields nothing."""
    field = str(source.text_field)
    with open_text(path, source.encoding) as file:
        first = file.read(CHUNK)
        if len(first) < CHUNK and not first.strip():
            return
        for chunk in itertools.chain([first], iter(lambda: file.read(CHUNK), "")):
            yield Record({field: chunk}, str(path), continues=True)
    yield Record({field: ""}, str(path))


def parse(text: str, start: int, where: str) -> tuple[Any, int, str]:
    """Parse the value at `start`. Return the value, the position where parsing stopped, and the error text or ""."""
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_large(where) from None
    except ValueError as error:
        problem = getattr(error, "msg", str(error))
        return None, len(text) if problem.startswith("Unterminated") else getattr(error, "pos", start), problem
    level = [value] if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING else []
    for _ in range(MAX_NESTING if level else 0):
        level = [x for v in level if isinstance(v, list | dict) for x in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise too_large(where)
    return value, end, ""


def is_row(value: Any, wanted: Collection[str]) -> bool:
    return isinstance(value, dict) and names_any(value, wanted)


class Scanner:
    """An incremental JSON parser that holds little more than one value in memory.

    ijson gives no line numbers, rejects the NaN that Python writes, and silently replaces an unpaired surrogate.
    """

    def __init__(self, file: IO[str], path: File) -> None:
        self.file, self.path = file, path
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def read_more(self) -> bool:
        if more := self.file.read(max(CHUNK, len(self.text) - self.at)):  # doubling keeps a long record linear in time
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end. At least CHUNK characters are buffered."""
        while True:
            found = NOT_SPACE.search(self.text, self.at)
            self.move_to(found.start() if found else len(self.text))
            if len(self.text) - self.at >= CHUNK or not self.read_more():
                return found[0] if found else ""

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise UserError(f"{self.where}: not valid JSON: expected {mark}. Fix or remove that record")
        self.at += 1

    def value(self) -> Value:
        self.peek()
        where = self.where
        while True:
            value, end, problem = parse(self.text, self.at, where)
            if end - self.at > MAX_ROW:
                raise too_large(where)
            if end < len(self.text) - LOOKAHEAD or not self.read_more():
                break
        self.move_to(end)
        if problem:
            raise UserError(f"{self.where}: not valid JSON: {problem}. Fix or remove that record")
        return value, where

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once before each member of an array or object. The caller must read that member."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.expect(closing)

    def rows(self, wanted: Collection[str]) -> Iterator[Value]:
        """Yield the next value, or the records inside it if it is a wrapper such as {"version": 1, "data": [...]}."""
        is_object, where = self.peek() == "{", self.where
        value, end, _ = parse(self.text, self.at, where)
        if is_row(value, wanted):
            self.move_to(end)
            yield value, where
        else:
            yield from self.unwrapped(wanted) if is_object else [self.value()]

    def unwrapped(self, wanted: Collection[str]) -> Iterator[Value]:
        """Yield the records in a wrapper object, or else the object itself. It may be huge, so read it by member."""
        where, wrapper = self.where, None
        fields: dict[str, Any] = {}
        for _ in self.members("{", "}"):
            key = str(self.value()[0])
            self.expect(":")
            is_list = self.peek() == "["
            items = (self.value() for _ in (self.members("[", "]") if is_list else [None]))
            first = list(itertools.islice(items, 1))
            holds_rows = is_list and first and is_row(first[0][0], wanted)
            if wrapper and (holds_rows or names_any([key], wanted)):
                raise UserError(f"{self.where}: both {wrapper} and {key} may hold records. Save them as two files")
            if holds_rows and not names_any([*fields, key], wanted):
                wrapper = key
                yield from itertools.chain(first, items)
            else:
                fields[key] = [item for item, _ in [*first, *items]] if is_list else first[0][0]
        if not wrapper:
            yield fields, where


def json_record(value: Any, where: str, source: Source) -> Record:
    if isinstance(value, str | None):
        return Record({str(source.text_field): value}, where)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return Record({"messages": value}, where)
    if isinstance(value, dict):
        return Record(value, where)
    return Record({}, where, problem=f'a record must be an object such as {{"text": "..."}}, not {value!r:.40}')


def read_json(path: File, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    """Read a .json file. If most of its first lines are records, use JSON Lines, where a bad line spoils no other."""
    with open_text(path, source.encoding, "replace") as file:
        lines = [line.strip("\ufeff \t") for line in file.read(CHUNK).split("\n", 20)[:20] if line.strip()]
    rows = [line for line in lines if line.endswith("}") and is_row(parse(line, 0, str(path))[0], wanted)]
    if len(rows) > max(1, len(lines) / 2) and lines[0].startswith("{"):
        yield from read_json_lines(path, source, wanted)
        return
    with open_text(path, source.encoding) as file:
        scanner = Scanner(file, path)
        while mark := scanner.peek():
            for _ in scanner.members("[", "]") if mark == "[" else [None]:
                yield from (json_record(value, where, source) for value, where in scanner.rows(wanted))


def read_json_lines(path: File, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    head = text_head(path, source.encoding) or ""
    if head.lstrip().startswith("[") and not ("messages" in wanted and MESSAGE_LIST.match(head)):
        yield from read_json(path, source, wanted)  # The file is a JSON array, despite its extension.
        return
    with open_text(path, source.encoding, "surrogateescape") as file:  # a bad byte then spoils only its line
        for number, line in enumerate(lines_of(file, path), 1):
            where = f"{path}, line {number}"
            if not line.isascii() and UNDECODED.search(line):
                yield Record({}, where, problem=undecodable(file.encoding))
            elif line := line.strip().lstrip("\ufeff").lstrip():
                value, end, problem = parse(line, 0, where)
                if problem or end < len(line):
                    problem = f"not valid JSON: {problem or 'Extra data'}. Fix or remove that line"
                yield Record({}, where, problem=problem) if problem else json_record(value, where, source)


class NoHeaderError(UserError):
    """None of the first lines of a table names a column that the objective reads."""


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int = 0  # the header's line number, or 0 if the file has no header
    spaced: bool = False  # True if a space follows each delimiter; that space is not part of the cell

    def reader(self, lines: Iterable[str], quoting: Any = csv.QUOTE_MINIMAL) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, quoting=quoting, strict=True)


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def possible_headers(top: list[str], delimiters: str, wanted: Collection[str], strict: bool) -> Iterator[Header]:
    """Yield each line that names a wanted column. `strict` skips a line if one above has as many cells: it is data."""
    for (index, line), delimiter in itertools.product(enumerate(top), delimiters):
        cells = cells_of(line, delimiter)
        # A spreadsheet pads a title with empty cells.
        widths_above = (len(cells_of(above.rstrip(f"{delimiter} \r\n"), delimiter)) for above in top[:index])
        if names_any(cells, wanted) and all(len(cell) < 100 for cell in cells):
            if not (strict and len(cells) > 1 and len(cells) in widths_above):
                yield Header([cell.strip() for cell in cells], delimiter, index + 1, spaced=f"{delimiter} " in line)


def find_header(top: list[str], path: File, source: Source, wanted: Collection[str]) -> Header:
    """Use the source's `header` if set, else the first header line with several columns, else the first with one."""
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    first = next(line for line in top if line.strip())
    if names := source.header:
        fitting = next((d for d in delimiters if len(cells_of(first, d)) == len(names)), delimiters[0])
        return Header(names, fitting if len(names) > 1 else NO_DELIMITER)
    found = list(possible_headers(top, delimiters, wanted, strict=source.odd_files != "allow"))
    for header in (header for header in found if len(header.names) > 1):
        # Under a one-column header, a line like "image, text, sound" is data, unless most later lines have as many
        # cells.
        below = csv.reader(top[header.line :], delimiter=header.delimiter, skipinitialspace=True)
        widths = [len(cells) for cells in below if cells]
        if header.line == found[0].line or widths.count(len(header.names)) > len(widths) / 2:
            return header
    if found:  # With one column, a comma is text: Excel does not quote it in locales that separate with semicolons.
        return Header(found[0].names, NO_DELIMITER, found[0].line)
    cells = max((cells_of(first, delimiter) for delimiter in delimiters), key=len)
    names = [f"column{number}" for number in range(1, len(cells) + 1)]
    names[cells.index(max(cells, key=len))] = str(source.text_field)
    raise NoHeaderError(
        f"{path} has none of the columns that can be read ({source.columns or listed(sorted(wanted))}). Its first line "
        f"is {first.strip()[:200]!r}. If the file has no header, add {setting(source, 'header', names)}"
        ". For plain text, name the column with data.text_field (in eval.py, --text-field). For chats, pairs or "
        "groups, set the objective (sft, dpo or grpo), and map other column names with data.columns"
    )


def quotes_are_text(path: File, source: Source, header: Header) -> bool:
    """Return True if a TSV is unquoted: each line is a complete row, and parsing quotes would break or merge rows."""

    def body() -> Iterator[str]:
        with open_text(path, source.encoding) as file:
            yield from itertools.islice(lines_of(file, path), header.line, None)

    if header.delimiter != "\t" and not (header.delimiter == NO_DELIMITER and ".tsv" in path.name.lower()):
        return False
    width, count, size = len(header.names), 0, 0  # the number of lines in the sample, and of characters in them
    for line in body():
        if line.strip() and line.count("\t") + 1 != width:
            return False
        count, size = count + 1, size + len(line)
        if size > QUOTING_SAMPLE and source.odd_files != "allow":
            break
    reader = header.reader(body())
    try:
        rows = itertools.takewhile(lambda _: reader.line_num <= count, reader)
        return any(width > 1 and "\n" in cell for cells in rows for cell in cells)
    except csv.Error:
        return True


def read_table(path: File, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    with open_text(path, source.encoding) as file:
        lines = lines_of(file, path)
        top = list(itertools.islice(lines, HEADER_LINES))
        if not any(line.strip() for line in top):
            if any(line.strip() for line in lines):
                raise UserError(f"{path} starts with {HEADER_LINES} empty lines. Remove them")
            return
        header = find_header(top, path, source, wanted)
        names = header.names
        if twice := [name for name in wanted if [own.lower() for own in names].count(name) > 1]:
            raise UserError(f"{path}, line {header.line}: two columns are named {twice[0]}. Rename one")
        quoting = csv.QUOTE_NONE if quotes_are_text(path, source, header) else csv.QUOTE_MINIMAL
        reader = header.reader(itertools.chain(top[header.line :], lines), quoting)
        while True:
            first = header.line + reader.line_num + 1
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:  # Count every line that the bad quoting swallowed: each may be a record.
                problem = f'{error}. Put such a field in "quotes", and double any quotes inside it'
                for number in range(first, header.line + reader.line_num + 1):
                    yield Record({}, f"{path}, line {number}", problem=problem)
                continue
            if not "".join(cells).strip() or cells == names:  # concatenated files repeat the header
                continue
            where = f"{path}, line {first}"
            if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                advice = f"Add any missing fields, and quote any field that contains {header.delimiter!r}"
                yield Record({}, where, problem=f"{len(cells)} fields, but the header has {len(names)}. {advice}")
            else:
                yield Record(dict(zip(names, cells, strict=False)), where)


READERS: dict[str, Reader] = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], read_text),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], read_json_lines),
    **dict.fromkeys([".csv", ".tsv"], read_table),
    ".json": read_json,
}
COLUMNAR = {".parquet", ".arrow", ".feather"}  # formats that can be read from any row on
ROW_FILES = COLUMNAR | {extension for extension, reader in READERS.items() if reader is not read_text}


def suffix(path: File | str) -> str:
    """Return the extension that gives a file's format, such as .jsonl for a.jsonl.gz.1. A str is a bare file name."""
    name = path if isinstance(path, str) else path.name
    extensions = [f".{part}" for part in name.lower().strip(".").split(".")[1:]]
    return next((e for e in reversed(extensions) if e not in COMPRESSED and not COPY.fullmatch(e)), "")


def choose_reader(path: File, source: Source, wanted: Collection[str]) -> Reader:
    """Choose a reader by extension. With an unknown extension, detect JSON Lines by content, or else read text."""
    extension = suffix(path)
    if extension in ROW_FILES:
        return READERS[extension]
    head = text_head(path, source.encoding) or ""
    cells = [cell.strip('"') for cell in re.split("[,;\t]", head.partition("\n")[0].strip())]
    if is_json := JSON_START.match(head) and extension != NOTEBOOK:
        may_be_text = str(source.text_field).lower() in wanted
        if not may_be_text or not extension or (extension not in READERS and names_any(JSON_KEY.findall(head), wanted)):
            return read_json_lines
    if (is_json or (len(cells) > 1 and names_any(cells, wanted))) and source.odd_files != "allow":
        raise UserError(
            f"{path} starts like {'JSON' if is_json else 'a table'}, but is named like plain text. If it holds "
            "records, rename it to .jsonl, .csv or .tsv. To train on the raw text, set "
            f"{key_of(source, 'odd_files')}=allow"
        )
    if source.streaming:
        raise UserError(
            f"{path} is a single text document, and only files of records, such as JSON Lines, can be streamed. "
            f"Exclude it with a glob, or use {setting(source, 'streaming', False)}"
        )
    return read_text


def read_file(path: File, source: Source, wanted: Collection[str], start: int = 0) -> Iterator[Record]:
    """Yield the file's records from index `start` on. `wanted` holds the objective's column names, in lower case."""
    if suffix(path) in COLUMNAR:
        from flatlm.sources.columnar import read_columnar

        return read_columnar(path, start)
    return itertools.islice(choose_reader(path, source, wanted)(path, source, wanted), start, None)
