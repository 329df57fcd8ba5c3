"""Tests scale.py's law on published runs: it is fitted to the cheaper half, and predicts the far dearer ones.

    python -m benchmarks.published_runs runs.csv

The table has a line for each run, with the columns dataset, parameters, tokens and loss.
"""

import argparse
import csv
import math
from pathlib import Path

import numpy as np

from flatlm.common.console import table
from flatlm.lab.laws import Fit
from flatlm.lab.points import read_points

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("file", type=Path)
file = parser.parse_args().file

rows: list[list[object]] = [
    ["dataset", "runs fitted", "form", "mean error", "inside the 90% interval", "its half-width"]
]
for dataset in sorted({row["dataset"] for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines())}):
    points = sorted(read_points(file, [f"dataset={dataset}"]), key=lambda point: point.compute)
    fit = Fit(points[: math.ceil(len(points) / 2)])
    dearer = [point for point in points if point.compute >= 4 * fit.points[-1].compute]
    losses = np.array([point.loss for point in dearer])
    predicted = np.array([fit.law.loss(*point[:2]) for point in dearer])
    low, high = np.array([fit.predicted_interval(*point[:2]) for point in dearer]).T
    error, widths = np.abs(predicted / losses - 1).mean(), (high - low) / 2 / predicted
    inside = f"{((low < losses) & (losses < high)).sum()} of {len(dearer)}"
    rows.append(
        [dataset, len(fit.points), fit.form, f"{error:.1%}", inside, f"{widths.min():.0%} to {widths.max():.0%}"]
    )
print(table(rows))
