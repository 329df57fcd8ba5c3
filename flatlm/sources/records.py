"""One entry of a data file, where it came from, and how large it may be."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

from config import DataConfig, Source
from flatlm.common.errors import UserError, abridged
from flatlm.common.textfiles import File

MAX_ROW = 2**28  # characters in one record; a plain text file has no limit
MAX_NESTING = 200
MAX_NOTES = 8  # of one source: a folder can hold thousands of files that are doubtful alike
MAX_LISTED = 20  # names in one message


class MissingColumnError(UserError):
    """A row lacks a column that is needed."""


@dataclasses.dataclass
class CompletedSource(Source):
    """A source with all that it takes from the data section."""

    keys: dict[str, str] = dataclasses.field(default_factory=dict)  # see `key_of`
    row_rules: int = 3


def key_of(source: Source, name: str) -> str:
    """Return the config key that decides one of the source's settings: its own, or else the data section's."""
    return getattr(source, "keys", {}).get(name, f"data.{name}")


def setting(source: Source, name: str, value: Any) -> str:
    """Return the `--set` that gives a source this value, ready to be pasted into a shell."""
    key, beside_path = key_of(source, name), key_of(source, "path").removesuffix("path")
    if name not in DataConfig.__dataclass_fields__:  # such as `header`, which only an entry of a list of sources has
        is_entry = "sources." in beside_path
        key, value = (
            (beside_path + name, value) if is_entry else (f"{beside_path}sources", [{"path": source.path, name: value}])
        )
    return "--set " + shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str  # "FILE, line N", "FILE, row N" or "FILE"
    continues: bool = False  # the next record is more of the same document
    problem: str | None = None  # why the row could not be parsed. It then has no fields


def broken(where: str, problem: str, keep: bool) -> Record:
    """A row that cannot be parsed is an error, unless the caller counts such rows against data.max_dropped."""
    if not keep:
        raise UserError(f"{where}: {problem}")
    return Record({}, where, problem=problem)


def numbered(rows: Iterable[dict[str, Any]], where: object, start: int = 0) -> Iterator[Record]:
    return (Record(fields, f"{where}, row {number}") for number, fields in enumerate(rows, start + 1))


def too_large(where: str) -> UserError:
    return UserError(f"{where}: a row holds at most {MAX_ROW:,} characters, {MAX_NESTING} levels deep. Split it")


def check_size(characters: int, where: str) -> None:
    if characters > MAX_ROW:
        raise too_large(where)


def check_nesting(value: Any, text: str, where: str) -> None:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING):
        level = [x for v in level if isinstance(v, list | dict) for x in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise too_large(where)


def lines_of(file: IO[str], path: File) -> Iterator[str]:
    """Refuses an endless line before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW and not line.endswith("\n"):
            raise too_large(f"{path}, line {number}")
        yield line


def shortened(notes: list[str]) -> list[str]:
    notes = list(dict.fromkeys(notes))
    more = [f"{len(notes) - MAX_NOTES:,} more notes on this source's files are not shown"]
    return notes if len(notes) <= MAX_NOTES else notes[:MAX_NOTES] + more


def listed(names: Collection[str]) -> str:
    """Names for a message, which stays short however many there are."""
    shown = ", ".join(abridged(str(name)) for name in list(names)[:MAX_LISTED])
    return shown + (f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else "")


def names_any(names: Iterable[str], wanted: Collection[str]) -> bool:
    return any(name.strip().lower() in wanted for name in names)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]
