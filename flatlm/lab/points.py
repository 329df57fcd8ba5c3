"""Reads the points (parameters, tokens, loss) for a scaling law from a table of runs, or from a folder of runs.

A law describes one recipe on one dataset, so a table that mixes several is rejected.
"""

import contextlib
import fnmatch
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Config, Source
from config_io import flatten, load_config
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError
from flatlm.lab.sweep import Run, read_summary
from flatlm.lab.verdicts import score
from flatlm.monitoring.metrics import read_metrics
from flatlm.sources.readers import ROW_FILES, NoHeaderError, read_file, read_table, suffix
from flatlm.sources.records import Record, whole_records

# For each quantity, the columns that may hold it. The later ones are ablate.py's.
COLUMNS = {
    "parameters": ("non_embedding_parameters", "parameters"),
    "tokens": ("tokens",),
    "loss": ("loss", "val_loss", "val_bits_per_byte"),
}
NEEDED = "the columns parameters, tokens and loss"
SCALES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
TOTAL = re.compile(r"(^|\s)(sub)?totals?:?$", re.IGNORECASE)  # the label of a spreadsheet's row
# Settings that may follow the size or the budget within one recipe, or that change no loss.
SCALED = ["seed", "train.*", "log.*", "eval.*", "checkpoint.*", "*lr", "*weight_decay", "schedule.*_steps"]
SCALED += ["model.n_*", "model.d_*", "model.depth", "model.width_per_layer", "model.head_dim", "model.parameters"]
SCALED += ["model.init_std", "model.activation_checkpointing", "model.max_positions", "schedule.cooldown"]
SCALED += ["data.path", "data.*sources", "data.*_path", "data.cache_dir", "data.retry_minutes"]  # see `dataset`
BOOKKEEPING = ["variant", "trunk", "run", "*seed*", "tuned", "status", "git_commit", "*loss", "val_*", "*_per_sec"]
NAMES_A_RECIPE = ["dataset", "data", "corpus", "tokenizer", "recipe", "optimizer", "objective"]


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    trunk: str  # Points that share a trunk are not independent.
    variant: str = ""
    epochs: float = 0.0
    run: str = ""  # the run's folder, relative to the table's

    @property
    def compute(self) -> float:
        return 6 * self.parameters * self.tokens


def parse_count(text: str, what: str) -> float:
    """Read a count as people and spreadsheets write one: 1440000000, 1.44e9, 1,44E+09, 1,440,000,000 or 1.44B."""
    digits = text.strip().upper()
    scale = SCALES.get(digits[-1:], 1.0)
    digits = digits.rstrip("".join(SCALES))
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}" if scale == 1 else r"[1-9]\d{0,2},\d{3}\s*", digits):
        raise UserError(f"{what} is {text!r}, whose separator may mark thousands or decimals. Write it without one")
    if scale == 1 and (grouped := re.fullmatch(r"\d{1,3}([,.'’_\s])\d{3}(\1\d{3})*([.,]0+)?", digits)):
        digits = digits.replace(grouped[1], "")
    return scale * parse_positive(digits, what)


def parse_counts(text: str | None, flag: str) -> list[float]:
    return [parse_count(part, flag) for part in text.split(",")] if text else []


def parse_positive(text: str, what: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text.replace(",", "."))) < math.inf:
            return number
    raise UserError(f"{what} is {text!r:.40}, but must be a number above 0, such as 1.5e9")


def row_of(run: Run, metric: str = "val_loss") -> dict[str, Any]:
    """Return a run's row of the table. Its `epochs` are those of the source that was repeated most."""
    epochs = [value for row in read_metrics(run.folder)[-1:] for name, value in row.items() if name.startswith("epoch")]
    sizes = {"parameters": run.summary.get("non_embedding_parameters"), "tokens": run.summary.get("tokens")}
    return sizes | {"loss": score(run.summary, metric), "flops": run.flops, "epochs": max(epochs, default=0.0)}


def table_records(path: Path) -> Iterator[Record]:
    reader = read_file if suffix(path) in ROW_FILES else read_table
    try:
        yield from whole_records(reader(path, Source(), [name for names in COLUMNS.values() for name in names]))
    except NoHeaderError:
        raise UserError(f"{path} needs a header with {NEEDED}") from None


def folder_records(path: Path) -> Iterator[Record]:
    """Yield a row for each finished run in the folder, with its training data and its settings as further columns."""
    validated_on = {}
    for folder in sorted(file.parent for file in path.glob("*/summary.json")):
        if (summary := read_summary(folder)).get("status") != "finished":
            continue
        config = load_config(file) if (file := folder / "config.yaml").is_file() else Config()
        run = Run(folder.name, config, folder, summary)
        validated_on[tuple(part["digest"] for part in run.sources("validation"))] = str(folder)
        if len(validated_on) > 1:
            raise UserError(f"{' and '.join(validated_on.values())} were validated on other tokens. Move one away")
        dataset = " + ".join(f"{p['share']:.3g} {p['name']} {str(p['digest'])[:8]}" for p in run.sources("train"))
        settings = {key: str(value) for key, value in flatten(config).items() if not matches(key, SCALED)}
        yield Record(row_of(run) | {"dataset": dataset, **settings, "run": run.name}, str(folder))


