"""Train a ladder of model sizes and token budgets, and fit a scaling law that predicts the loss of larger runs.

    python scale.py run --config configs/tiny.yaml --depths 2,3,4,5 --tokens 250K,500K,1M,2M
    python scale.py run --vary optim.name=adamw,muon      see whether a gain grows or shrinks with scale
    python scale.py fit runs/scale-tiny --compute 1e15    write the compute-optimal size and tokens as a config
    python scale.py fit runs.csv --predict 1.4B,28B       fit any table with the columns parameters, tokens and loss

Run the same command again to resume an interrupted ladder. docs/experiments.md has the method.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker

from config import Config
from config_io import config_parser, load_config, to_yaml
from flatlm.common import named
from flatlm.common.console import command, invocation, say, table, warn
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.lab import ladder
from flatlm.lab.laws import FORMS, Fit, gains, interval, why_no_fit
from flatlm.lab.points import Point, parse_count, parse_counts, read_points
from flatlm.lab.reports import DASHES, as_label, new_axes, save, set_aside, write_json
from flatlm.lab.sweep import file_name
from flatlm.setup.resolve_config import resolve


def span(bounds: list[float], form: str = ".4g") -> str:
    return f"({bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "(no interval)"


def predict(title: str, fit: Fit, parameters: float, tokens: float) -> dict[str, Any]:
    """Say the loss that the law predicts for a run, and return the same for JSON."""
    loss, bounds = fit.law.loss(parameters, tokens), fit.predicted_interval(parameters, tokens)
    say(f"{title}: {parameters:,.0f} parameters on {tokens:,.0f} tokens: loss {loss:.4f} {span(bounds, '.4f')}")
    return {"parameters": parameters, "tokens": tokens, "loss": loss, "interval": bounds}


def describe_fit(fit: Fit, asked: list[float], compute: float, config: Config | None, path: Path) -> dict[str, Any]:
    """Say the law, its prediction for the `asked` parameters and tokens, and the best config for the compute."""
    errors = {form: test.mean_error for form, test in fit.back_tests.items()}
    result: dict[str, Any] = fit.law._asdict() | {"intervals": fit.intervals, "error": fit.error, "form": fit.form}
    result |= {"back_test_errors": errors, "predicted_loss": None, "predicted_interval": None}
    say(f"L = E + A / N^alpha + B / D^beta, on {len(fit.points)} runs; r.m.s. error {fit.error:.2%}; 95% intervals")
    say(table([f"  {name}", f"{result[name]:.4g}", span(bounds)] for name, bounds in fit.intervals.items()))
    misses = " and ".join(f"{error:.2%} with {form}" for form, error in errors.items()) or "too few runs to tell"
    say(f"form: {fit.form}. Error of the back-test, which gives a predicted loss its 90% interval: {misses}")
    warnings = list(fit.warnings())
    if asked:
        run = predict("predicted", fit, *asked)
        result |= {"predicted_loss": run["loss"], "predicted_interval": run["interval"] or None}
        warnings += fit.warnings_at(*asked)

    best = predict(f"best for {compute:.3g} FLOPs", fit, *map(float, fit.law.best(compute)))
    best |= {"compute": compute, "parameters_interval": interval([law.best(compute)[0] for law in fit.laws])}
    say(f"95% interval of that size: {span(best['parameters_interval'], '.3g')}")
    warnings += fit.warnings_at(best["parameters"], best["tokens"])
    if config:
        ready, parameters, tokens = ladder.config_for(config, best["parameters"], compute)
        result["config"] = predict(f"depth {ready.model.depth}", fit, parameters, tokens)
        remarks = "".join(f"# {line}\n" for line in [f"Predicted loss: {result['config']['loss']:.4f}", *warnings])
        write_text(path, remarks + to_yaml(ready))
    for warning in warnings:
        warn(warning)
    say(f"next: {invocation('train')} --config {path}" if config else "add --config F to get that as a config")
    return result | {"best": best, "warnings": warnings}


def describe_gains(fits: dict[str, Fit]) -> dict[str, Any]:
    """Say how each variant's gain over the first one changes with scale, and return the same for JSON."""
    (first, baseline), *ideas = fits.items()
    result = {}
    for name, fit in ideas:
        if not (trends := gains(baseline.points, fit.points, baseline.law)):
            warn(f"{name} cannot be compared with {first}: that needs 3 sizes at which both finished the same budgets")
            continue
        say(f"\n{name} lowers the loss of {first} by {trends['gain']}. With each doubling, that gain changes:")
        say(table([f"  in {by}", trends[by], trends[by].verdict] for by in ("size", "tokens")))
        (multiple, *multiples), (factor, *factors) = trends["saved"].as_factor(), trends["compute"].as_factor()
        verdict = {"shrinks": "fades"}.get(trends["compute"].verdict, trends["compute"].verdict)
        say(f"It is worth {multiple:.3g} times the compute {span(multiples, '.3g')}.")
        say(f"Each doubling of compute multiplies that by {factor:.3f} {span(factors, '.3f')}: {verdict}")
        result[name] = {by: trends[by]._asdict() | {"verdict": trends[by].verdict} for by in ("size", "tokens")}
        result[name]["gain"] = trends["gain"]._asdict()
        result[name]["compute_multiple"] = {"value": multiple, "interval": multiples}
        result[name]["compute"] = {"factor": factor, "interval": factors, "verdict": verdict}
    return result


