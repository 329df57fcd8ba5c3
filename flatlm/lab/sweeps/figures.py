"""An ablation's plots. The first --vary chooses a line's colour, the second its style, and any others its marker."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flatlm.common.console import one_line
from flatlm.lab.sweeps.outcomes import Variant, curve, label

DASHES = ["-", "--", ":", "-."]
MARKERS = [".", "s", "^", "x", "D"]


def as_label(name: str) -> str:
    """Matplotlib reads $ as mathematics, and leaves out of a legend whatever starts with an underscore."""
    return re.sub("^_", " _", one_line(name)).replace("$", r"\$")


def style_of(variant: Variant, variants: list[Variant]) -> dict[str, Any]:
    def rank(axes: slice) -> int:
        return list(dict.fromkeys(other.choice[axes] for other in variants)).index(variant.choice[axes])

    return {
        "color": f"C{rank(slice(0, 1))}",
        "linestyle": DASHES[rank(slice(1, 2)) % len(DASHES)],
        "marker": MARKERS[rank(slice(2, None)) % len(MARKERS)],
        "label": as_label(variant.name),
    }


def new_axes(**labels: str) -> Any:
    axes = Figure(figsize=(6.5, 4), layout="tight").subplots()
    axes.set(**labels)
    return axes


def save(axes: Any, path: Path) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")
    for extension in (".png", ".pdf"):
        axes.figure.savefig(path.with_suffix(extension), dpi=120)


def plot(variants: list[Variant], metric: str, folder: Path) -> None:
    """The mean over seeds, in a band from the lowest to the highest."""
    for x in ("tokens", "seconds", "flops"):
        axes = new_axes(xlabel=x, ylabel=metric)
        for variant in variants:
            curves = [curve(o, metric) for o in variant.outcomes.values() if math.isfinite(o.score(metric))]
            if curves:
                points = min(map(len, curves))
                xs, ys = (np.array([[row[name] for row in c[:points]] for c in curves]) for name in (x, metric))
                [line] = axes.plot(xs.mean(0), ys.mean(0), **style_of(variant, variants))
                axes.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
        save(axes, folder / x)


def as_numbers(settings: list[str]) -> list[float] | None:
    try:
        return [float(setting.partition("=")[2]) for setting in settings]
    except ValueError:
        return None


def plot_tuning(variants: list[Variant], metric: str, folder: Path) -> None:
    """Against the first --tune, with any others at their best. A ring marks what was chosen."""
    axis = list(dict.fromkeys(choice[0] for choice in variants[0].trials))
    numbers = as_numbers(axis)
    ticks = dict(sorted(zip(numbers or range(len(axis)), axis, strict=True)))
    axes = new_axes(xlabel=axis[0].partition("=")[0], ylabel=metric, xscale="log" if min(ticks) > 0 else "linear")
    for variant in variants:
        losses = [variant.trials[setting, *variant.tuned[1:]].score(metric) for setting in ticks.values()]
        [line] = axes.plot(list(ticks), losses, **style_of(variant, variants))
        best = list(ticks.values()).index(variant.tuned[0])
        axes.plot(list(ticks)[best], losses[best], "o", markersize=10, fillstyle="none", color=line.get_color())
    axes.set_xticks(list(ticks), [label((setting,)).partition("=")[2] for setting in ticks.values()], parse_math=False)
    axes.set_xticks([], minor=True)
    save(axes, folder / "tuning")
