"""Train a ladder of model sizes and token budgets, and fit a scaling law that predicts the loss of larger runs.

    python scale.py run --config configs/tiny.yaml --depths 2,3,4,5 --tokens 250K,500K,1M,2M
    python scale.py run --vary optim.name=adamw,muon      see whether a gain grows or shrinks with scale
    python scale.py fit runs/scale-tiny --compute 1e15    write the compute-optimal size and tokens as a config
    python scale.py fit runs.csv --predict 1.4B,28B       fit any table with the columns parameters, tokens and loss

Run the same command again to resume an interrupted ladder. docs/experiments.md has the method.
"""

import argparse
import itertools
import json
import os
import sys
from pathlib import Path

from config import BUDGETS, Config
from config_io import config_parser, load_config, updated
from flatlm.common import named
from flatlm.common.console import command, say, table
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.lab.reports import as_csv, set_aside
from flatlm.lab.scaling import ladder
from flatlm.lab.scaling.law_report import describe_fit, describe_gains, plot_laws
from flatlm.lab.scaling.laws import FORMS, Fit, why_no_fit
from flatlm.lab.scaling.points import Point, parse_count, read_points, row_of
from flatlm.lab.sweeps.comparison import choose_metric
from flatlm.lab.sweeps.sweep import Sweep, file_name
from flatlm.lab.sweeps.variants import Variant, folder_named, parse_axis, variants_of
from flatlm.setup.resolve_config import resolve
from flatlm.training.validation import loss_key

FIT_FILES = ["fit.json", "scaling.p??", "best*.yaml"]


def parse_counts(text: str | None, flag: str) -> list[float]:
    return [parse_count(part, flag) for part in text.split(",")] if text else []


def plan_ladder(variants: list[Variant], args: argparse.Namespace) -> list[ladder.Rung]:
    """Choose and print the ladder's sizes and token budgets. All variants use the budgets of the first variant."""
    if args.seeds < 1:
        raise UserError("--seeds must be at least 1")
    ladder_keys = {*BUDGETS, "model.depth", "model.d_model", "model.n_layers"}
    if taken := ladder_keys & {axis.partition("=")[0] for axis in args.vary}:
        raise UserError(
            f"--vary cannot change {', '.join(taken)}, which the ladder sets itself. Use --depths and --tokens"
        )
    if others := [variant.name for variant in variants if loss_key(variant.config) != loss_key(variants[0].config)]:
        raise UserError(
            f"{others[0]} and {variants[0].name} have different loss functions, so they cannot be compared. Run a "
            "ladder for each, without --vary"
        )
    for variant in variants:
        variant.config = ladder.scalable(variant.config)
    depths = parse_counts(args.depths, "--depths")
    budgets = parse_counts(args.tokens, "--tokens") or parse_counts(args.tokens_per_parameter, "--tokens-per-parameter")
    rungs = ladder.rungs_of(variants[0].config, depths, budgets, per_parameter=not args.tokens)
    if reason := why_no_fit([(rung.parameters, tokens) for rung in rungs for tokens in rung.budgets]):
        raise UserError(f"this ladder could not support a fit: {reason}. Change --depths or --tokens")
    width = variants[0].config.model.width_per_layer
    rows = [[r.depth, r.depth * width, f"{r.parameters:,}", "  ".join(f"{t:,.0f}" for t in r.budgets)] for r in rungs]
    say(table([["depth", "width", "parameters", "tokens"], *rows]))
    return rungs


def run(args: argparse.Namespace) -> Path:
    """Train the ladder, write its results.csv, and return its folder."""
    variants = variants_of(args.config, args.set, [parse_axis(axis) for axis in args.vary], args.trust_code)
    first = variants[0].config
    folder = folder_named(first, args.name or f"scale-{first.name}")
    rungs = plan_ladder(variants, args)
    planned = [
        (variant, rung, job)
        for variant, rung, seed in itertools.product(variants, rungs, range(first.seed, first.seed + args.seeds))
        for job in ladder.jobs_of(variant.name, updated(variant.config, {"seed": seed}), rung)
    ]
    if args.dry_run:
        raise SystemExit(0)
    with Sweep(folder, args.jobs) as sweep:
        outcomes = sweep.run([job for _, _, job in planned])
    if os.environ.get("RANK", "0") != "0":
        raise SystemExit(0)
    for (variant, _, job), outcome in zip(planned, outcomes, strict=True):
        variant.outcomes[job.config.seed] = outcome
    metric = choose_metric(variants)
    rows = [
        variant.columns()
        | {"depth": rung.depth, "seed": job.config.seed, "trunk": f"depth {rung.depth} seed {job.config.seed}"}
        | row_of(outcome, metric)
        | {"run": outcome.folder.relative_to(folder).as_posix()}
        for (variant, rung, job), outcome in zip(planned, outcomes, strict=True)
    ]
    if (path := folder / "results.csv").exists() and path.read_bytes() != as_csv(rows).encode():
        set_aside(folder, [path.name, *FIT_FILES])
    write_text(path, as_csv(rows))
    return folder


