"""Trains a ladder of model sizes and token budgets from one config, and turns a fitted size back into a config.

Each size is trained once at a constant learning rate; that run is called the trunk. Each smaller budget branches from
the trunk and decays the learning rate over its last fifth, which gives the same result as a separate run.
"""

import argparse
import itertools
import math
import os
from pathlib import Path

import numpy as np

from config import BUDGETS, CheckpointConfig, Config, EvalConfig, LogConfig
from config_io import updated
from flatlm.common.console import say, table
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.lab.laws import why_no_fit
from flatlm.lab.points import parse_counts, row_of
from flatlm.lab.reports import as_csv, set_aside
from flatlm.lab.sweep import Run, Sweep, folder_named, plan_of
from flatlm.lab.variants import as_columns, require_one_loss, variants_of
from flatlm.lab.verdicts import choose_metric
from flatlm.models.building import non_embedding_parameters
from optim import warmup_steps

COOL_DOWN = 0.2  # The share of each budget over which the learning rate decays.
FIT_FILES = ["fit.json", "scaling.p??", "best*.yaml"]


def scalable(config: Config) -> Config:
    """Return the config with model.depth set so as to keep its proportions, and with its own shape as muP's base."""
    model = config.model
    if model.init_from or model.transformers:
        raise UserError("a ladder trains model.py from scratch. Unset model.init_from and model.transformers")
    width = model.width_per_layer
    if not (model.depth or "model.width_per_layer" in config.given):
        width = 8 * max(1, round(model.d_model / model.n_layers / 8))
    dial = {"depth": model.n_layers, "width_per_layer": width}
    if not {"model.base_width", "model.base_layers"} & config.given.keys():
        dial |= {"base_width": model.d_model, "base_layers": model.n_layers}
    return updated(config, {"model": dial})


def plan_ladder(config: Config, args: argparse.Namespace) -> dict[int, list[float]]:
    """Print and return each depth's token budgets. By default there are four depths, and four budgets that halve."""
    top = max(config.model.n_layers, 5)
    depths = parse_counts(args.depths, "--depths") or np.geomspace(max(2, top / 4), top, 4)
    ladder, places, rows = {}, [], [["depth", "width", "parameters", "tokens"]]
    for depth in sorted({round(depth) for depth in depths}):
        plan = plan_of(updated(config, {"model.depth": depth}))
        size = plan["non_embedding_parameters"]
        budgets = [size * ratio for ratio in parse_counts(args.tokens_per_parameter, "--tokens-per-parameter")]
        budgets = budgets or parse_counts(args.tokens, "--tokens") or [plan["tokens"] / n for n in (1, 2, 4, 8)]
        ladder[depth] = sorted(budgets)
        places += [(size, tokens) for tokens in budgets]
        shown = "  ".join(f"{tokens:,.0f}" for tokens in ladder[depth])
        rows.append([str(depth), str(depth * config.model.width_per_layer), f"{size:,}", shown])
    if reason := why_no_fit(places):
        raise UserError(f"this ladder could not support a fit: {reason}. Change --depths or --tokens")
    say(table(rows))
    return ladder


def runs_of(name: str, config: Config, depth: int, budgets: list[float]) -> list[Run]:
    """Return the trunk, which is also the longest budget's run, and then its branches."""
    config = updated(config, {"model.depth": depth, "eval": {"interval": 0, "interval_epochs": None}})
    if config.dial.optim:  # All of a size's runs share the settings that the dial gives its longest one.
        config = updated(config, plan_of(updated(config, {"train.max_tokens": round(budgets[-1])}))["derived"])
    plan = plan_of(config)
    lengths = sorted({round(tokens * plan["steps"] / plan["tokens"]) for tokens in budgets}, reverse=True)
    if lengths[-1] < 5:
        raise UserError(f"{budgets[0]:,.0f} tokens are under 5 steps. Raise --tokens, or lower train.batch_size")
    warmup = min(warmup_steps(config.schedule, lengths[0]), lengths[-1] // 2)
    forks = {steps: steps - round(COOL_DOWN * steps) for steps in lengths}
    runs: list[Run] = []
    for steps, fork in forks.items():
        schedule = {"name": "wsd", "warmup_steps": warmup, "stable_steps": None, "decay_steps": steps - fork}
        changes = {"train.max_steps": steps, "schedule": schedule, "eval.patience": None, "log.metrics": None}
        changes["checkpoint"] = {"keep": 1, "milestones": [] if runs else list(forks.values())[1:]}
        trunk = (runs[0], fork) if runs else None
        runs.append(Run(f"{name} depth {depth} steps {steps}", updated(config, changes), fork=trunk))
    return runs


def train_ladder(args: argparse.Namespace) -> Path:
    """Train a ladder for each variant, all on the first one's budgets. Write results.csv, and return its folder."""
    variants = variants_of(args)
    if args.seeds < 1:
        raise UserError("--seeds must be at least 1")
    if taken := {*BUDGETS, "model.depth", "model.d_model", "model.n_layers"} & as_columns(args.vary).keys():
        raise UserError(f"the ladder sets {', '.join(taken)} itself. Use --depths and --tokens, not --vary")
    require_one_loss(variants, "Run a ladder for each, without --vary")
    first = scalable(variants[0].config)
    folder, ladder = folder_named(first, args.name or f"scale-{first.name}"), plan_ladder(first, args)
    runs = {
        run: variant.columns() | {"depth": depth, "seed": seed, "trunk": f"depth {depth} seed {seed}"}
        for variant, depth, seed in itertools.product(variants, ladder, range(first.seed, first.seed + args.seeds))
        for run in runs_of(variant.name, updated(scalable(variant.config), {"seed": seed}), depth, ladder[depth])
    }
    if args.dry_run:
        raise SystemExit(0)
    with Sweep(folder, args.jobs) as sweep:
        sweep.train(list(runs))
    if os.environ.get("RANK", "0") != "0":
        raise SystemExit(0)
    metric = choose_metric([run.summary for run in runs])
    text = as_csv([names | row_of(run, metric) | {"run": f"runs/{run.folder.name}"} for run, names in runs.items()])
    if (path := folder / "results.csv").exists() and path.read_bytes() != text.encode():
        set_aside(folder, [path.name, *FIT_FILES])
    write_text(path, text)
    return folder


def config_for(config: Config, parameters: float, compute: float) -> tuple[Config, int, int]:
    """Return the config at the depth nearest to that size, its parameters, and the tokens that spend the compute."""

    def size(depth: int) -> int:
        return non_embedding_parameters(updated(config, {"model.depth": depth}).model)

    depth = config.model.n_layers
    for _ in range(3):  # The parameters grow nearly as the cube of the depth.
        depth = min(1024, max(1, round(depth * (parameters / size(depth)) ** (1 / 3))))
    depth = min(range(max(1, depth - 2), depth + 3), key=lambda depth: abs(math.log(size(depth) / parameters)))
    tokens = max(1, round(compute / 6 / size(depth)))
    schedule = {"name": "wsd", "stable_ratio": 1 - COOL_DOWN, "stable_steps": None, "decay_steps": None}
    best = updated(config, {"model.depth": depth, "train.max_tokens": tokens, "schedule": schedule})
    best.log, best.checkpoint, best.eval.interval = LogConfig(), CheckpointConfig(), EvalConfig().interval
    best.train.threads = None
    return best, size(depth), tokens
