"""Gives a variant its baseline's budget and compares their runs, for `--vary`, `--against` and existing runs alike.

The t test is group sequential, with Pocock's boundary, so it may stop after any seed. Every look at the results uses
the same nominal level, chosen so that, if there is no true difference, the chance of ever saying `better` is 2.5%, and
likewise for `worse`. The intervals are repeated confidence intervals: together they cover the true difference 95% of
the time, so the interval at which the test stops does too.

This file imports nothing that an experiment edits. It knows a run only by its plan and its summary.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from flatlm.common.errors import UserError

Summary = dict[str, Any]  # a run's summary.json, or the plan that its dry run returns
ALPHA = 0.025  # on each side
DEFAULT_MAX_SEEDS, MOST_SEEDS = 6, 100
TOLERANCE = 0.05  # Chats and documents vary in length, so equal budgets give only nearly equal tokens.
# If two configs differ in one of these, the batches of eval.max_batches would be other text. Both then score all of it.
ROW_KEYS = ["train.batch_size", "data.seq_len", "data.layout", "data.tokenizer", "data.bpe_vocab_size"]


def scaled_budget(run: Summary, ratio: float) -> dict[str, Any]:
    """Return the settings that make a run `ratio` times as long, and change nothing else about it."""
    pinned = run["derived"]  # The dial would derive other settings from another budget.
    if run["stages_by_data"]:  # A budget in steps would move the batch-size stages.
        return pinned | {"train.max_tokens": round(run["tokens"] * ratio)}
    return pinned | {"train.max_steps": max(1, round(run["steps"] * ratio))}


def equal_budget(plan: Summary, baseline: Summary, equal: str) -> dict[str, Any]:
    """Return the settings that give `plan` the cost of the baseline's plan in `equal`, the value of --equal."""
    if equal == "nothing":
        return {}
    if baseline["minutes"]:
        if equal == "flops":
            raise UserError("--equal flops needs a budget in steps or tokens, not in minutes. Set train.max_steps")
        return {"train.minutes": baseline["minutes"]}
    if math.isnan(ratio := baseline[equal] / plan[equal]):
        ratio = baseline["tokens"] / plan["tokens"]  # The FLOPs depend on the data. `corrected_budget` takes over.
    return scaled_budget(plan, ratio) if plan["minutes"] or abs(ratio - 1) >= 0.5 / plan["steps"] else {}


def corrected_budget(plan: Summary, run: Summary, baseline: Summary) -> dict[str, Any]:
    """Return the settings with which a finished run would spend the baseline's counted FLOPs, unless it nearly did.

    A plan knows nothing of an objective's second pass, of padding, or of blocks that the data makes a model skip.
    """
    ratio = cost([baseline], "flops")[0] / cost([run], "flops")[0]
    return scaled_budget(plan | run, ratio) if abs(ratio - 1) > max(TOLERANCE / 2, 0.5 / run["steps"]) else {}


def cost(runs: Collection[Summary], equal: str) -> np.ndarray:
    """Return the mean tokens or FLOPs of a run, and of one of its steps. A branch is charged from its fork on."""
    costs = []
    for run in runs:
        per_token = (run.get("flops_per_token") or math.nan) if equal == "flops" else 1
        costs.append(per_token * np.array([run["tokens"] - run.get("parent_tokens", 0), run["tokens"] / run["steps"]]))
    return np.mean(costs, axis=0)


def score(run: Summary, metric: str) -> float:
    """Return the metric at the end of the run, or NaN if the run failed."""
    value = run.get(f"final_{metric}")
    return math.nan if value is None else value


def choose_metric(runs: Collection[Summary]) -> str:
    """Loss per token cannot be compared across tokenizers. Bits per byte can. Without validation, there is `loss`."""
    if {name for run in runs for name in ("loss", "val_loss") if math.isfinite(score(run, name))} == {"loss"}:
        return "loss"
    return "val_bits_per_byte" if len({run["tokenizer"] for run in runs if "tokenizer" in run}) > 1 else "val_loss"


