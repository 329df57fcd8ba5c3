"""Writing a sweep's tables and files. Users' names stay text in them, and an earlier report is never overwritten."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flatlm.common.console import one_line, say
from flatlm.common.files import write_text


def new_folder(path: Path) -> Path:
    """Make `path`, or if that is taken the first of path-2, path-3 ... that is not."""
    names: Iterator[Path] = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    while True:
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            path = next(names)


def set_aside(folder: Path, patterns: list[str]) -> None:
    """Move an earlier report's files into a folder of their own."""
    if files := [path for pattern in patterns for path in folder.glob(pattern)]:
        earlier = new_folder(folder / "earlier")
        for path in files:
            path.rename(earlier / path.name)
        say(f"the earlier report is now in {earlier}")


def as_csv(rows: list[dict[str, Any]]) -> str:
    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.startswith(("=", "+", "-", "@", "\t")) + one_line(cell)  # or a spreadsheet sees a formula

    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(inert, line) for line in lines)
    return text.getvalue()


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, as_csv(rows))


def as_markdown(rows: list[list[str]]) -> str:
    """A cell that Markdown might take for more than text is quoted."""

    def inert(cell: str) -> str:
        text = " ".join(cell.split()).replace("|", "\\|")
        return f"`` {text} ``" if "`" in text else f"`{text}`" if set(text) & set("=<>[]*$&\\") else text

    head, *body = ([inert(cell) for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body])
