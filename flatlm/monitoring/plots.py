"""A run's plots, from its metrics.csv."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from flatlm.common.console import warn
from flatlm.common.errors import first_line
from flatlm.monitoring.metrics import DETAILS, read_metrics
from flatlm.training.run_folder import read_record

Panels = dict[str, dict[str, str]]  # for each panel's title, each line's column and label
UNDRAWN = ("tokens_per_sec", "utilisation", "val_perplexity", "val_bits_per_byte")
MOST_ACROSS = 4  # panels


def choose_panels(columns: list[str]) -> dict[str, Panels]:
    curves = {"loss": ["loss", "val_loss"]}
    if "val_reward" in columns:
        curves = {"loss": ["loss"], "reward": ["reward", "val_reward"]}
    if "val_distill_loss" in columns:
        curves = {"distillation loss": ["loss", "val_distill_loss"], "cross-entropy": ["val_loss"]}
    placed = {*UNDRAWN, *(name for names in curves.values() for name in names)}
    for column in columns:
        if column not in placed and not DETAILS.fullmatch(column):
            curves.setdefault(column.removeprefix("val_"), []).append(column)
    files: dict[str, Panels] = {file: defaultdict(dict) for file in ("scalars.png", "layers.png", "sizes.png")}
    for column in columns:
        kind, _, name = column.partition("/")
        if kind == "scalar":
            files["scalars.png"][name.split(".")[-1]][column] = name
        elif kind in ("layer", "size"):
            quantity, _, layer = name.rpartition("/")
            files[f"{kind}s.png"][quantity][column] = f"block {layer}" if layer[0].isdigit() else layer
    return {"loss.png": {title: {name: name for name in names} for title, names in curves.items()}, **files}


def draw(axes: Any, title: str, lines: dict[str, str], rows: list[dict[str, float]], parent: list[Any]) -> None:
    from matplotlib import colormaps

    blocks = [label for label in lines.values() if label.startswith("block ")]  # which go from dark to light
    for column, label in lines.items():
        points = [row for row in rows if column in row]
        style: dict[str, Any] = {"marker": "." if len(points) < 30 else "", "linestyle": "--" if blocks else "-"}
        if label in blocks:
            style |= {"color": colormaps["viridis"](blocks.index(label) / len(blocks)), "linestyle": "-"}
            label = label if len(blocks) <= 8 or label in (blocks[0], blocks[-1]) else ""
        [line] = axes.plot([row["step"] for row in points], [row[column] for row in points], label=label, **style)
        if before := [(row["step"], row[column]) for row in parent if column in row and not blocks]:
            axes.plot(*zip(*before, strict=True), color=line.get_color(), alpha=0.35, label=f"parent's {label}")
    axes.set_xlabel("step")
    axes.set_ylabel(title, parse_math=False)
    axes.xaxis.get_major_locator().set_params(integer=True)
    is_size = title == "grad_norm" or next(iter(lines)).startswith("size/")
    if is_size and any(0 < row.get(column, 0) < math.inf for row in rows for column in lines):
        axes.set_yscale("log", nonpositive="mask")
    if blocks or ((parent or list(lines.values()) != [title]) and len(lines) <= 12):
        axes.legend(fontsize="small")


def plot(folder: Path) -> None:
    """Draw loss.png and, if there is something to show in them, scalars.png, layers.png and sizes.png."""
    from matplotlib.figure import Figure

    path = folder / "summary.json"
    summary = json.loads(path.read_bytes()) if path.exists() else {}
    facts = [f"{summary[key]:,} {key}" for key in ("parameters", "tokens") if key in summary]
    facts += [f"best val_loss {summary['best_val_loss']:.4f}"] if summary.get("best_val_loss") else []
    start = {k.removeprefix("initial_"): v for k, v in summary.items() if k.startswith("initial_")}
    parent = read_metrics(Path(fork["run"])) if (fork := read_record(folder).get("parent")) else []
    rows = [{"step": 0} | start, *read_metrics(folder)]  # a run from trained weights validated them
    for file, panels in choose_panels(list(dict.fromkeys(name for row in rows for name in row))).items():
        if not panels:
            continue
        across, down = min(len(panels), MOST_ACROSS), math.ceil(len(panels) / MOST_ACROSS)
        figure = Figure(figsize=(2 + 3.5 * across, 3.8 * down))
        margins = {"left": 0.07 + 0.06 / across, "right": 0.98, "bottom": 0.13 / down, "top": 1 - 0.12 / down}
        figure.subplots_adjust(**margins, wspace=0.38)
        figure.suptitle(", ".join([folder.resolve().name, *facts]), parse_math=False)
        for number, (title, lines) in enumerate(panels.items(), 1):
            draw(figure.add_subplot(down, across, number), title, lines, rows, parent)
        figure.savefig(folder / file, dpi=100)


def try_to_plot(folder: Path) -> None:
    try:
        plot(folder)
    except Exception as error:  # the run is saved, and metrics.csv has the numbers
        warn(f"the plots could not be drawn ({first_line(error)})")
