"""Turns the finished runs of some variants into verdicts, tables, CSV files and plots."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flatlm.common import named
from flatlm.common.console import say, table
from flatlm.common.files import write_text
from flatlm.lab import ledger
from flatlm.lab.reports import DASHES, as_csv, as_label, new_axes, save, set_aside
from flatlm.lab.sweep import Run
from flatlm.lab.variants import Variant, as_columns, baseline_of, label
from flatlm.lab.verdicts import Verdict, choose_metric, compare, score
from flatlm.monitoring.metrics import read_metrics
from flatlm.sources.sources import training_sources, validation_sources
from flatlm.training.validation import loss_key

FILES = ["table.md", "results.csv", "curves.csv", "tuning.*", "tokens.p??", "seconds.p??", "flops.p??"]
MARKERS = [".", "s", "^", "x", "D"]
NOT_COMPARABLE = "not comparable: other validation data or another loss. Set a common data.val_path, or use eval.py"


def loss_kind(run: Run) -> list[Any]:
    """Return what the run's val_loss means. An objective that may not be run is taken to be like no other."""
    config = run.config
    may_run = config.trust_code or config.declared_form or named.is_trusted(config.objective)
    key = loss_key(config) if may_run else [config.objective, config.loss]
    sees_ahead = run.summary.get("causal") is False
    return ["not causal"] if sees_ahead and key == [config.form] else key  # NextToken itself has been edited.


def scored_rows(run: Run) -> int:
    """Return the most validation examples that are scored from each source, or 0 for all of them."""
    most = (run.config.eval.max_batches or 0) * run.config.train.largest_batch
    sizes = [part["rows"] for part in run.sources("validation")]
    return 0 if sizes and most >= max(sizes) else most


def validation_key(run: Run) -> list[Any]:
    """Return what the run's score is measured on and with. Two runs can be compared only if these agree."""
    data = run.config.data
    unweighted = [dataclasses.replace(s, weight=1.0) for s in validation_sources(data) or training_sources(data)]
    return [unweighted, data.val_fraction, data.layout == "documents", scored_rows(run), loss_kind(run)]


def mean_of(variant: Variant, key: str, form: str) -> str:
    """Format the mean of one figure of the runs' summaries. It is blank unless every run has that figure."""
    values: list[Any] = [run.summary.get(key) for run in variant.runs.values()]
    return f"{np.mean(values):{form}}" if values and None not in values else ""


def style_of(variant: Variant, variants: list[Variant]) -> dict[str, Any]:
    """Choose a line's colour by the first --vary, its dashes by the second, and its marker by any others."""
    colour, dashes, marker = (
        list(dict.fromkeys(other.choice[axes] for other in variants)).index(variant.choice[axes])
        for axes in (slice(0, 1), slice(1, 2), slice(2, None))
    )
    line = {"color": f"C{colour}", "linestyle": DASHES[dashes % len(DASHES)], "marker": MARKERS[marker % len(MARKERS)]}
    return line | {"label": as_label(variant.name)}