def config_to_scale(points: list[Point], folder: Path, args: argparse.Namespace) -> Config | None:
    """Return the config to scale to the compute-optimal size: the largest run's, or else --config, or else None."""
    largest = max(points, key=lambda point: point.compute)
    if largest.run and (path := folder / largest.run / "config.yaml").is_file():
        config = load_config(path)
        if args.trust_code or args.action == "run" or all(map(named.is_trusted, config.model.layer_names)):
            return config if config.model.depth else ladder.scalable(config)
        say(f"{path} names custom layers outside experiments/. To get the best size as a config, add --trust-code")
    elif args.config:
        return ladder.scalable(resolve(load_config(args.config, args.set))[0])
    return None


def fit(source: Path, args: argparse.Namespace, to_predict: list[float], compute: float | None) -> None:
    """Fit a law to each variant, and save fit.json and scaling.png. `to_predict` is [parameters, tokens] or empty."""
    points = read_points(source, args.where, args.pool)
    compute = compute or 10 * max(point.compute for point in points)
    run_dir = source if source.is_dir() else source.parent
    out = source if source.is_dir() else Path(load_config(args.config, args.set).log.out_dir, f"fit-{source.stem}")
    variants = {point.variant: [own for own in points if own.variant == point.variant] for point in points}
    for name, own in variants.items():
        if reason := why_no_fit([point[:2] for point in own]):
            raise UserError(f"the runs of {name or source} cannot support a fit: {reason}")
    set_aside(out, FIT_FILES)
    out.mkdir(parents=True, exist_ok=True)
    fits, results = {name: Fit(own, args.form) for name, own in variants.items()}, {}
    for name, own in variants.items():
        say(f"\n{name or source}")
        best_file = out / (f"best-{file_name(name)}.yaml" if len(fits) > 1 else "best.yaml")
        results[name] = describe_fit(fits[name], to_predict, compute, config_to_scale(own, run_dir, args), best_file)
    result = results[points[0].variant] | (
        {"variants": results, "gains": describe_gains(fits)} if len(fits) > 1 else {}
    )
    plot_laws(fits, compute, out / "scaling.png")
    for path in filter(None, [out / "fit.json", args.json]):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(result, indent=2))
    say(f"saved in {out}: fit.json and scaling.png")


def main() -> None:
    parser = config_parser(__doc__)
    flag = parser.add_argument
    flag("action", choices=["run", "fit"], help="run: train a ladder and fit it; fit: fit existing results")
    if "fit" in sys.argv[1:2]:
        flag("source", type=Path, metavar="FOLDER_OR_CSV")
    else:
        flag("--vary", action="append", default=[], metavar="KEY=A,B", help="train a ladder for each value of the key")
        flag("--seeds", type=int, default=1, metavar="N", help="seeds to train for each size (default: 1)")
        flag("--jobs", type=int, metavar="N", help="runs to train at once (default: one per GPU, or one per CPU core)")
        flag("--name", help="the ladder's folder in log.out_dir")
        flag(
            "--depths",
            metavar="A,B,C",
            help="numbers of layers (default: four, up to the config's depth or 5, whichever is larger)",
        )
        budget = parser.add_mutually_exclusive_group()
        budget.add_argument("--tokens", metavar="A,B,C", help="default: 1, 1/2, 1/4 and 1/8 of the config's budget")
        budget.add_argument("--tokens-per-parameter", metavar="A,B,C", help="budgets in proportion to each size")
        flag("--dry-run", action="store_true", help="print the ladder and stop")
    flag("--predict", metavar="PARAMETERS,TOKENS", help="predict the loss of a run of this size")
    flag("--compute", metavar="FLOPS", help="find the best size for this budget (default: 10 x the largest run's)")
    flag(
        "--where",
        action="append",
        default=[],
        metavar="COLUMN=TEXT",
        help="fit only the matching runs; COLUMN<N and COLUMN>N work too",
    )
    flag("--pool", action="store_true", help="fit one law even if the runs differ in dataset or settings")
    flag(
        "--form",
        choices=list(FORMS),
        help="the law's form (default: chosen by how well the smaller runs predict the larger ones)",
    )
    flag("--json", type=Path, metavar="OUT", help="also write the fit to this file")
    args = parser.parse_args()
    to_predict = parse_counts(args.predict, "--predict")
    if len(to_predict) not in (0, 2):
        raise UserError("--predict takes two numbers, the parameters and the tokens, as in --predict 1.4e9,28e9")
    compute = parse_count(args.compute, "--compute") if args.compute else None
    source = run(args) if args.action == "run" else args.source.expanduser()
    fit(source, args, to_predict, compute)


if __name__ == "__main__":
    with command():
        main()
