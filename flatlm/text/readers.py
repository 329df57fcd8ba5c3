"""One file to records: text, JSON Lines, JSON, CSV, TSV, Parquet or Arrow. Each record knows its file and line."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from config import Source
from flatlm.common.console import UserError, first_line
from flatlm.common.textfiles import CHUNK, open_bytes, open_text

MAX_ROW, MAX_NESTING = 2**28, 200  # characters and levels in one record; a plain text file has no limit
HEADER_LINES = 20  # a table's header may stand below a title
NOT_SPACE = re.compile(r"\S")


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str
    continues: bool = False  # the next record is more of the same document


def too_large(where: str) -> UserError:
    return UserError(f"{where}: a row holds at most {MAX_ROW:,} characters, {MAX_NESTING} levels deep. Split it")


def json_record(value: Any, text: str, where: str, source: Source) -> Record:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            level = [x for v in level if isinstance(v, list | dict) for x in (v.values() if isinstance(v, dict) else v)]
        if level:
            raise too_large(where)
    if isinstance(value, str | None):
        return Record({str(source.text_field): value}, where)
    if not isinstance(value, dict):
        raise UserError(f'{where}: a row must be an object such as {{"text": "..."}}, not {value!r:.40}')
    return Record(value, where)


def read_text(path: Path, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    with open_text(path) as file:
        while chunk := file.read(CHUNK):
            yield Record({str(source.text_field): chunk}, str(path), continues=True)
    yield Record({str(source.text_field): ""}, str(path))


def json_values(file: IO[str], path: Path) -> Iterator[tuple[Any, str, int]]:
    """Each item of a top-level array, or each of a run of values, with its text and line. Holds one at a time."""
    decode, text, at, line, ended = json.JSONDecoder(strict=False).raw_decode, "", 0, 1, False
    in_array = expects_comma = False
    while True:
        found = NOT_SPACE.search(text, at)
        start = found.start() if found else len(text)
        line, at, mark = line + text.count("\n", at, start), start, text[start : start + 1]
        if mark and (mark in "]," if in_array else mark in "[\ufeff"):
            in_array, expects_comma, at = mark in "[,", False, at + 1
            continue
        if mark and expects_comma:
            raise UserError(f"{path}, line {line}: not valid JSON: expected a comma or ]. Fix that line")
        try:
            value, end = decode(text, at)
        except RecursionError:
            raise too_large(f"{path}, line {line}") from None
        except ValueError as error:
            if ended and not mark and not in_array:
                return
            stuck, problem = getattr(error, "pos", at), getattr(error, "msg", str(error))
            if ended or (stuck < len(text) - 16 and not problem.startswith("Unterminated")):
                line += text.count("\n", at, stuck)
                raise UserError(f"{path}, line {line}: not valid JSON: {problem}. Fix or remove that row") from None
            if len(text) - at > MAX_ROW:
                raise too_large(f"{path}, line {line}") from None
            more = file.read(max(CHUNK, len(text) - at))
            text, at, ended = text[at:] + more, 0, not more
        else:
            yield value, text[at:end], line
            line, at, expects_comma = line + text.count("\n", at, end), end, in_array


def read_json(path: Path, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    with open_text(path) as file:
        for value, text, line in json_values(file, path):
            record = json_record(value, text, f"{path}, line {line}", source)
            lists = [v for v in record.fields.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
            if len(lists) == 1 and names_any(lists[0][0], wanted) and not names_any(record.fields, wanted):
                for number, item in enumerate(lists[0], 1):  # a wrapper, such as {"version": 1, "data": [...]}
                    yield json_record(item, "", f"{record.where}, item {number}", source)
            else:
                yield record


def read_json_lines(path: Path, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    decode = json.JSONDecoder(strict=False).decode
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
            where = f"{path}, line {number}"
            if len(line) > MAX_ROW:
                raise too_large(where)
            if number == 1 and line.lstrip().startswith("["):  # an array under the wrong extension
                yield from read_json(path, source, wanted)
                return
            try:
                if line := line.strip().lstrip("\ufeff"):  # files joined with `cat` keep their marks
                    yield json_record(decode(line), line, where, source)
            except RecursionError:
                raise too_large(where) from None
            except ValueError as error:
                problem = getattr(error, "msg", error)
                raise UserError(f"{where}: not valid JSON: {problem}. Fix or remove that line") from None


def names_any(names: Iterable[str], wanted: Collection[str]) -> bool:
    return any(name.strip().lower() in wanted for name in names)


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def find_header(lines: list[str], delimiters: str, wanted: Collection[str]) -> tuple[int, str] | None:
    """The line and delimiter of the first header with several columns, or else of the first with one."""
    found = [
        (len(cells) == 1, index, rank)
        for index, line in enumerate(lines)
        for rank, delimiter in enumerate(delimiters)
        if names_any(cells := cells_of(line, delimiter), wanted) and all(len(cell) < 100 for cell in cells)
    ]
    return (min(found)[1], delimiters[min(found)[2]]) if found else None


def read_table(path: Path, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW)
    delimiters = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"
    with open_text(path) as file:
        lines = list(itertools.islice(file, HEADER_LINES))
        first = next((line for line in lines if line.strip()), None)
        if first is None:
            return
        if source.header:
            skipped, names, spaced = 0, source.header, False
            fits = (d for d in delimiters if len(cells_of(first, d)) == len(names))
            delimiter = next(fits, delimiters[0])
        elif header := find_header(lines, delimiters, wanted):
            skipped, delimiter = header[0] + 1, header[1]
            names = [name.strip() for name in cells_of(lines[header[0]], delimiter)]
            spaced = f"{delimiter} " in lines[header[0]]  # if the header has a space there, it is no part of the text
        else:
            raise UserError(
                f"{path} has no column named {' or '.join(sorted(wanted))}. Its first line is {first.strip()[:200]!r}. "
                "Set data.text_field (in eval.py, --text-field) or data.columns. If it has no header, name its "
                "columns: --set 'data.sources=[{path: FILE, header: [text, label]}]'"
            )
        for name in wanted:
            if [n.lower() for n in names].count(name) > 1:
                raise UserError(f"{path}, line {skipped}: two columns are named {name}. Rename one")
        rest = itertools.chain(lines[skipped:], file)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise UserError(f'{where}: {error}. Put such a field in "quotes", and double those inside') from None
            if cells is None:
                return
            if not "".join(cells).strip() or cells == names:
                continue
            if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                raise UserError(
                    f"{where}: {len(cells)} fields, but the header has {len(names)}. "
                    f"Add the missing ones, or quote a field that contains {delimiter!r}"
                )
            yield Record(dict(zip(names, cells, strict=False)), where)


def read_columnar(path: Path, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        compressed = path.suffix.lower() in COMPRESSED
        with pa.BufferReader(open_bytes(path).read()) if compressed else pa.OSFile(str(path)) as file:
            magic = file.read(6)
            file.seek(0)
            if suffix(path) == ".parquet":
                batches = pq.ParquetFile(file).iter_batches(batch_size=256, use_threads=False)
            elif magic == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
            for number, fields in enumerate(itertools.chain.from_iterable(s.to_pylist() for s in slices), 1):
                yield Record(fields, f"{path}, row {number}")
    except (pa.ArrowException, OSError, EOFError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Check that it is whole") from None


COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
READERS: dict[str, Callable[[Path, Source, Collection[str]], Iterator[Record]]] = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], read_text),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], read_json_lines),
    **dict.fromkeys([".csv", ".tsv"], read_table),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], read_columnar),
    ".json": read_json,
}


def suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_file(path: Path, source: Source, wanted: Collection[str]) -> Iterator[Record]:
    """`wanted` are the lower-case names of the columns that the objective can use. An unknown extension is text."""
    return READERS.get(suffix(path), read_text)(path, source, wanted)
