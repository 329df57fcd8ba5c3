"""Code that all readers share: the Record type, and helpers for the advice in error messages."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from config import DataConfig, Source
from flatlm.common.errors import UserError, abridged

MAX_LISTED = 20  # names in one message
ALL = "all"  # the split name that selects every file
OR_ONLY = "?"  # suffix of a split that the user did not name: a hub dataset with only one split uses that split


class MissingColumnError(UserError):
    """A record lacks a column that the objective needs."""


@dataclasses.dataclass
class CompletedSource(Source):
    """A Source whose unset values have been filled in from the config's data section."""

    keys: dict[str, str] = dataclasses.field(default_factory=dict)  # see `key_of`
    row_rules: int = 3


def key_of(source: Source, name: str) -> str:
    """Return the config key that controls the source's setting `name`: the source's own key, or else data.NAME."""
    return getattr(source, "keys", {}).get(name, f"data.{name}")


def setting(source: Source, name: str, value: Any) -> str:
    """Return a shell-quoted `--set KEY=VALUE` that sets the source's setting `name`, for an error message."""
    key = key_of(source, name)
    if name not in DataConfig.__dataclass_fields__:  # such as `header`, which only a source has
        key = f"data.{'val_' * key_of(source, 'path').startswith('data.val_')}sources.{source.name}.{name}"
    return "--set " + shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str  # "FILE, line N", "FILE, row N" or "FILE"
    continues: bool = False  # True if the next record continues the same document
    problem: str | None = None  # the parse error, if there was one; `fields` is then empty


Shard = Callable[[int], Iterator[Record]]  # yields one file's records, starting at the given record index


def whole_records(records: Iterable[Record]) -> Iterator[Record]:
    """Yield the records, and raise a UserError at the first one that could not be parsed."""
    for record in records:
        if record.problem:
            raise UserError(f"{record.where}: {record.problem}")
        yield record


def numbered(rows: Iterable[dict[str, Any]], where: object, start: int = 0) -> Iterator[Record]:
    return (Record(fields, f"{where}, row {number}") for number, fields in enumerate(rows, start + 1))


def listed(names: Collection[str]) -> str:
    """Join names with commas for a message, showing at most MAX_LISTED of them."""
    shown = ", ".join(abridged(str(name)) for name in list(names)[:MAX_LISTED])
    return shown + (f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else "")


def names_any(names: Iterable[str], wanted: Collection[str]) -> bool:
    return any(name.strip().lower() in wanted for name in names)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]
