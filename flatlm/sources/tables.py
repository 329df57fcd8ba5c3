"""CSV and TSV as spreadsheets and scripts write them: any usual delimiter, a title above the header, quotes or none."""

import csv
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from config import Source
from flatlm.common.errors import UserError
from flatlm.common.textfiles import File, open_text
from flatlm.sources.records import Record, broken, check_size, lines_of, listed, names_any, setting

HEADER_LINES = 20  # a table's header may stand below a title
MAX_QUOTED = 2**25  # characters of a row that runs over several lines. A longer one has an unclosed quote
QUOTING_SAMPLE = 2**22  # characters from which a TSV's quoting is told
NO_DELIMITER = "\x1f"  # ASCII's unit separator, for a table of one column
QUOTING_ADVICE = 'Put such a field in "quotes", and double those inside'
csv.field_size_limit(2**31 - 1)  # whole rows are checked instead


class NoHeaderError(UserError):
    """No line at the top of a table names a column that is wanted."""


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int = 0  # 0 if the file has none
    spaced: bool = False  # it has a space after the delimiter, so that space is no part of a cell


def is_tsv(path: File) -> bool:
    return ".tsv" in path.name.lower()


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def find_header(lines: list[str], delimiters: str, wanted: Collection[str], strict: bool) -> tuple[int, str] | None:
    """The line and delimiter of the first header with several columns, or else of the first with one."""
    found = [
        (index, delimiter, len(cells))
        for index, line in enumerate(lines)
        for delimiter in delimiters
        if names_any(cells := cells_of(line, delimiter), wanted) and all(len(cell) < 100 for cell in cells)
        if not (strict and is_inside_table(lines[:index], delimiter, len(cells)))
    ]
    for index, delimiter, width in found:
        # Below a header of one column, a sentence such as "image, text, sound" is a row.
        is_row = found[0][0] < index and not is_table(lines[index:], delimiter, width)
        if width > 1 and not is_row:
            return index, delimiter
    # With one column, a comma is text: Excel leaves it unquoted where the separator is a semicolon.
    return (found[0][0], NO_DELIMITER) if found else None


def is_inside_table(above: list[str], delimiter: str, width: int) -> bool:
    """Whether a line above is as wide, and so no title. A spreadsheet pads a title with empty cells."""
    return width > 1 and any(len(cells_of(line.rstrip(f"{delimiter} \r\n"), delimiter)) == width for line in above)