class Verdict(NamedTuple):
    verdict: str  # better, worse, unclear or broken
    reason: str
    difference: float | None = None  # the variant's loss less the baseline's
    interval: list[float] | None = None
    seeds: int = 0
    baseline: float | None = None  # the baseline's mean loss

    @property
    def is_settled(self) -> bool:
        """Tell whether more seeds would be wasted."""
        return self.verdict != "unclear" or self.difference == 0

    @property
    def figures(self) -> str:
        interval = " ({:+.4f} to {:+.4f})".format(*self.interval) if self.interval else ""
        return "" if self.difference is None else f"{self.difference:+.4f}{interval}"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


@functools.cache
def nominal_level(looks: range) -> float:
    """Return the one-sided level of each look. t statistics have no closed form for it, so it is simulated."""
    if len(looks) <= 1:
        return ALPHA
    rng, trials = np.random.default_rng(0), 100_000
    total, squares, lowest = np.zeros(trials), np.zeros(trials), np.ones(trials)
    for seeds in range(1, looks.stop):
        drawn = rng.standard_normal(trials)
        total, squares = total + drawn, squares + drawn**2
        if seeds in looks and seeds > 1:
            t = total / np.sqrt(seeds * (squares - total**2 / seeds) / (seeds - 1))
            lowest = np.minimum(lowest, special.stdtr(seeds - 1, t))
    return float(np.quantile(lowest, ALPHA))


def of_interval(difference: float, margin: float, seeds: int) -> Verdict:
    """Return the verdict on `difference` plus or minus `margin`, which is NaN if there is no interval."""
    if math.isnan(margin):
        return Verdict("unclear", "too few seeds to tell", difference, None, seeds)
    if abs(difference) <= margin:
        verdict, reason = "unclear", "these seeds cannot tell them apart" if margin else "no difference"
    else:
        verdict, reason = ("better", "the loss is lower") if difference < 0 else ("worse", "the loss is higher")
    return Verdict(verdict, reason, difference, [difference - margin, difference + margin], seeds)


def judge(differences: Sequence[float], looks: range = range(0)) -> Verdict:
    """Test one difference for each seed. `looks` holds every number of seeds at which the trial may stop."""
    seeds, mean = len(differences), float(np.mean(differences))
    if not any(differences):  # The runs are the same, bit for bit.
        return of_interval(0.0, 0.0, seeds)
    if seeds < max(2, looks.start):
        return of_interval(mean, math.nan, seeds)
    critical = -special.stdtrit(seeds - 1, nominal_level(looks))
    return of_interval(mean, float(critical * np.std(differences, ddof=1) / math.sqrt(seeds)), seeds)


def compare(runs: dict[int, Summary], baseline: dict[int, Summary], metric: str, equal: str, looks: range) -> Verdict:
    """Compare two sets of runs, which are keyed by seed and have a score each. Unmatched seeds get Welch's test."""
    if equal in ("tokens", "flops"):
        (spent, step), (allowed, baseline_step) = cost(runs.values(), equal), cost(baseline.values(), equal)
        if not abs(spent - allowed) < TOLERANCE * allowed + max(step, baseline_step):
            reason = f"not at equal cost: it trained on {spent:,.0f} {equal}, and the baseline on {allowed:,.0f}"
            return Verdict("broken", f"{reason}. To compare them anyway, add --equal nothing", seeds=len(runs))
    is_paired = runs.keys() <= baseline.keys()
    ours = np.array([score(run, metric) for run in runs.values()])
    theirs = np.array([score(baseline[seed], metric) for seed in (runs if is_paired else baseline)])
    if is_paired:
        return judge(list(ours - theirs), looks)._replace(baseline=float(theirs.mean()))
    difference, margin = float(ours.mean() - theirs.mean()), math.nan
    if min(len(ours), len(theirs)) > 1:
        from scipy import stats  # It is slow to import, and `--against` does not need it.

        margin = float(stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval().high - difference)
    verdict = of_interval(difference, margin, len(ours))
    return verdict._replace(reason=f"{verdict.reason} (other seeds, so not paired)", baseline=float(theirs.mean()))
