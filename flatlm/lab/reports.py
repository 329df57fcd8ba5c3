"""Writes CSV tables and plots. Users' names stay plain text in them, and earlier reports are moved, not replaced."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from flatlm.common.console import one_line, say
from flatlm.common.files import atomic_write, write_text

DASHES = ["-", "--", ":", "-."]


def new_folder(path: Path) -> Path:
    """Make `path`, or if that is taken the first of path-2, path-3 ... that is not."""
    folder, number = path, 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            folder = path.with_name(f"{path.name}-{(number := number + 1)}")


def set_aside(folder: Path, patterns: list[str]) -> None:
    """Move an earlier report's files into a folder of their own."""
    if files := [path for pattern in patterns for path in folder.glob(pattern)]:
        earlier = new_folder(folder / "earlier")
        for path in files:
            path.rename(earlier / path.name)
        say(f"the earlier report is now in {earlier}")


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(value, indent=2))


def as_csv(rows: list[dict[str, Any]]) -> str:
    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        is_formula = cell.startswith(("=", "+", "-", "@", "\t"))  # A leading quote makes a spreadsheet show it as text.
        return "'" * is_formula + one_line(cell)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(inert, line) for line in lines)
    return text.getvalue()


def as_label(name: str) -> str:
    """Escape a name for Matplotlib, which reads $ as mathematics, and hides a label that starts with an underscore."""
    return re.sub("^_", " _", one_line(name)).replace("$", r"\$")


def new_axes(**labels: str) -> Any:
    from matplotlib.figure import Figure  # It is slow to import, and eval.py needs only the ledger's text.

    axes = Figure(figsize=(6.5, 4), layout="tight").subplots()
    axes.set(**labels)
    return axes


def save(axes: Any, path: Path) -> None:
    """Write the plot, with each label once in its legend."""
    if entries := {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}:
        axes.legend(entries.values(), entries.keys(), fontsize="small")
    with atomic_write(path) as aside:  # Two trials may draw the ledger at the same moment.
        axes.figure.savefig(aside, format="png", dpi=120)
