"""Implements `ablate.py --vary`: gives the variants equal budgets, tunes them, and trains them on the same seeds."""

import argparse
import contextlib
import itertools
import math
import os
from pathlib import Path
from typing import Any

from config import BUDGETS, Config
from config_io import flatten, load_config, updated
from flatlm.checks.invariants import first_cheat
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError, first_line
from flatlm.common.files import without_nan
from flatlm.lab.reports import new_folder
from flatlm.lab.sweeps import variants as grid
from flatlm.lab.sweeps.comparison import choose_metric, report, verdicts, with_baselines
from flatlm.lab.sweeps.listing import list_runs
from flatlm.lab.sweeps.sweep import FAILED, Job, Outcome, Sweep, plan_of
from flatlm.lab.sweeps.variants import Variant, as_columns, folder_named, label, share_settings
from flatlm.lab.verdicts import ledger
from flatlm.lab.verdicts.rules import ROW_KEYS, Cost, Verdict, corrected_budget, equal_budget
from flatlm.models import checkpoint
from flatlm.training.validation import loss_key
from loss import objective_class
from train import train

TUNING_SEED = 1_000_000  # added to the config's, so that no variant is tuned on a seed that it is judged on


def vet(variant: Variant, branch: str | None) -> dict[str, Any]:
    """Return the variant's plan. If the code that it names crashes or is not causal, mark it as broken instead."""
    try:
        plan = plan_of(variant.config, branch)  # This refuses untrusted code that only the checkpoint names.
        objective_class(variant.config)  # Its code is now known to be trusted.
    except UserError:
        raise
    except Exception as error:
        variant.broken = f"it crashed: {first_line(error)}"
        return {}
    # The comparison needs the settings derived from model.depth, such as the batch size.
    variant.config = updated(variant.config, plan["derived"])
    with contextlib.suppress(Exception):  # a layer may run at its own size, though not at check.py's
        if cheat := first_cheat(variant.config, train, ["causal"]):
            variant.broken = f"check.py fails: {cheat}"
    if not any(part["use"] == "validation" for part in plan["data"]):
        raise UserError(f"{variant.name} has no validation data, so it cannot be compared. Set data.val_fraction")
    return plan


def seconds_of(variant: Variant, sweep: Sweep) -> float:
    """Train the variant on its own budget, and return the time that its steps take."""
    [(_, summary)] = sweep.run([Job(variant.name, variant.config)])
    if summary["status"] in FAILED:
        raise UserError(
            f"{variant.name} {summary['status']}, so its training time cannot be the budget for --equal time. Add "
            "--seconds N"
        )
    return summary["tokens"] / summary["tokens_per_sec"]


def equalized(config: Config, baseline: dict, equal: str, branch: str | None) -> Config:
    """Give the config a budget that costs what the baseline's plan does, so that every schedule completes."""
    budget = equal_budget(plan_of(config, branch), baseline, equal)
    if budget and branch:
        raise UserError(
            "runs that start --from a checkpoint keep their own budgets in steps, which cannot be made equal here. "
            "Add --equal nothing"
        )
    return updated(config, budget)


def run_at_equal_flops(jobs: list[Job], sweep: Sweep) -> tuple[list[Outcome], dict[str, dict[str, int]]]:
    """Train the jobs, and again those whose counted FLOPs miss the first one's. Also return their budgets, by name.

    The plan knows nothing of an objective's second pass, of padding, or of blocks that are skipped by the data.
    """
    outcomes = sweep.run(jobs)
    costs: dict[str, Cost] = {}  # of the first seed
    for job, (_, run) in zip(jobs, outcomes, strict=True):
        if run["status"] == "finished":
            costs.setdefault(job.name, Cost(run["tokens"], run["tokens"] / run["steps"], run["flops_per_token"]))
    first = next(iter(costs.values()), None)
    budgets = {name: budget for name, cost in costs.items() if first and (budget := corrected_budget(cost, first))}
    if sweep.branch or not budgets:
        return outcomes, {}
    say(f"training again with other steps, to match the FLOPs that were counted: {', '.join(budgets)}")
    return sweep.run([Job(job.name, updated(job.config, budgets.get(job.name))) for job in jobs]), budgets


