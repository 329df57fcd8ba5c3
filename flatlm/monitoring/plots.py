"""Draws a run's plots from its metrics.csv."""

import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from flatlm.common.console import warn
from flatlm.common.errors import first_line
from flatlm.common.files import atomic_write, read_json
from flatlm.monitoring.metrics import DETAILS, read_metrics

Panels = dict[str, dict[str, str]]  # panel title -> {column of metrics.csv: label of its line}
UNDRAWN = ("tokens_per_sec", "utilisation", "val_perplexity", "val_bits_per_byte")
MAX_PANELS_ACROSS = 4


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


def smoothed(values: list[float]) -> list[float]:
    """Return a centered moving average over a twentieth of the points. It is narrower in the steep start of a run."""
    finite, index = np.isfinite(values), np.arange(len(values))
    reach = np.minimum(index // 4, max(2, len(values) // 40))
    first, stop = index - reach, np.minimum(index + reach + 1, len(values))
    sums, counts = (np.cumsum([0, *terms]) for terms in (np.where(finite, values, 0), finite))
    return np.where(finite, (sums[stop] - sums[first]) / (counts[stop] - counts[first]).clip(min=1), np.nan).tolist()


def draw(axes: Any, title: str, lines: dict[str, str], rows: list[dict[str, float]], parent: list[Any]) -> None:
    from matplotlib import colormaps

    blocks = [label for label in lines.values() if label.startswith("block ")]  # coloured from dark to light
    for column, label in lines.items():
        points = [row for row in rows if column in row]
        style: dict[str, Any] = {"marker": "." if len(points) < 30 else "", "linestyle": "--" if blocks else "-"}
        if label in blocks:
            style |= {"color": colormaps["viridis"](blocks.index(label) / len(blocks)), "linestyle": "-"}
            label = label if len(blocks) <= 8 or label in (blocks[0], blocks[-1]) else ""
        [line] = axes.plot([row["step"] for row in points], [row[column] for row in points], label=label, **style)
        if column == "loss" and len(points) >= 10:  # One batch's loss is noisy.
            line.set(alpha=0.25, linewidth=0.8)
            axes.plot(line.get_xdata(), smoothed(line.get_ydata()), color=line.get_color(), label="loss, smoothed")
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

    summary, record = read_json(folder / "summary.json"), read_json(folder / "run.json")
    start = {k.removeprefix("initial_"): v for k, v in summary.items() if k.startswith("initial_")}
    rows = [{"step": 0} | start, *read_metrics(folder)]  # Step 0 has the scores of model.init_from, if any.
    if rows[-1]["step"] > summary.get("steps", 0):  # The summary is from an earlier launch.
        summary = {}
    details = [f"{summary[key]:,} {key}" for key in ("parameters", "tokens") if key in summary]
    details += [f"best val_loss {summary['best_val_loss']:.4f}"] if summary.get("best_val_loss") else []
    parent = read_metrics(Path(fork["run"])) if (fork := record.get("parent")) else []
    for file, panels in choose_panels(list(dict.fromkeys(name for row in rows for name in row))).items():
        if not panels:
            continue
        across, down = min(len(panels), MAX_PANELS_ACROSS), math.ceil(len(panels) / MAX_PANELS_ACROSS)
        figure = Figure(figsize=(2 + 3.5 * across, 3.8 * down))
        margins = {"left": 0.07 + 0.06 / across, "right": 0.98, "bottom": 0.13 / down, "top": 1 - 0.12 / down}
        figure.subplots_adjust(**margins, wspace=0.38)
        figure.suptitle(", ".join([folder.resolve().name, *details]), parse_math=False)
        for number, (title, lines) in enumerate(panels.items(), 1):
            draw(figure.add_subplot(down, across, number), title, lines, rows, parent)
        figure.savefig(image := io.BytesIO(), format="png", dpi=100)
        with atomic_write(folder / file) as aside:  # A viewer may have the picture open.
            aside.write_bytes(image.getvalue())


def try_to_plot(folder: Path) -> None:
    try:
        plot(folder)
    except Exception as error:  # A failed plot must not fail the run. metrics.csv has the numbers.
        warn(f"the plots could not be drawn ({first_line(error)})")
