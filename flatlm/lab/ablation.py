"""Implements `ablate.py --vary`: gives the variants equal budgets, tunes them, and trains them on the same seeds."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from config import BUDGETS
from config_io import flatten, updated
from flatlm.checks.invariants import first_cheat
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError, first_line
from flatlm.lab.comparison import NOT_COMPARABLE, Comparison, validation_key
from flatlm.lab.sweep import Run, Sweep, folder_named, plan_of
from flatlm.lab.variants import (
    Variant,
    as_columns,
    baseline_of,
    label,
    parse_axis,
    require_one_loss,
    share_settings,
    variants_of,
)
from flatlm.lab.verdicts import ROW_KEYS, Summary, corrected_budget, equal_budget, score
from flatlm.models import checkpoint
from loss import objective_class
from train import train

TUNING_SEED = 1_000_000  # This is added to the config's seed, so that no variant is tuned on a seed that judges it.


def vet(variant: Variant, branch: str | None) -> Summary:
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
    with contextlib.suppress(Exception):  # A layer may run at its own size, though not at check.py's.
        if cheat := first_cheat(variant.config, train, ["causal"]):
            variant.broken = f"check.py fails: {cheat}"
    return plan


def minutes_of(variant: Variant, sweep: Sweep) -> float:
    """Train the variant on its own budget, and return the time that its steps take."""
    sweep.train([run := Run(variant.name, variant.config)])
    if "tokens_per_sec" not in run.summary:
        raise UserError(f"{variant.name} {run.summary['status']}, so it gives no budget in time. Add --seconds N")
    return run.summary["tokens"] / run.summary["tokens_per_sec"] / 60


def train_seeds(variants: list[Variant], seeds: range, sweep: Sweep) -> None:
    """Train each variant on those of the seeds that it has no run for."""
    runs = []
    for seed, variant in itertools.product(seeds, variants):
        if seed not in variant.runs:
            variant.runs[seed] = Run(variant.name, updated(variant.config, {"seed": seed}))
            runs.append(variant.runs[seed])
    sweep.train(runs)
    if sweep.branch and (parent := checkpoint.find(sweep.branch)):
        for run in runs:
            run.summary["parent_tokens"] = parent.state["progress"]["tokens"]


def train_at_equal_cost(variants: list[Variant], seeds: range, sweep: Sweep, baseline: Summary, equal: str) -> None:
    """Give each variant a budget that costs what the plan `baseline` does, so that every schedule completes. Train it.

    At equal FLOPs, a variant whose counted FLOPs then miss the first one's is trained again with a corrected budget.
    """
    for variant in variants:
        budget = equal_budget(plan_of(variant.config, sweep.branch), baseline, equal)
        if budget and sweep.branch:
            raise UserError("runs that start --from a checkpoint cannot get other budgets. Add --equal nothing")
        variant.config = updated(variant.config, budget)
    train_seeds(variants, seeds, sweep)
    if equal == "flops" and not sweep.branch:
        finished = {v: [run for run in v.runs.values() if run.summary["status"] == "finished"] for v in variants}
        counted = [(variant, runs[0]) for variant, runs in finished.items() if runs]
        for variant, run in counted[1:]:
            if budget := corrected_budget(run.plan, run.summary, counted[0][1].summary):
                say(f"training {variant.name} again with another budget, to match the FLOPs that were counted")
                variant.config, variant.runs = updated(variant.config, budget), {}
        train_seeds(variants, seeds, sweep)


def tune(variants: list[Variant], axes: list[list[str]], sweep: Sweep, baseline: Summary, equal: str) -> None:
    """Train each variant at every point of the --tune grid, and give it the settings with the lowest val_loss."""
    grid, seed = list(itertools.product(*axes)), variants[0].config.seed + TUNING_SEED
    trials = {v: [Variant(f"{v.name} {label(c)}", c, updated(v.config, {}, c)) for c in grid] for v in variants}
    every_trial = list(itertools.chain(*trials.values()))
    share_settings(every_trial)
    for own in trials.values():
        require_one_loss(own, "--tune cannot choose between them. Use --vary, and score the runs with eval.py")
    train_at_equal_cost(every_trial, range(seed, seed + 1), sweep, baseline, equal)
    for variant, own in trials.items():
        variant.trials = {trial.choice: trial.runs[seed] for trial in own}
        losses = [score(run.summary, "val_loss") for run in variant.trials.values()]
        variant.tuned = list(variant.trials)[np.nan_to_num(losses, nan=np.inf).argmin()]
        variant.config = updated(variant.config, {}, variant.tuned)
    share_settings(variants)


def edges_of_grid(variants: list[Variant], axes: list[list[str]]) -> Iterator[str]:
    """Yield a warning for each tuned value that is the lowest or the highest of its axis."""
    for variant in variants:
        for axis, chosen in zip(axes, variant.tuned, strict=False):
            with contextlib.suppress(ValueError):  # Only an axis of numbers has edges.
                ordered = sorted(axis, key=lambda setting: float(setting.partition("=")[2]))
                if chosen in (ordered[0], ordered[-1]):
                    yield f"{variant.name}: the best value, {chosen}, is at the edge of the grid. Widen --tune"


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Add seeds until every verdict is clear, write the report, and return the verdicts as --json holds them."""
    variants, tuned = variants_of(args, args.branch), [parse_axis(axis) for axis in args.tune]
    if args.equal != "nothing" and {*BUDGETS, "schedule.cooldown"} & as_columns(args.vary + args.tune).keys():
        raise UserError(f"--equal {args.equal} would undo the budgets of --vary or --tune. Add --equal nothing")
    folder = folder_named(variants[0].config, args.name or "-".join(["ablate", *as_columns(args.vary)]))
    plans = {variant: vet(variant, args.branch) for variant in variants}
    if not (active := [variant for variant in variants if not variant.broken]):
        raise UserError(f"no variant can be trained. {variants[0].name}: {variants[0].broken}")
    baseline, first = plans[active[0]], active[0].config
    settings = [flatten(variant.config) for variant in active]
    varied = {key for own in settings for key in ROW_KEYS if own[key] != settings[0][key]}
    if varied or as_columns(args.tune).keys() & ROW_KEYS:
        for variant in active:
            variant.config = updated(variant.config, {"eval.max_batches": None})
    keys = {variant: validation_key(Run(variant.name, variant.config, summary=plans[variant])) for variant in active}
    for variant in active:  # Such a variant is still trained, since its runs may be wanted anyway.
        if keys[variant] != keys[baseline_of(variant, active)]:
            warn(f"{variant.name} will get no verdict. It is {NOT_COMPARABLE}")
    equal = "time" if baseline["minutes"] and args.equal == "tokens" else args.equal
    is_timed = equal == "time" or any(variant.config.train.minutes for variant in active)
    comparison = Comparison(variants, equal, args.looks)
    with Sweep(folder, 1 if is_timed else args.jobs, args.branch, args.timeout) as sweep:
        if equal == "time" and not baseline["minutes"]:
            baseline["minutes"] = minutes_of(active[0], sweep)
        if tuned:
            tune(active, tuned, sweep, baseline, equal)
        train_at_equal_cost(active, range(first.seed, first.seed + args.looks[0]), sweep, baseline, equal)
        for count in args.looks[1:]:
            undecided = [pair for pair, verdict in comparison.verdicts().items() if not verdict.is_settled]
            active = [variant for variant in active if any(variant in pair for pair in undecided)]
            train_seeds(active, range(first.seed, first.seed + count), sweep)
    return comparison.report(folder, list(edges_of_grid(variants, tuned)), in_ledger=True)