def tune_all(variants: list[Variant], axes: list[list[str]], sweep: Sweep, baseline: dict, equal: str) -> None:
    """Train each variant at every point of the --tune grid, and give it the settings with the lowest val_loss."""
    trials = list(itertools.product(variants, itertools.product(*axes)))
    jobs = [
        Job(f"{v.name} {label(choice)}", updated(v.config, {"seed": v.config.seed + TUNING_SEED}, choice))
        for v, choice in trials
    ]
    share_settings([job.config for job in jobs])
    for (variant, choice), job in zip(trials, jobs, strict=True):
        if loss_key(job.config) != loss_key(updated(variant.config, {}, trials[0][1])):
            raise UserError(
                f"--tune cannot choose {label(choice)} by val_loss, because that setting changes what val_loss "
                "measures. Use --vary, and score the runs with eval.py. If the losses are comparable, leave the "
                "setting out of the objective's comparison_key"
            )
    for job in jobs:  # a tuned setting, such as the batch size, may change the cost of a step
        job.config = equalized(job.config, baseline, equal, sweep.branch)
    outcomes = run_at_equal_flops(jobs, sweep)[0] if equal == "flops" else sweep.run(jobs)
    for (variant, choice), outcome in zip(trials, outcomes, strict=True):
        variant.trials[choice] = outcome
    for variant in variants:
        losses = {choice: outcome.score("val_loss") for choice, outcome in variant.trials.items()}
        variant.tuned = min(losses, key=lambda choice: losses[choice] if math.isfinite(losses[choice]) else math.inf)
        variant.config = updated(variant.config, {}, variant.tuned)
        for axis, chosen in zip(axes, variant.tuned, strict=True):
            with contextlib.suppress(ValueError):  # only a grid of numbers has edges
                ordered = sorted(axis, key=lambda setting: float(setting.partition("=")[2]))
                if chosen in (ordered[0], ordered[-1]):
                    variant.caveats.append(
                        f"{variant.name}: the best value, {chosen}, is at the edge of the grid. Widen --tune"
                    )
    share_settings([variant.config for variant in variants])


