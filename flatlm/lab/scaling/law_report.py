"""A fitted law as text, as JSON, as a plot, and as the config that it recommends."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker

from config import Config
from config_io import to_yaml
from flatlm.common.console import invocation, say, table, warn
from flatlm.common.files import write_text
from flatlm.lab.reports import DASHES, as_label, new_axes, save
from flatlm.lab.scaling.gains import gains
from flatlm.lab.scaling.ladder import config_for
from flatlm.lab.scaling.laws import Fit, Law


def prediction(fit: Fit, parameters: float, tokens: float) -> dict[str, Any]:
    interval = fit.predicted_interval(parameters, tokens)
    return {"parameters": parameters, "tokens": tokens, "loss": fit.law.loss(parameters, tokens), "interval": interval}


def span(interval: list[float], form: str = ".4g") -> str:
    return f"({interval[0]:{form}} to {interval[1]:{form}})" if interval else "(no interval)"


def in_words(parameters: float, tokens: float, loss: float, interval: list[float]) -> str:
    return f"{parameters:,.0f} parameters on {tokens:,.0f} tokens: loss {loss:.4f} {span(interval, '.4f')}"


def form_in_words(fit: Fit) -> str:
    errors = " and ".join(f"{test.mean_error:.2%} with {form}" for form, test in fit.back_tests.items())
    reason = f"Fitted to the cheaper runs, it misses the dearer by {errors}" if errors else "Too few runs to back-test"
    return f"form: {fit.form}. {reason}"


def describe(
    fit: Fit, asked: tuple[float, float] | None, compute: float, config: Config | None, best_file: Path
) -> dict[str, Any]:
    """Say the law, its prediction, and the best use of the compute. Returns the same for JSON."""
    intervals = {name: fit.interval(lambda law, i=i: law[i]) for i, name in enumerate(Law._fields)}  # type: ignore[misc]
    result: dict[str, Any] = fit.law._asdict() | {"predicted_loss": None, "intervals": intervals, "error": fit.error}
    result |= {"form": fit.form, "predicted_interval": None}
    result["back_test_errors"] = {form: test.mean_error for form, test in fit.back_tests.items()}
    say(f"L = E + A / N^alpha + B / D^beta, on {len(fit.points)} runs; r.m.s. error {fit.error:.2%}; 95% intervals")
    say(table([f"  {name}", f"{result[name]:.4g}", span(interval)] for name, interval in intervals.items()))
    say(form_in_words(fit) + ". A predicted loss has a 90% interval, from those errors" * bool(fit.back_tests))
    doubts = fit.doubts()
    if asked:
        result["prediction"] = prediction(fit, *asked)
        result["predicted_loss"] = result["prediction"]["loss"]
        result["predicted_interval"] = result["prediction"]["interval"] or None
        say(f"predicted for {in_words(**result['prediction'])}")
        doubts += fit.doubts_at(*asked)

    best = prediction(fit, *map(float, fit.law.best(compute)))
    sizes = fit.interval(lambda law: law.best(compute)[0])
    result["best"] = best | {"compute": compute, "parameters_interval": sizes}
    say(f"best for {compute:.3g} FLOPs is {in_words(**best)}; size {span(sizes, '.3g')}")
    doubts += fit.doubts_at(best["parameters"], best["tokens"])
    if config:
        ready, parameters, tokens = config_for(config, best["parameters"], compute)
        result["config"] = prediction(fit, parameters, tokens)
        forecast = f"depth {ready.model.depth} has {in_words(**result['config'])}"
        remarks = "".join(f"# {line}\n" for line in [f"Predicted: {forecast}", *doubts])
        write_text(best_file, remarks + to_yaml(ready))
        say(forecast)
    for doubt in doubts:
        warn(doubt)
    say(
        f"next: {invocation('train')} --config {best_file}"
        if config
        else "with --config F, that is written as a config"
    )
    return result | {"warnings": doubts}


def describe_gains(fits: dict[str, Fit]) -> dict[str, Any]:
    (first, baseline), *ideas = fits.items()
    result = {}
    for name, fit in ideas:
        if not (trends := gains(baseline.points, fit.points, baseline.law)):
            warn(f"{name} shares too few whole trunks with {first} to be compared with it")
            continue
        say(f"\n{name} lowers the loss of {first} by {trends['gain']}. With each doubling, that gain changes:")
        say(table([f"  in {by}", trends[by], trends[by].verdict] for by in ("size", "tokens")))
        (multiple, *interval), (factor, *factors) = trends["saved"].as_factor(), trends["compute"].as_factor()
        verdict = {"shrinks": "fades"}.get(trends["compute"].verdict, trends["compute"].verdict)
        say(f"It is worth {multiple:.3g} times the compute {span(interval, '.3g')}.")
        say(f"Each doubling of compute multiplies that by {factor:.3f} {span(factors, '.3f')}: {verdict}")
        result[name] = {by: trends[by]._asdict() | {"verdict": trends[by].verdict} for by in ("size", "tokens")}
        result[name]["gain"] = trends["gain"]._asdict()
        result[name]["compute_multiple"] = {"value": multiple, "interval": interval}
        result[name]["compute"] = {"factor": factor, "interval": factors, "verdict": verdict}
    return result


def plot_laws(fits: dict[str, Fit], compute: float, path: Path) -> None:
    """Each size's runs and its fitted curve; in black, the best that the law allows, out to a star at `compute`."""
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
