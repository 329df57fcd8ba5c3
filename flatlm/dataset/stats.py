"""Count the records of a source that were dropped or changed, and check that the config allows those losses."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from config import DataConfig, Source
from flatlm.common.errors import UserError
from flatlm.sources.records import MissingColumnError, Record, key_of, listed

# These labels are also keys in the token cache's metadata and in stored runs. A "row" in them is a record.
UNUSABLE = "unusable rows dropped"
EMPTY = "empty rows skipped"
NOTHING_TO_LEARN = "rows with nothing to learn skipped"
TOO_LONG = "long rows dropped"
MARKERS = "markers read as control tokens (data.control_tokens=text keeps them as text)"
HOPELESS = 1000  # stop reading a source if this many records at its start are all unusable
STREAM_SHARE, STREAM_ROWS = 0.01, 10  # by default a stream may drop the larger of this share and this count


class Skipped(NamedTuple):
    """A group of records that were skipped for the same reason and have the same non-empty columns."""

    what: str
    columns: tuple[str, ...]
    lack: str  # the error message, if the records lack a required column


def filled_columns(record: Record) -> tuple[str, ...]:
    """Return the names of the columns that hold non-blank text, or a non-empty list or object."""
    return tuple(
        name.strip().lower()
        for name, value in record.fields.items()
        if isinstance(value, str | list | dict) and value and not (isinstance(value, str) and value.isspace())
    )


@dataclasses.dataclass
class Tally:
    """Counts what happened to a source's records while they were tokenized."""

    rows: int = 0  # all records
    kept: int = 0  # usable records
    kept_columns: Counter[str] = dataclasses.field(default_factory=Counter)  # usable records that fill each column
    counts: Counter[Any] = dataclasses.field(default_factory=Counter)  # by label, or by Skipped until `metadata`
    first: dict[Any, str] = dataclasses.field(default_factory=dict)  # where each key of `counts` first occurred
    unused: set[str] = dataclasses.field(default_factory=set)  # columns that the objective does not read
    remarks: list[str] = dataclasses.field(default_factory=list)  # warnings about the source's files
    fitting_length: int = 0  # the smallest data.seq_len that fits every record

    def add(self, what: str | Skipped, where: str, count: int = 1) -> None:
        self.counts[what] += count
        self.first.setdefault(what, where)

    def add_long(self, where: str, fitting_length: int) -> None:
        self.add(TOO_LONG, where)
        self.fitting_length = max(self.fitting_length, fitting_length)

    def keep(self, record: Record) -> None:
        self.kept += 1
        self.kept_columns.update(filled_columns(record))

    def skip(self, what: str, record: Record, read: Collection[str] = (), lack: str = "") -> None:
        """Count a record with nothing to learn in the columns `read`. `settle_skipped` examines its other columns."""
        self.add(Skipped(what, tuple(name for name in filled_columns(record) if name not in read), lack), record.where)

    def fail(self, error: Exception, record: Record) -> None:
        """Count an unreadable record. One that lacks a column may just be empty, since JSON often omits null values."""
        if isinstance(error, MissingColumnError):
            self.skip(EMPTY, record, lack=str(error))
        else:
            self.add(UNUSABLE, f"{record.where}: {error}")

    def merge(self, later: "Tally") -> None:
        self.rows += later.rows
        self.kept += later.kept
        self.kept_columns += later.kept_columns
        self.counts += later.counts
        self.first = later.first | self.first
        self.unused |= later.unused
        self.fitting_length = max(self.fitting_length, later.fitting_length)

    def settle_skipped(self) -> None:
        """Count each group of skipped records as either harmless or unusable.

        A column such as an id or a title is filled in usable records too. A column that is filled mainly in skipped
        records may hold their missing text, so those records count as unusable.
        """
        groups = {group: self.counts.pop(group) for group in list(self.counts) if isinstance(group, Skipped)}
        skipped_columns: Counter[str] = Counter()
        for group, count in groups.items():
            skipped_columns.update(dict.fromkeys(group.columns, count))
        usable = max(self.kept, 1)  # If no record is usable, any column may hold the text.
        for group, count in groups.items():
            where = self.first.pop(group)
            strays = [name for name in group.columns if self.kept_columns[name] < min(skipped_columns[name], usable)]
            if strays or (group.lack and not self.kept_columns):
                problem = f"the record has nothing to train on, unless its text is in these columns: {listed(strays)}"
                advice = "Name the column with data.text_field or data.columns"
                self.add(UNUSABLE, f"{where}: {group.lack or f'{problem}. {advice}'}", count)
            else:
                self.add(group.what, where, count)

    def refuse_if_hopeless(self, source: Source) -> None:
        """Raise an error if the first HOPELESS records are all unusable. Streams are left to `check_dropped`."""
        if self.rows < HOPELESS or self.kept_columns or source.streaming:
            return
        lacking = sum(count for group, count in self.counts.items() if isinstance(group, Skipped) and group.lack)
        if self.counts[UNUSABLE] + lacking >= self.rows:
            self.settle_skipped()
            raise UserError(f"{self.first[UNUSABLE]} (none of the first {self.rows:,} records can be used)")

    def metadata(self, **more: Any) -> dict[str, Any]:
        """Return the counts to store with the tokens, so that a launch from the cache gets the same checks."""
        self.settle_skipped()
        notes = [f"{self.counts[what]:,} {what}, first at {where}" for what, where in self.first.items()]
        if self.unused:
            notes.append(f"these columns are not used: {listed(sorted(self.unused))}")
        return more | {
            "rows": self.rows,
            "counts": {what: count for what, count in self.counts.items() if count},
            "first": self.first,
            "fitting_length": self.fitting_length,
            "notes": [*dict.fromkeys(self.remarks), *sorted(notes)],
        }