def train_variants(args: argparse.Namespace, looks: range) -> tuple[list[Variant], Path]:
    varied, tuned = ([grid.parse_axis(axis) for axis in axes] for axes in (args.vary, args.tune))
    keys = [axis.partition("=")[0] for axis in args.vary]
    if args.equal != "nothing" and {*BUDGETS, "schedule.cooldown"} & as_columns((*args.vary, *args.tune)).keys():
        raise UserError(
            f"--vary or --tune changes the training budget, and --equal {args.equal} would undo that. Add --equal "
            "nothing"
        )
    cooldown = [f"schedule.cooldown={args.cooldown}"] if args.cooldown is not None else []
    variants = grid.variants_of(args.config, args.set + cooldown, varied, args.trust_code, args.branch)
    folder = folder_named(variants[0].config, args.name or "-".join(["ablate", *keys]))
    plans = [vet(variant, args.branch) for variant in variants]
    if not (sound := [variant for variant in variants if not variant.broken]):
        raise UserError(f"no variant can be trained. {variants[0].name}: {variants[0].broken}")
    for variant, base in with_baselines(variants):  # they are still trained, since the runs may be wanted anyway
        if not (variant.broken or base.broken) and variant.comparison_key() != base.comparison_key():
            warn(
                f"{variant.name} will get no verdict, because its validation data or its loss differs from that of "
                f"{base.name}. To compare training data, give all variants the same data.val_path"
            )
    if any(flatten(variant.config)[key] != flatten(sound[0].config)[key] for variant in sound for key in ROW_KEYS):
        for variant in sound:
            variant.config = updated(variant.config, {"eval.max_batches": None})
    parent = checkpoint.find(args.branch) if args.branch else None
    baseline = plans[variants.index(sound[0])]
    equal = "time" if baseline["minutes"] and args.equal == "tokens" else args.equal
    is_timed = equal == "time" or any(variant.config.train.minutes for variant in sound)
    with Sweep(folder, 1 if is_timed else args.jobs, args.branch, args.timeout, forgiving=True) as sweep:
        if equal == "time" and not baseline["minutes"]:
            baseline["minutes"] = seconds_of(sound[0], sweep) / 60
        if tuned:
            tune_all(sound, tuned, sweep, baseline, equal)
        for variant in sound:
            variant.config, variant.equal = equalized(variant.config, baseline, equal, args.branch), equal
            variant.inherited_tokens = parent.state["progress"]["tokens"] if parent else 0
        for count in looks:
            seeds = range(sound[0].config.seed, sound[0].config.seed + count)
            runs = [(seed, variant) for seed in seeds for variant in sound if seed not in variant.outcomes]
            jobs = [Job(variant.name, updated(variant.config, {"seed": seed})) for seed, variant in runs]
            corrects = equal == "flops" and count == looks.start
            outcomes, budgets = run_at_equal_flops(jobs, sweep) if corrects else (sweep.run(jobs), {})
            for variant in sound:
                variant.config = updated(variant.config, budgets.get(variant.name))
            for (seed, variant), outcome in zip(runs, outcomes, strict=True):
                variant.outcomes[seed] = outcome
            judged = verdicts(variants, choose_metric(variants), looks)
            undecided = [pair for *pair, verdict in judged if not verdict.is_settled]
            sound = [variant for variant in sound if any(variant in pair for pair in undecided)]
            if not sound:
                break
    return variants, folder


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Return what --json holds: the first verdict, under `comparisons` all of them, and any listed `runs`."""
    if not args.runs:
        most = args.max_seeds or args.seeds
        looks = range(min(args.seeds, most), most + 1)
        return give_verdicts(*train_variants(args, looks), looks, in_ledger=True)
    rows = list_runs(args.runs, args.trust_code)
    variants = grid.read_variants([Path(row["run"]) for row in rows if "objective" in row], args.trust_code, args.equal)
    listed = {"runs": without_nan(rows)}
    if not variants or any(v.comparison_key()[-1] != variants[0].comparison_key()[-1] for v in variants):
        say(reason := "not comparable: for verdicts, name runs that have logged a step, and that have the same loss")
        return Verdict("broken", reason)._asdict() | {"comparisons": []} | listed
    folder = new_folder(folder_named(load_config(args.config, args.set), args.name or "comparison"))
    return give_verdicts(variants, folder, range(0), in_ledger=False) | listed


def give_verdicts(variants: list[Variant], folder: Path, looks: range, in_ledger: bool) -> dict[str, Any]:
    """Print and save the report, and return the verdicts."""
    if os.environ.get("RANK", "0") != "0":
        raise SystemExit(0)
    metric = choose_metric(variants)
    text, is_new = report(variants, metric, looks, folder)
    say(f"\n{text}\nsaved in {folder}: table.md, CSV files and plots")
    results = []
    for variant, base, verdict in verdicts(variants, metric, looks):
        scores = base.scores(metric)[: verdict.seeds or None]
        metadata = {"name": variant.name, "against": base.name, "config": base.config.name, "folder": str(folder)}
        baseline = None if verdict.difference is None else float(scores.mean())
        results.append(verdict._asdict() | metadata | {"metric": metric, "baseline": baseline})
        if is_new and in_ledger:
            ledger.record_trial(folder.parent, results[-1])
    return (results[0] if results else {}) | {"comparisons": results}