def passes(row: dict[str, str], condition: str, where: str) -> bool:
    found = re.fullmatch(r"([^=<>]+)([=<>])(.*)", condition)
    if not found or (cell := row.get(found[1].strip().lower())) is None:
        raise UserError(f"--where {condition}: write COLUMN=TEXT, COLUMN<N or COLUMN>N. {where} has {', '.join(row)}")
    if found[2] == "=":
        return cell == found[3].strip()
    is_count = re.search("parameters|tokens|flops", found[1].lower())
    try:
        value, limit = (
            parse_count(text, f"{where}: --where {found[1]}") if is_count else float(text.replace(",", ".") or "nan")
            for text in (cell, found[3])
        )
    except ValueError:
        raise UserError(f"--where {condition} compares numbers, but {where} has {cell!r:.40}") from None
    return value < limit if found[2] == "<" else value > limit


def point_of(row: dict[str, str], where: str) -> Point | None:
    cells = {}
    for quantity, names in COLUMNS.items():
        if not (name := next((name for name in names if name in row), None)):
            raise UserError(f"{where}: there is no column {quantity}. The table needs {NEEDED}")
        cells[quantity] = row[name]
    if cells["loss"].lower() in ("", "nan", "inf", "na", "n/a", "#n/a"):
        warn(f"{where} has no loss, and is left out")
        return None
    epochs = row.get("epochs", "")
    return Point(
        parameters=parse_count(cells["parameters"], f"{where}: parameters"),
        tokens=parse_count(cells["tokens"], f"{where}: tokens"),
        loss=parse_positive(cells["loss"], f"{where}: loss"),
        trunk=row.get("trunk") or where,
        variant=row.get("variant", ""),
        epochs=parse_positive(epochs, f"{where}: epochs") if epochs.strip("0.,") else 0.0,
        run=row.get("run", ""),
    )


def totals_among(points: list[Point]) -> list[int]:
    """Find which of the last two rows are the sum or the mean of those above, whatever their labels say."""
    values = np.array([(point.tokens, point.loss) for point in points])
    for count in range(max(6, len(points) - 2), len(points)):
        totals = values[:count].sum(axis=0), values[:count].mean(axis=0)
        found = [i for i in range(count, len(points)) if any(np.allclose(values[i], t, rtol=0.005) for t in totals)]
        if count in found:
            return found
    return []


def read_points(path: Path, conditions: list[str], pool: bool = False) -> list[Point]:
    """Read the points that pass the --where `conditions`. With `pool`, skip the check for mixed recipes."""
    path = path / "results.csv" if (path / "results.csv").is_file() else path
    rows, points = [], []
    for record in table_records(path) if path.is_file() else folder_records(path):
        row = {name.strip().lower(): "" if cell is None else str(cell).strip() for name, cell in record.fields.items()}
        if TOTAL.search(next(iter(row.values()), "")):
            say(f"{record.where} is a row of totals, and is left out")
        elif all(passes(row, c, record.where) for c in conditions) and (point := point_of(row, record.where)):
            rows.append(row)
            points.append(point)
    if not points:
        allowed = " that --where allows" if conditions else ""
        raise UserError(f"{path} has no finished runs{allowed}. Give a folder of runs, or a table with {NEEDED}")
    if len(kinds := sorted({row.get("loss_kind", "") for row in rows} - {""})) > 1:
        choice = shlex.quote(f"loss_kind={kinds[0]}")
        raise UserError(f"{path} mixes losses that cannot be compared: {', '.join(kinds)}. Add --where {choice}")
    for index in reversed(totals_among(points)):
        say(f"{path}: the row with a loss of {points[index].loss:g} holds totals, and is left out")
        del rows[index], points[index]
    sizes = {(point.variant, point.parameters) for point in points}
    if "trunk" not in rows[0] and len(sizes) < 3 * len({point.variant for point in points}):
        points = [point._replace(variant="") for point in points]  # In ablate.py's table, the sizes are the variants.
    for variant in [] if pool else dict.fromkeys(point.variant for point in points):
        refuse_mixed_recipes([(row, p[:2]) for row, p in zip(rows, points, strict=True) if p.variant == variant], path)
    return points


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def refuse_mixed_recipes(runs: list[tuple[dict[str, str], tuple[float, float]]], path: Path) -> None:
    """Raise an error if a column divides the `runs`, which are rows with their size and budget, into several recipes.

    A column does that if it is named like a setting, or if one of its values spans several sizes and several budgets:
    then it is no name for either. A number, such as a batch size, may rise in steps with the size, so it counts only
    if it also tells apart runs of one size and budget.
    """
    for name in runs[0][0]:
        places: dict[str, set[tuple[float, float]]] = defaultdict(set)
        for row, place in runs:
            places[row.get(name, "")].add(place)
        if len(places) < 2 or matches(name, BOOKKEEPING):
            continue
        is_setting = name in NAMES_A_RECIPE or ("." in name and not matches(name, SCALED))
        spans = any(min(len(set(axis)) for axis in zip(*own, strict=True)) > 1 for own in places.values())
        repeats = sum(map(len, places.values())) > len({place for _, place in runs})
        is_text = all(value[:1].isalpha() for value in places)
        if is_setting or (spans and (repeats or is_text) and len(places) <= len(runs) / 3):
            values, choice = ", ".join(list(places)[:5]), shlex.quote(f"{name}={next(iter(places))}")
            advice = f"Choose one with --where {choice}, or add --pool if the difference does not affect the loss"
            raise UserError(f"{path} holds runs of several recipes: {name} is {values:.300}. {advice}")
