"""An ablation's finished runs to a table of paired differences, tidy CSV files and plots."""

import csv
import dataclasses
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from config import Config
from flatlm.common.console import table, write_text
from flatlm.text.sources import training_sources, validation_sources
from flatlm.training.tracking import read_metrics
from objectives import objective_class


class Outcome(NamedTuple):
    folder: Path
    summary: dict[str, Any]

    def score(self, metric: str) -> float:
        """At the end of the run; NaN if it diverged."""
        value = self.summary.get(f"final_{metric}")
        return math.nan if value is None else value


@dataclasses.dataclass
class Variant:
    name: str
    choice: tuple[str, ...]  # a key=value from each --vary
    config: Config
    tuned: tuple[str, ...] = ()
    caveats: list[str] = dataclasses.field(default_factory=list)
    outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)  # by seed

    def scores(self, metric: str) -> np.ndarray:
        return np.array([outcome.score(metric) for outcome in self.outcomes.values()])

    def yardstick(self) -> list[Any]:
        """What its score is measured on and with. Two variants can be compared only if these agree."""
        config, data = self.config, self.config.data
        held_out: list[Any] = [validation_sources(data) or training_sources(data), data.val_fraction]
        return [held_out, data.layout == "documents", objective_class(config).yardstick(config)]

    def mean(self, key: str) -> float:
        values = [outcome.summary[key] for outcome in self.outcomes.values() if key in outcome.summary]
        return float(np.mean(values)) if values else math.nan


def choose_metric(variants: list[Variant]) -> str:
    """Loss per token cannot be compared across tokenizers. Bits per byte can."""
    summaries = [o.summary for variant in variants for o in variant.outcomes.values() if "tokenizer" in o.summary]
    return "val_bits_per_byte" if len({summary["tokenizer"] for summary in summaries}) > 1 else "val_loss"


def paired(scores: np.ndarray, baseline: np.ndarray) -> tuple[float, float]:
    """The mean difference seed by seed, and the half-width of its 95% t interval."""
    differences = (scores - baseline)[np.isfinite(scores - baseline)]
    if len(differences) < 2:
        return (differences[0] if len(differences) else math.nan), math.nan
    return differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)


def verdict(scores: np.ndarray, baseline: np.ndarray) -> str:
    difference, margin = paired(scores, baseline)
    if failed := int((~np.isfinite(scores)).sum()):
        return f"diverged on {failed} of {len(scores)} seeds"
    if scores is baseline:
        return "baseline"
    if math.isnan(margin):
        return "too few seeds to tell"
    if difference == margin == 0:
        return "no difference"
    if abs(difference) <= margin:
        return "these seeds cannot tell them apart"
    return "better" if difference < 0 else "worse"


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def inert(cell: Any) -> Any:  # a spreadsheet would take it for a formula
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: inert(cell) for name, cell in row.items()} for row in rows)
    write_text(path, text.getvalue())


def curve(outcome: Outcome, metric: str) -> list[dict[str, float]]:
    flops = outcome.summary.get("flops_per_token", math.nan)
    return [
        {
            "step": r["step"],
            "tokens": r["tokens"],
            "seconds": r["train_sec"],
            "flops": r["tokens"] * flops,
            metric: r[metric],
        }
        for r in read_metrics(outcome.folder)
        if metric in r
    ]


def plot(variants: list[Variant], metric: str, folder: Path) -> None:
    """The mean over seeds, in a band from the lowest to the highest."""
    for x in ("tokens", "seconds", "flops"):
        figure = Figure(figsize=(6.5, 4), layout="tight")
        axes = figure.subplots()
        for variant in variants:
            curves = [curve(o, metric) for o in variant.outcomes.values() if math.isfinite(o.score(metric))]
            if curves:
                points = min(map(len, curves))
                xs, ys = (np.array([[row[name] for row in c[:points]] for c in curves]) for name in (x, metric))
                [line] = axes.plot(xs.mean(0), ys.mean(0), marker=".", label=variant.name.replace("$", r"\$"))
                axes.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
                axes.legend()
        axes.set(xlabel=x, ylabel=metric)
        for extension in ("png", "pdf"):
            figure.savefig(folder / f"{x}.{extension}", dpi=120)


def report(variants: list[Variant], metric: str, folder: Path) -> str:
    """Each variant against the one that has the first value of the first --vary, and is otherwise the same."""
    rows = [["variant", "tuned", metric, "difference (95% interval)", "verdict", "parameters", "tokens", "tokens/s"]]
    for variant in variants:
        base, scores = next(v for v in variants if v.choice[1:] == variant.choice[1:]), variant.scores(metric)
        baseline = scores if base is variant else base.scores(metric)
        difference, margin = paired(scores, baseline)
        interval = "" if math.isnan(margin) else f" ({difference - margin:+.4f} to {difference + margin:+.4f})"
        compared = "" if base is variant or math.isnan(difference) else f"{difference:+.4f}{interval}"
        judgement = verdict(scores, baseline)
        if variant.yardstick() != base.yardstick():
            judgement = "not comparable: other validation data or another loss"
        sizes = [f"{variant.mean(key):,.0f}" for key in ("parameters", "tokens", "tokens_per_sec")]
        rows.append([variant.name, " ".join(variant.tuned), f"{scores.mean():.4f}", compared, judgement, *sizes])
    caveats = "".join(f"\n{caveat}" for variant in variants for caveat in variant.caveats)
    quoted = [
        [f"`{cell.replace('|', chr(92) + '|')}`" if i < 2 and cell else cell for i, cell in enumerate(row)]
        for row in rows[1:]
    ]
    lines = [f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *quoted]]
    write_text(folder / "table.md", "".join(lines) + caveats)

    runs = [
        ({"variant": v.name, "tuned": " ".join(v.tuned), "seed": s}, o) for v in variants for s, o in v.outcomes.items()
    ]
    facts = ("status", "parameters", "tokens", "tokens_per_sec", "git_commit")
    write_csv(
        folder / "results.csv",
        [key | {metric: o.score(metric)} | {f: o.summary.get(f) for f in facts} for key, o in runs],
    )
    write_csv(folder / "curves.csv", [key | point for key, outcome in runs for point in curve(outcome, metric)])
    plot(variants, metric, folder)
    return table(rows) + caveats