@dataclasses.dataclass
class Comparison:
    """Judges variants by the runs that they have so far, and writes their report."""

    variants: list[Variant]
    equal: str  # the cost that a variant must share with its baseline, as in --equal
    looks: range = range(0)  # the numbers of seeds at which the sequential test may stop

    @property
    def metric(self) -> str:
        return choose_metric([run.summary for v in self.variants for run in (*v.runs.values(), *v.trials.values())])

    def failure(self, variant: Variant) -> str:
        """Say why the variant has no score on some seed, if that is so."""
        failed = [run.summary for run in variant.runs.values() if not math.isfinite(score(run.summary, self.metric))]
        if not failed:
            return variant.broken
        if failed[0]["status"] not in ("diverged", "failed"):
            return f"a run has no {self.metric}"
        cause = f" ({failed[0]['error']})" if "error" in failed[0] else ""
        return f"{failed[0]['status']} on {len(failed)} of {len(variant.runs)} seeds{cause}"

    def verdict(self, variant: Variant, base: Variant) -> Verdict:
        if reason := self.failure(variant) or (self.failure(base) and f"its baseline: {self.failure(base)}"):
            return Verdict("broken", reason, seeds=len(variant.runs))
        first, *others = (validation_key(run) for side in (variant, base) for run in side.runs.values())
        if any(key != first for key in others):
            return Verdict("broken", NOT_COMPARABLE, seeds=len(variant.runs))
        runs, baseline = ({seed: run.summary for seed, run in side.runs.items()} for side in (variant, base))
        return compare(runs, baseline, self.metric, self.equal, self.looks)

    def verdicts(self) -> dict[tuple[Variant, Variant], Verdict]:
        pairs = [(v, baseline_of(v, self.variants)) for v in self.variants if v.runs or v.broken]
        return {(variant, base): self.verdict(variant, base) for variant, base in pairs if variant is not base}

    def report(self, folder: Path, caveats: list[str], in_ledger: bool = False) -> dict[str, Any]:
        """Print and save the report. Return the first verdict, and under `comparisons` all of them."""
        if os.environ.get("RANK", "0") != "0":
            raise SystemExit(0)
        text, path = "\n".join(["\n\n".join(map(table, self.tables())), *caveats]), folder / "table.md"
        markdown = textwrap.indent(text + "\n", "    ")  # a code block, in which no name can be taken for markup
        if is_new := not (path.exists() and path.read_bytes() == markdown.encode(errors="backslashreplace")):
            set_aside(folder, FILES)
        if tuned := [variant for variant in self.variants if variant.trials]:
            self.write_tuning(tuned, folder)
        if trained := [variant for variant in self.variants if variant.runs]:
            self.write_results(trained, folder)
            self.plot_curves(trained, folder)
        write_text(path, markdown)
        say(f"\n{text}\nsaved in {folder}: table.md, CSV files and plots")
        results = []
        for (variant, base), verdict in self.verdicts().items():
            names = {"name": variant.name, "against": base.name, "config": base.config.name, "folder": str(folder)}
            results.append(verdict._asdict() | names | {"metric": self.metric})
            if is_new and in_ledger:
                ledger.record_trial(folder.parent, results[-1])
        return (results[0] if results else {}) | {"comparisons": results}

    def tables(self) -> Iterator[list[list[str]]]:
        """Yield those that there are of: the settings in which the variants differ, the tuning, and the verdicts."""
        variants, metric = self.variants, self.metric
        if differences := [[key, *(v.differences[key] for v in variants)] for key in variants[0].differences]:
            yield [["they differ in", *(variant.name for variant in variants)], *differences]
        if tuned := [variant for variant in variants if variant.trials]:
            rows = [[f"{metric} in tuning", *map(label, tuned[0].trials)]]
            for variant in tuned:
                losses = {choice: f"{score(run.summary, metric):.4f}" for choice, run in variant.trials.items()}
                losses[variant.tuned] += " (best)"
                rows.append([variant.name, *(loss.replace("nan", "diverged") for loss in losses.values())])
            yield rows
        if any(variant.runs for variant in variants):
            rows = [["variant", "tuned", metric, "parameters", "tokens", "tokens/s", "difference (95%)", "verdict"]]
            judged = {variant: [verdict.figures, str(verdict)] for (variant, _), verdict in self.verdicts().items()}
            for variant in variants:
                sizes = [mean_of(variant, key, ",.0f") for key in ("parameters", "tokens", "tokens_per_sec")]
                means = [mean_of(variant, f"final_{metric}", ".4f"), *sizes]
                judgement = judged.get(variant, ["", self.failure(variant) or "baseline"])
                rows.append([variant.name, label(variant.tuned), *means, *judgement])
            yield rows

    def columns(self, run: Run) -> dict[str, Any]:
        names = ("status", "parameters", "tokens", "tokens_per_sec", "git_commit", "non_embedding_parameters")
        from_summary = {name: run.summary.get(name) for name in names}
        return {self.metric: score(run.summary, self.metric), **from_summary, "flops": run.flops}

    def curve(self, run: Run) -> list[dict[str, float]]:
        metric, flops = self.metric, run.summary.get("flops_per_token") or math.nan
        return [
            dict(step=row["step"], tokens=row["tokens"], seconds=row["train_sec"], flops=row["tokens"] * flops)
            | {metric: row[metric]}
            for row in read_metrics(run.folder)
            if metric in row
        ]

    def write_tuning(self, tuned: list[Variant], folder: Path) -> None:
        """Write tuning.csv. Plot the loss against the first --tune, with any others at their best, ringing the best."""
        rows = [v.columns() | as_columns(choice) | self.columns(run) for v in tuned for choice, run in v.trials.items()]
        write_text(folder / "tuning.csv", as_csv(rows))
        axis = list(dict.fromkeys(choice[0] for choice in tuned[0].trials))
        axes = new_axes(xlabel=axis[0].partition("=")[0], ylabel=self.metric)
        for variant in tuned:
            losses = [score(variant.trials[setting, *variant.tuned[1:]].summary, self.metric) for setting in axis]
            [line] = axes.plot(losses, **style_of(variant, tuned))
            best = axis.index(variant.tuned[0])
            axes.plot(best, losses[best], "o", markersize=10, fillstyle="none", color=line.get_color())
        axes.set_xticks(range(len(axis)), [as_label(label([setting]).partition("=")[2]) for setting in axis])
        save(axes, folder / "tuning.png")

    def write_results(self, trained: list[Variant], folder: Path) -> None:
        runs = [(variant, run) for variant in trained for run in variant.runs.values()]
        results, curves, kinds = [], [], [loss_kind(run) for _, run in runs]
        for (variant, run), kind in zip(runs, kinds, strict=True):
            names = {"variant": variant.name, "tuned": label(variant.tuned), "seed": run.config.seed}
            results.append(names | self.columns(run) | variant.columns() | as_columns(variant.tuned))
            if kinds.count(kind) < len(kinds):  # This keeps scale.py from fitting one law to all of them.
                results[-1]["loss_kind"] = f"as {runs[kinds.index(kind)][0].name}"
            curves += [names | point for point in self.curve(run)]
        write_text(folder / "results.csv", as_csv(results))
        write_text(folder / "curves.csv", as_csv(curves))

    def plot_curves(self, trained: list[Variant], folder: Path) -> None:
        """Plot each variant's mean over seeds, in a band from the lowest to the highest."""
        metric = self.metric
        for x in ("tokens", "seconds", "flops"):
            axes = new_axes(xlabel=x, ylabel=metric)
            for variant in trained:
                if curves := [self.curve(r) for r in variant.runs.values() if math.isfinite(score(r.summary, metric))]:
                    points = min(map(len, curves))
                    xs, ys = (np.array([[row[name] for row in c[:points]] for c in curves]) for name in (x, metric))
                    [line] = axes.plot(xs.mean(0), ys.mean(0), **style_of(variant, trained))
                    axes.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
            save(axes, folder / f"{x}.png")