def plot_laws(fits: dict[str, Fit], compute: float, path: Path) -> None:
    """Plot each size's runs and curve and, in black, the best that the law allows, out to a star at `compute`."""
    axes = new_axes(xlabel="compute, 6 N D (FLOPs)", ylabel="loss", xscale="log", yscale="log")
    for number, (name, fit) in enumerate(fits.items()):
        dashes = DASHES[number % len(DASHES)]
        sizes = sorted({point.parameters for point in fit.points})
        for rank, size in enumerate(sizes):
            colour = colormaps["viridis"](rank / len(sizes))
            flops, losses = np.array([(p.compute, p.loss) for p in fit.points if p.parameters == size]).T
            label = f"{size:,.0f} parameters" if number == 0 and len(sizes) <= 8 else None
            axes.plot(flops, losses, "os^D"[number % 4], color=colour, markersize=4, label=label)
            xs = np.geomspace(flops.min() / 1.2, flops.max() * 2)
            axes.plot(xs, fit.law.loss(size, xs / 6 / size), dashes, color=colour, linewidth=0.8)
        xs = np.geomspace(min(point.compute for point in fit.points), compute)
        label = "the best size, with its 90% interval" if len(fits) == 1 else as_label(name)
        axes.plot(xs, fit.law.loss(*fit.law.best(xs)), f"k*{dashes}", markevery=[-1], markersize=10, label=label)
        if fit.back_tests:
            band = np.array([fit.predicted_interval(*fit.law.best(x)) for x in xs]).T
            axes.fill_between(xs, *band, color="grey", alpha=0.2, linewidth=0)
    for formatter in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
        formatter(ticker.FormatStrFormatter("%.3g"))
    save(axes, path)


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
    set_aside(out, ladder.FIT_FILES)
    out.mkdir(parents=True, exist_ok=True)
    fits, results = {name: Fit(own, args.form) for name, own in variants.items()}, {}
    for name, own in variants.items():
        say(f"\n{name or source}")
        best_file = out / (f"best-{file_name(name)}.yaml" if len(fits) > 1 else "best.yaml")
        results[name] = describe_fit(fits[name], to_predict, compute, config_to_scale(own, run_dir, args), best_file)
    compared = {"variants": results, "gains": describe_gains(fits)} if len(fits) > 1 else {}
    plot_laws(fits, compute, out / "scaling.png")
    for path in filter(None, [out / "fit.json", args.json]):
        write_json(path, results[points[0].variant] | compared)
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
        flag("--depths", metavar="A,B,C", help="numbers of layers (default: four, up to the config's or at least 5)")
        budget = parser.add_mutually_exclusive_group()
        budget.add_argument("--tokens", metavar="A,B,C", help="default: 1, 1/2, 1/4 and 1/8 of the config's budget")
        budget.add_argument("--tokens-per-parameter", metavar="A,B,C", help="budgets in proportion to each size")
        flag("--dry-run", action="store_true", help="print the ladder and stop")
    flag("--predict", metavar="PARAMETERS,TOKENS", help="predict the loss of a run of this size")
    flag("--compute", metavar="FLOPS", help="find the best size for this budget (default: 10 x the largest run's)")
    flag("--where", action="append", default=[], metavar="COLUMN=TEXT", help="select runs; also COLUMN<N, COLUMN>N")
    flag("--pool", action="store_true", help="fit one law even if the runs differ in dataset or settings")
    flag("--form", choices=list(FORMS), help="the law's form (default: the one that best predicts the larger runs)")
    flag("--json", type=Path, metavar="OUT", help="also write the fit to this file")
    args = parser.parse_args()
    to_predict = parse_counts(args.predict, "--predict")
    if len(to_predict) not in (0, 2):
        raise UserError("--predict takes two numbers, the parameters and the tokens, as in --predict 1.4e9,28e9")
    compute = parse_count(args.compute, "--compute") if args.compute else None
    source = ladder.train_ladder(args) if args.action == "run" else args.source.expanduser()
    fit(source, args, to_predict, compute)


if __name__ == "__main__":
    with command():
        main()
