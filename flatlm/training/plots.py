"""A run's plots, from its metrics.csv."""

import json
from collections import defaultdict
from pathlib import Path

from flatlm.training.tracking import read_metrics

Panels = dict[str, dict[str, str]]  # for each panel's title, each line's column and label


def choose_panels(columns: list[str]) -> dict[str, Panels]:
    curves = {"loss": ["loss", "val_loss"]}
    if "val_reward" in columns:
        curves = {"loss": ["loss"], "reward": ["reward", "val_reward"]}
    scalars: Panels = defaultdict(dict)
    layers: Panels = defaultdict(dict)
    for column in columns:
        kind, _, name = column.partition("/")
        if kind == "scalar":
            scalars[name.split(".")[-1]][column] = name
        elif kind == "layer":
            extra, _, block = name.rpartition("/")
            layers[extra][column] = f"block {block}"
    losses = {title: {name: name for name in names} for title, names in curves.items()}
    return {"loss.png": losses, "scalars.png": scalars, "layers.png": layers}


def starting_scores(folder: Path) -> dict[str, float]:
    """A run from trained weights validated them, as step 0."""
    path = folder / "summary.json"
    summary = json.loads(path.read_bytes()) if path.exists() else {}
    return {"step": 0} | {k.removeprefix("initial_"): v for k, v in summary.items() if k.startswith("initial_")}


def plot(folder: Path) -> None:
    """loss.png; scalars.png if the model has parameters of one element; layers.png if its layers return extras."""
    from matplotlib.figure import Figure

    rows = [starting_scores(folder), *read_metrics(folder)]
    for file, panels in choose_panels(list(dict.fromkeys(name for row in rows for name in row))).items():
        if not panels:
            continue
        figure = Figure(figsize=(2 + 4 * len(panels), 4), layout="tight")
        for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            for column, label in lines.items():
                points = [row for row in rows if column in row]
                marker = "o" if len(points) < 30 else ""
                axes.plot([row["step"] for row in points], [row[column] for row in points], marker=marker, label=label)
            axes.set(xlabel="step", ylabel=title)
            if len(lines) <= 12:
                axes.legend()
        figure.savefig(folder / file, dpi=110)
