"""An ablation's finished runs to a table of paired differences, and tidy CSV files."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from flatlm.common.console import table
from flatlm.common.files import write_text
from flatlm.lab.sweeps.figures import plot, plot_tuning
from flatlm.lab.sweeps.outcomes import Outcome, Variant, as_columns, curve, label
from flatlm.lab.sweeps.reports import as_markdown, set_aside, write_csv
from flatlm.lab.verdicts.costs import unequal_cost
from flatlm.lab.verdicts.sequential import Verdict, judge, of_interval

FILES = ["table.md", "results.csv", "curves.csv", "tuning.*", "tokens.p??", "seconds.p??", "flops.p??"]


def choose_metric(variants: list[Variant]) -> str:
    """Loss per token cannot be compared across tokenizers. Bits per byte can. Without validation, there is `loss`."""
    outcomes = [outcome for variant in variants for outcome in (*variant.outcomes.values(), *variant.trials.values())]
    has = {name for outcome in outcomes for name in ("loss", "val_loss") if math.isfinite(outcome.score(name))}
    if has == {"loss"}:
        return "loss"
    tokenizers = {outcome.summary["tokenizer"] for outcome in outcomes if "tokenizer" in outcome.summary}
    return "val_bits_per_byte" if len(tokenizers) > 1 else "val_loss"


def unpaired(scores: np.ndarray, baseline: np.ndarray) -> Verdict:
    """For runs on different seeds, by Welch's test."""
    difference, margin = float(scores.mean() - baseline.mean()), math.nan
    if min(len(scores), len(baseline)) > 1:
        margin = float(stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval().high - difference)
    verdict = of_interval(difference, margin, len(scores))
    return verdict._replace(reason=f"{verdict.reason} (other seeds, so not paired)")


def verdict_on(variant: Variant, base: Variant, metric: str, looks: range) -> Verdict:
    seeds = len(variant.outcomes)
    if failure := variant.failure(metric):
        return Verdict("broken", failure, seeds=seeds)
    if failure := base.failure(metric):
        return Verdict("broken", f"its baseline: {failure}", seeds=seeds)
    if variant.comparison_key() != base.comparison_key():
        return Verdict("broken", "not comparable: other validation data or another loss", seeds=seeds)
    if variant.validation_rows != base.validation_rows:
        return Verdict("broken", "not comparable: validated on different rows. Score both with eval.py", seeds=seeds)
    if reason := unequal_cost(variant.cost(), base.cost(), variant.equal):
        return Verdict("broken", reason, seeds=seeds)
    if not variant.outcomes.keys() <= base.outcomes.keys():
        return unpaired(variant.scores(metric), base.scores(metric))
    return judge(
        [run.score(metric) - base.outcomes[seed].score(metric) for seed, run in variant.outcomes.items()], looks
    )


def with_baselines(variants: list[Variant]) -> list[tuple[Variant, Variant]]:
    """A variant's baseline is its twin with the first --vary's first value."""
    bases = {variant.choice[1:]: variant for variant in reversed(variants)}
    return [(variant, base) for variant in variants if (base := bases[variant.choice[1:]]) is not variant]


def verdicts(variants: list[Variant], metric: str, looks: range) -> list[tuple[Variant, Variant, Verdict]]:
    pairs = [(variant, base) for variant, base in with_baselines(variants) if variant.outcomes or variant.broken]
    return [(variant, base, verdict_on(variant, base, metric, looks)) for variant, base in pairs]


def score_table(variants: list[Variant], metric: str, looks: range) -> list[list[str]]:
    rows = [["variant", "tuned", metric, "difference (95% interval)", "verdict", "parameters", "tokens", "tokens/s"]]
    judged = {variant: [verdict.figures, str(verdict)] for variant, _, verdict in verdicts(variants, metric, looks)}
    for variant in variants:
        judgement = judged.get(variant, ["", variant.failure(metric) or "baseline"])
        sizes = [f"{variant.mean(key):,.0f}" for key in ("parameters", "tokens", "tokens_per_sec")]
        score = f"{variant.scores(metric).mean():.4f}" if variant.outcomes else ""
        rows.append([variant.name, label(variant.tuned), score, *judgement, *sizes])
    return rows


def tuning_table(variants: list[Variant], metric: str) -> list[list[str]]:
    rows = [[f"{metric} in tuning", *map(label, variants[0].trials)]]
    for variant in variants:
        cells = [f"{o.score(metric):.4f}" + " (best)" * (c == variant.tuned) for c, o in variant.trials.items()]
        rows.append([variant.name, *(cell.replace("nan", "diverged") for cell in cells)])
    return rows


def differences_table(variants: list[Variant]) -> list[list[str]]:
    rows = [[key, *(variant.differences[key] for variant in variants)] for key in variants[0].differences]
    return [["they differ in", *(variant.name for variant in variants)], *rows]


def facts_of(outcome: Outcome, metric: str) -> dict[str, Any]:
    names = ("status", "parameters", "tokens", "tokens_per_sec", "git_commit", "non_embedding_parameters")
    return {
        metric: outcome.score(metric),
        **{name: outcome.summary.get(name) for name in names},
        "flops": outcome.flops,
    }


def report(variants: list[Variant], metric: str, looks: range, folder: Path) -> tuple[str, bool]:
    """Write the tables and the plots. Returns the tables as text, and whether the folder did not hold them already."""
    tuned, trained = [v for v in variants if v.trials], [v for v in variants if v.outcomes]
    tables = [differences_table(variants)] if variants[0].differences else []
    tables += [tuning_table(tuned, metric)] if tuned else []
    tables += [score_table(variants, metric, looks)] if trained else []
    caveats = "".join(f"\n{caveat}" for variant in variants for caveat in variant.caveats)
    markdown, path = "\n".join(map(as_markdown, tables)) + caveats, folder / "table.md"
    if is_new := not (path.exists() and path.read_bytes() == markdown.encode(errors="backslashreplace")):
        set_aside(folder, FILES)
    if tuned:
        trials = [v.columns() | as_columns(c) | facts_of(o, metric) for v in tuned for c, o in v.trials.items()]
        write_csv(folder / "tuning.csv", trials)
        plot_tuning(tuned, metric, folder)
    if trained:
        results, curves = [], []
        for variant in trained:
            for seed, outcome in variant.outcomes.items():
                run = {"variant": variant.name, "tuned": label(variant.tuned), "seed": seed}
                results.append(run | facts_of(outcome, metric) | variant.columns() | as_columns(variant.tuned))
                curves += [run | point for point in curve(outcome, metric)]
        write_csv(folder / "results.csv", results)
        write_csv(folder / "curves.csv", curves)
        plot(trained, metric, folder)
    write_text(path, markdown)
    return "\n\n".join(map(table, tables)) + caveats, is_new