def too_long(source: Source, data: DataConfig) -> str:
    return source.too_long or data.too_long


def losses(metadata: dict[str, Any], source: Source, data: DataConfig) -> tuple[int, int]:
    """Return the number of unusable records, and the number that are too long when too_long is "refuse"."""
    counts = Counter(metadata["counts"])
    return counts[UNUSABLE], counts[TOO_LONG] if too_long(source, data) == "refuse" else 0


def check_dropped(
    metadata: dict[str, Any],
    source: Source,
    data: DataConfig,
    before: Sequence[int] = (0, 0),
    others: Iterable[tuple[dict[str, Any], Source]] = (),
) -> list[int]:
    """Raise an error if the source drops more records than the config allows. The advice also covers `others`.

    Return the numbers of records read and dropped. A stream passes them back as `before` when it checks its next block.
    """
    bad, long = losses(metadata, source, data)
    rows, dropped = before[0] + metadata["rows"], before[1] + bad + long
    share = data.max_dropped if source.max_dropped is None else source.max_dropped
    if share is None:
        allowed = max(STREAM_SHARE * rows, min(STREAM_ROWS, rows - 1)) if source.streaming else 0
    else:
        allowed = share * rows + 1e-6
    if dropped <= allowed or not (bad or long):
        return [rows, dropped]

    fitting, needed = metadata["fitting_length"], dropped / rows
    for other_metadata, other in others:
        fitting = max(fitting, other_metadata["fitting_length"])
        needed = max(needed, sum(losses(other_metadata, other, data)) / max(1, other_metadata["rows"]))
    problems = []
    if long:
        key = key_of(source, "too_long")
        problems.append(
            f"{metadata['first'][TOO_LONG]}: {long:,} of {metadata['rows']:,} records are longer than data.seq_len "
            f"({data.seq_len}). Set data.seq_len={fitting}, which fits them all, or {key}=drop, or "
            f"{key}=cut" + (". With --resume, only drop is allowed" if before[0] else "")
        )
    if bad:
        allowance = f"{key_of(source, 'max_dropped')}={math.ceil(100 * needed) / 100:g}"
        advice = f" Fix them, or skip them all with {allowance}" if dropped < rows else ""
        cause = metadata["first"][UNUSABLE].rstrip(".")
        problems.append(f"{cause}. In total, {dropped:,} of {rows:,} records of {source.name} are unusable.{advice}")
    raise UserError("\n".join(problems))
