"""Applies data.columns, which maps a dataset's columns to the names that flatlm reads, such as `prompt`.

A value of the mapping is a column's name, or a format string such as "Classify: {ticket}".
"""

import difflib
import json
import re
from typing import Any

from config import Source
from flatlm.common.errors import UserError, suggest
from flatlm.posttrain.chat import formats
from flatlm.posttrain.chat.messages import as_text
from flatlm.sources.records import listed, setting

# str.format is not used, since it would follow attributes, and fail on the braces of a JSON example in an instruction.
FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")


def mapping(source: Source) -> dict[str, str | None]:
    return {ours.strip().lower(): theirs for ours, theirs in (source.columns or {}).items()}


def named_in(theirs: str | None) -> list[str]:
    """Return the columns that one value of data.columns reads, in lower case."""
    names = [name for name in FIELD.findall(theirs or "") if name] or [theirs]
    return [name.strip().lower() for name in names if name]


def wanted(source: Source) -> set[str]:
    return formats.COLUMNS | {name for theirs in mapping(source).values() for name in named_in(theirs)}


def of_question(source: Source) -> set[str]:
    """Return the columns that make up a record's question, and so cannot hold its completion."""
    ours = {*formats.PROMPTS, *formats.SYSTEMS, *formats.PASSAGES, *formats.TOOLS, *formats.CHOICES}
    return ours | {name for key, theirs in mapping(source).items() if key in ours for name in named_in(theirs)}


def refuse_unused(unused: set[str], read: set[str], source: Source) -> None:
    """Raise an error if a key of data.columns went unused, because other columns were `read` in its place."""
    if lost := unused & mapping(source).keys():
        kept = {ours: theirs for ours, theirs in mapping(source).items() if ours not in lost}
        raise UserError(
            f"data.columns maps {listed(sorted(lost))}, but the record was read from other columns: "
            f"{listed(sorted(read))}. Map one to null to ignore it, or keep them: {setting(source, 'columns', kept)}"
        )


def check_names(source: Source, form: str) -> None:
    """Reject unknown keys of data.columns. Rewards may read any column, so for prompts only likely typos count."""
    known = {*formats.COLUMNS, *formats.LABELS, *formats.SCORES, *formats.CHOICES, "margin"}
    for ours in mapping(source).keys() - known:
        if form != "prompts" or difflib.get_close_matches(ours, [*formats.PROMPTS, *formats.SYSTEMS], cutoff=0.8):
            raise UserError(
                f"data.columns has the key {ours}, but no objective reads such a column. {suggest(ours, known)} The "
                f"key is flatlm's name and the value is yours, as in {{prompt: your_column}}"
            )


def renamed(fields: dict[str, Any], source: Source, keep_originals: bool = False) -> dict[str, Any]:
    """Return the record with lower-case, mapped names. A mapped column is not read again under its own name."""
    row = {name.strip().lower(): value for name, value in fields.items()}
    mapped = {ours: value_of(ours, theirs, row) for ours, theirs in mapping(source).items() if theirs}
    if not keep_originals:
        gone = {name for ours, theirs in mapping(source).items() for name in [ours, *named_in(theirs)]}
        row = {name: value for name, value in row.items() if name not in gone}
    return row | mapped


def value_of(ours: str, theirs: str, row: dict[str, Any]) -> Any:
    """Return the record's value for the entry `ours: theirs` of data.columns."""

    def cell(name: str) -> Any:
        if name not in row:
            raise UserError(f"there is no field {name}, only {listed(row)}. Correct data.columns")
        return row[name]

    def spelled(field: re.Match[str]) -> str:
        if not field[1]:
            return field[0][0]  # a doubled brace
        value = cell(field[1].strip().lower())
        is_nested = isinstance(value, list | dict)
        return json.dumps(value, ensure_ascii=False, default=str) if is_nested else as_text(value)

    name = theirs.strip().lower()
    if name in row:
        return row[name]
    if any(FIELD.findall(theirs)):
        is_empty = all(formats.is_empty(cell(name)) for name in named_in(theirs))
        return None if is_empty else FIELD.sub(spelled, theirs)
    if ours in formats.SYSTEMS and " " in name and not difflib.get_close_matches(name, row, cutoff=0.8):
        return theirs  # This is not a column's name, but the system prompt of every record.
    return cell(name)