def is_table(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether most rows below the first line are as wide as it."""
    widths = [len(cells) for cells in csv.reader(lines[1:], delimiter=delimiter, skipinitialspace=True) if cells]
    return widths.count(width) > len(widths) / 2


def read_header(lines: list[str], path: File, source: Source, wanted: Collection[str]) -> Header:
    delimiters = "\t,;|" if is_tsv(path) else ",;\t|"
    first = next(line for line in lines if line.strip())
    if source.header and len(source.header) == 1:
        return Header(source.header, NO_DELIMITER)
    if source.header:
        fitting = (d for d in delimiters if len(cells_of(first, d)) == len(source.header or []))
        return Header(source.header, next(fitting, delimiters[0]))
    found = find_header(lines, delimiters, wanted, strict=source.odd_files != "allow")
    if not found:
        if source.columns:
            missing, advice = f"of the columns of {source.columns}", "Give its own with --set 'data.columns={...}'"
        else:
            missing = f"of the columns that can be read ({listed(sorted(wanted))})"
            advice = (
                "For plain text, name the column with data.text_field (in eval.py, --text-field). Chats, pairs and "
                "groups need their objective (sft, dpo, grpo), and data.columns for other names"
            )
        cells = max((cells_of(first, delimiter) for delimiter in delimiters), key=len)
        names = [f"column{number}" for number in range(1, len(cells) + 1)]
        names[cells.index(max(cells, key=len))] = str(source.text_field)
        raise NoHeaderError(
            f"{path} has none {missing}. Its first line is {first.strip()[:200]!r}. If that is no header, name the "
            f"columns, as in {setting(source, 'header', names)}. {advice}"
        )
    index, delimiter = found
    names = [name.strip() for name in cells_of(lines[index], delimiter)]
    return Header(names, delimiter, index + 1, spaced=f"{delimiter} " in lines[index])


def quotes_are_text(path: File, source: Source, header: Header) -> bool:
    """TSV often has no quoting. It is so if each line is a whole row, and quoting would break or join some."""
    width = len(header.names)

    def body() -> Iterator[str]:
        with open_text(path, source.encoding) as file:
            yield from itertools.islice(lines_of(file, path), header.line, None)

    if header.delimiter != "\t" and not (header.delimiter == NO_DELIMITER and is_tsv(path)):
        return False
    last, size = header.line, 0  # of the lines that decide
    for line in body():
        if line.strip() and line.count("\t") + 1 != width:
            return False
        last, size = last + 1, size + len(line)
        if size > QUOTING_SAMPLE and source.odd_files != "allow":
            break
    try:
        rows = itertools.takewhile(lambda row: row[0] <= last, rows_of(body(), header, False))
        return any(width > 1 and "\n" in cell for _, cells in rows for cell in cells)
    except csv.Error:
        return True


def read_table(path: File, source: Source, wanted: Collection[str], keep_broken: bool = False) -> Iterator[Record]:
    with open_text(path, source.encoding) as file:
        lines = lines_of(file, path)
        top = list(itertools.islice(lines, HEADER_LINES))
        if not any(line.strip() for line in top):
            if any(line.strip() for line in lines):
                raise UserError(f"{path} starts with {HEADER_LINES} empty lines. Remove them")
            return
        header = read_header(top, path, source, wanted)
        names = [name.lower() for name in header.names]
        for name in wanted:
            if names.count(name) > 1:
                raise UserError(f"{path}, line {header.line}: two columns are named {name}. Rename one")
        unquoted = quotes_are_text(path, source, header)
        where = f"{path}, line {header.line + 1}"
        try:
            for line, cells in rows_of(itertools.chain(top[header.line :], lines), header, unquoted, keep_broken):
                check_size(sum(map(len, cells)), where)
                if isinstance(cells, str):
                    yield broken(where, f"{cells}. {QUOTING_ADVICE}", keep_broken)
                elif "".join(cells).strip() and cells != header.names:  # files that were joined repeat the header
                    yield as_record(cells, header, where, keep_broken)
                where = f"{path}, line {line + 1}"
        except csv.Error as error:
            raise UserError(f"{where}: {error}. {QUOTING_ADVICE}") from None


def rows_of(
    lines: Iterator[str], header: Header, unquoted: bool, keep_broken: bool = False
) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's last line, and its cells. With `keep_broken`, each line that bad quoting costs gives the reason."""
    pending = 0  # characters read of the current row

    def counted() -> Iterator[str]:
        nonlocal pending
        for line in lines:
            if pending > MAX_QUOTED:
                raise csv.Error(f"a quotation mark is not closed within {MAX_QUOTED:,} characters")
            pending += len(line)
            yield line

    quoting = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    options: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.spaced, "quoting": quoting}
    reader = csv.reader(counted(), strict=True, **options)
    while True:
        before = reader.line_num
        try:
            if (cells := next(reader, None)) is None:
                return
            yield header.line + reader.line_num, cells
        except csv.Error as error:
            if not keep_broken or pending > MAX_QUOTED:
                raise
            for line in range(before, reader.line_num):
                yield header.line + line + 1, str(error)
        pending = 0


def as_record(cells: list[str], header: Header, where: str, keep_broken: bool) -> Record:
    names = header.names
    if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
        advice = f"Add the missing ones, or quote a field that contains {header.delimiter!r}"
        return broken(where, f"{len(cells)} fields, but the header has {len(names)}. {advice}", keep_broken)
    return Record(dict(zip(names, cells, strict=False)), where)
