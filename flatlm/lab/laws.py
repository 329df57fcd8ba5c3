"""Fits the Chinchilla law L = E + A / N^alpha + B / D^beta, tests its predictions, and compares variants by it.

N is the number of parameters and D the number of tokens. A back-test fits the law to the runs with less compute and
predicts the rest. It decides whether alpha and beta are one exponent or two, and its errors give the interval of a
prediction. A bootstrap would show only how well the runs determine the constants.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special, stats

from flatlm.lab.points import Point

HUBER = 1e-3  # Errors in log loss beyond this count in proportion, so that one bad run does not bend the law.
STEEPEST = 3.0  # The largest exponent that a fit may have.
DRAWS = 200
FAR = 10  # A prediction that is more than this many times outside the fitted range gets a warning.
FORMS = {"one_exponent": 1, "two_exponents": 2}
CUTS = (1 / 2, 2 / 3, 5 / 6)  # the shares of the runs, cheapest first, that the back-test fits
MUST_WIN_BY = 0.75  # A second exponent is fitted only if it brings the back-test's error below this share.
MOST_DOUBLINGS = 10  # A gain counts as at most this many doublings or halvings of compute.


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best(self, compute: Any) -> tuple[Any, Any]:
        """Return the parameters and tokens with the lowest loss for `compute` FLOPs, counted as 6 N D."""
        logs = np.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * np.log(compute / 6)
        parameters = np.exp(np.clip(logs / (self.alpha + self.beta), 0, np.log(compute / 6)))
        return parameters, compute / 6 / parameters


def why_no_fit(sizes_and_budgets: list[tuple[float, float]]) -> str | None:
    n, d = np.log(sizes_and_budgets).T
    for values, name in ((n, "sizes"), (d, "budgets")):
        if (count := 1 + int((np.diff(np.sort(values)) > 0.01).sum())) < 3:
            return f"a fit needs at least 3 {name}, and there are {count}"
    if (count := len(set(sizes_and_budgets))) < 6:
        return f"the law's 5 constants need at least 6 different runs, and there are {count}"
    if abs(np.corrcoef(n, d)[0, 1]) > 0.999:
        return "tokens rise in step with parameters, so their effects look alike. Train each size on several budgets"
    return None


def fit_law(points: list[Point], form: str, near: Law | None = None) -> Law:
    """Fit from a grid of starts, or from one law that is known to be near."""
    n, d, observed = np.log([point[:3] for point in points]).T
    # The unknowns are the logs of the three terms at the middle of the points, and the exponents.
    exponents = FORMS[form]
    across = np.stack([n.mean() - n, d.mean() - d], axis=1)

    def terms(x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.full(len(n), x[0]), x[1:3] + x[3:] * across])

    def errors(x: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(terms(x), axis=1) - observed

    def slopes(x: np.ndarray) -> np.ndarray:
        shares = special.softmax(terms(x), axis=1)
        by_exponent = shares[:, 1:] * across
        return np.column_stack([shares, by_exponent if exponents == 2 else by_exponent.sum(axis=1)])

    bounds = np.array([[-20] * 3 + [1e-3] * exponents, [20] * 3 + [STEEPEST] * exponents])
    starts = [
        np.array([*(observed.mean() + np.log([floor, (1 - floor) / 2, (1 - floor) / 2])), *powers])
        for floor, *powers in itertools.product((0.2, 0.7), repeat=1 + exponents)
    ]
    if near:
        middle = np.log(near[:3]) - [0, near.alpha * n.mean(), near.beta * d.mean()]
        starts = [np.clip([*middle, *near[3 : 3 + exponents]], *bounds)]
    rough = [optimize.least_squares(errors, start, slopes, bounds).x for start in starts]
    rough = list({tuple(x.round(2)): x for x in rough}.values())  # most starts end in one place
    fits = [optimize.least_squares(errors, x, slopes, bounds, loss="huber", f_scale=HUBER, gtol=1e-12) for x in rough]
    e, a, b, *powers = map(float, min(fits, key=lambda fit: fit.cost).x)
    alpha, beta = powers[0], powers[-1]
    return Law(math.exp(e), math.exp(a + alpha * n.mean()), math.exp(b + beta * d.mean()), alpha, beta)


class BackTest(NamedTuple):
    errors: list[float]  # log predicted less log observed
    runs: int  # that were predicted, some of them from several cuts
    reach: float  # the most doublings of compute between a fit's dearest run and one that it predicted

    @classmethod
    def of(cls, points: list[Point], form: str) -> "BackTest | None":
        """Predict the dearer runs from the cheaper ones. Return None if no cheaper part supports a fit."""
        levels = sorted({point.compute for point in points})[:-1]
        levels = [top for top in levels if not why_no_fit([p[:2] for p in points if p.compute <= top])]
        if not levels:
            return None
        computes = sorted(point.compute for point in points)
        tops = {min(max(computes[math.ceil(share * len(points)) - 1], levels[0]), levels[-1]) for share in CUTS}
        errors = []
        for top in sorted(tops):
            law = fit_law([point for point in points if point.compute <= top], form)
            errors += [math.log(law.loss(*point[:2]) / point.loss) for point in points if point.compute > top]
        return cls(errors, sum(compute > min(tops) for compute in computes), math.log2(computes[-1] / min(tops)))

    @property
    def mean_error(self) -> float:
        return float(np.abs(self.errors).mean())


def interval(draws: list[float]) -> list[float]:
    """Return the range of the middle 95% of a bootstrap's values, or nothing if there is only the fit's own."""
    return np.percentile(draws, [2.5, 97.5]).tolist() if len(draws) > 1 else []


class Fit:
    """A law with its uncertainty. Without `form`, the back-test chooses one."""

    def __init__(self, points: list[Point], form: str | None = None) -> None:
        self.points = points
        self.back_tests = {name: test for name in FORMS if (test := BackTest.of(points, name))}
        one, two = [test.mean_error for test in self.back_tests.values()] or (0, 0)
        self.form = form or ("two_exponents" if two < MUST_WIN_BY * one else "one_exponent")
        self.law = fit_law(points, self.form)
        # The root mean square of the errors, as a share of the loss.
        self.error = math.sqrt(np.mean([(self.law.loss(*point[:2]) / point.loss - 1) ** 2 for point in points]))
        names = dict.fromkeys(point.trunk for point in sorted(points))
        self.trunks = [[point for point in points if point.trunk == name] for name in names]
        self.laws = [self.law, *self.bootstrap()]
        self.intervals = {name: interval([getattr(law, name) for law in self.laws]) for name in Law._fields}

    def bootstrap(self) -> list[Law]:
        """Fit whole trunks drawn with replacement. Of three trunks, the only draw that can be fitted is those three."""
        if (count := len(self.trunks)) <= 3:
            return []
        picks = list(map(tuple, np.sort(np.random.default_rng(0).integers(count, size=(DRAWS, count)))))
        samples = {pick: [point for index in pick for point in self.trunks[index]] for pick in picks}
        laws = {k: fit_law(s, self.form, self.law) for k, s in samples.items() if not why_no_fit([p[:2] for p in s])}
        return [laws[pick] for pick in picks if pick in laws]

    def predicted_interval(self, parameters: float, tokens: float) -> list[float]:
        """Return a 90% interval of one run's loss. Past the back-test's reach, it widens as a random walk would."""
        if not (test := self.back_tests.get(self.form)):
            return []
        spread = max(math.sqrt(np.square(test.errors).mean()), self.error)
        beyond = math.log2(6 * parameters * tokens / max(point.compute for point in self.points))
        margin = stats.t.ppf(0.95, test.runs) * spread * math.sqrt(max(1, beyond / max(1, test.reach)))
        return [float(self.law.loss(parameters, tokens) * math.exp(sign * margin)) for sign in (-1, 1)]

    def warnings(self) -> Iterator[str]:
        """Yield the reasons to doubt the law."""
        n, d, losses = np.array([point[:3] for point in self.points]).T
        for name, what, start in (("alpha", "size", (n.min(), d.max())), ("beta", "tokens", (n.max(), d.min()))):
            low, high = self.intervals[name] or [getattr(self.law, name)] * 2
            if self.law.loss(*start) - self.law.loss(n.max(), d.max()) < max(2 * self.error, 0.002) * losses.mean():
                yield f"the loss hardly falls with {what}, so the fit is poor. Train over a wider range of {what}"
            elif high > min(4 * low, 0.99 * STEEPEST):
                yield f"the runs do not determine the exponent {name}. Train over a wider range of {what}"
        if 0.01 * losses.min() > self.law.E:
            yield "the runs show no floor to the loss (E is near 0), so predictions for larger runs will be too low"
        if self.error > 0.03:
            yield f"the law misses the losses by {self.error:.1%}. Check that all runs share one recipe and one dataset"
        if (count := len(self.trunks)) < 6:
            yield f"with {count} trunks, the constants' intervals are missing or too narrow. Add --depths or --seeds"
        if (epochs := max(point.epochs for point in self.points)) > 1.001:
            yield f"the runs repeated their data up to {epochs:.1f} times, but the law assumes no repeated token"

    def warnings_at(self, parameters: float, tokens: float) -> Iterator[str]:
        """Yield the reasons to doubt the prediction for one run."""
        n, d, _ = np.array([point[:3] for point in self.points]).T
        ratios = {"parameters": parameters / n, "tokens": tokens / d, "tokens a parameter": tokens / parameters * n / d}
        beyond = {name: max(ratio.min(), 1 / ratio.max()) for name, ratio in ratios.items()}
        far = [f"{times:,.0f} times in {name}" for name, times in beyond.items() if times > 1.05 * FAR]
        if (times := parameters * tokens / (n * d).max()) > 3 * FAR:
            far.append(f"{times:,.0f} times in compute")
        if far:
            run = f"{parameters:.3g} parameters on {tokens:.3g} tokens"
            yield f"{run} lie far outside the fitted runs, so the prediction is unreliable: {', '.join(far)}"
        if (epochs := max(point.epochs / point.tokens for point in self.points) * tokens) > 1.001:
            yield f"{tokens:.3g} tokens would repeat the data {epochs:.1f} times, for a higher loss than predicted"


class Trend(NamedTuple):
    """A mean or a slope, and the half-width of its 95% t interval."""

    value: float
    margin: float

    @classmethod
    def of_mean(cls, values: list[float]) -> "Trend":
        return cls(float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)))

    def __str__(self) -> str:
        return f"{self.value:+.4f} ({self.value - self.margin:+.4f} to {self.value + self.margin:+.4f})"

    @property
    def verdict(self) -> str:
        is_clear = abs(self.value) > max(self.margin, 1e-6)
        return ("grows" if self.value > 0 else "shrinks") if is_clear else "cannot tell"

    def as_factor(self) -> list[float]:
        """Convert a trend that is measured in doublings to a factor and the two ends of its interval."""
        return [2 ** min(self.value + sign * self.margin, 100) for sign in (0, -1, 1)]


def doublings_saved(law: Law, point: Point, gain: float) -> float:
    """Return how often the compute must double, with size and tokens growing alike, to lower the loss by `gain`."""

    def shortfall(doublings: float) -> float:
        growth = 2 ** (doublings / 2)
        return law.loss(point.parameters * growth, point.tokens * growth) - (law.loss(*point[:2]) - gain)

    if shortfall(MOST_DOUBLINGS) > 0 or shortfall(-MOST_DOUBLINGS) < 0:
        return math.copysign(MOST_DOUBLINGS, gain)
    return float(optimize.brentq(shortfall, -MOST_DOUBLINGS, MOST_DOUBLINGS))


def paired_trunks(baseline: list[Point], idea: list[Point]) -> list[list[tuple[Point, float]]]:
    """Return the baseline's points by trunk, or else by size, each with how much lower the idea's loss is there."""
    is_named = bool({point.trunk for point in baseline} & {point.trunk for point in idea})
    sides: dict[object, tuple[list[Point], list[Point]]] = defaultdict(lambda: ([], []))
    for side, points in enumerate((baseline, idea)):
        for point in sorted(points):
            sides[point.trunk if is_named else point.parameters][side].append(point)
    return [
        [(ours, ours.loss - theirs.loss) for ours, theirs in zip(*pair, strict=True)]
        for pair in sides.values()
        if len(pair[0]) == len(pair[1]) and len({point.tokens for point in pair[0]}) > 1
    ]


def trends(trunks: list[list[tuple[Point, float]]]) -> tuple[Trend, Trend, Trend]:
    """Return the values' mean, and what a doubling of size, and one of tokens, adds. Each trunk counts once."""
    sizes = [math.log2(trunk[0][0].parameters) for trunk in trunks]
    tokens = [np.log2([point.tokens for point, _ in trunk]) for trunk in trunks]
    values = [[value for _, value in trunk] for trunk in trunks]
    by_tokens = Trend.of_mean([np.polyfit(xs, ys, 1)[0] for xs, ys in zip(tokens, values, strict=True)])
    at_equal_tokens = [np.mean(ys) - by_tokens.value * xs.mean() for xs, ys in zip(tokens, values, strict=True)]
    line = stats.linregress(sizes, at_equal_tokens)
    by_size = Trend(float(line.slope), float(stats.t.ppf(0.975, len(sizes) - 2) * np.nan_to_num(line.stderr)))
    return Trend.of_mean([float(np.mean(ys)) for ys in values]), by_size, by_tokens


def gains(baseline: list[Point], idea: list[Point], law: Law) -> dict[str, Trend]:
    """Compare by the baseline's `law`. `saved` and `compute` are in doublings of compute, and the others in loss."""
    trunks = paired_trunks(baseline, idea)
    if len({trunk[0][0].parameters for trunk in trunks}) < 3:
        return {}
    gain, by_size, by_tokens = trends(trunks)
    saved, *parts = trends([[(p, doublings_saved(law, p, lower)) for p, lower in trunk] for trunk in trunks])
    # A doubling of compute is half a doubling of size and half of tokens.
    by_compute = Trend(sum(part.value for part in parts) / 2, math.hypot(*(part.margin for part in parts)) / 2)
    return {"gain": gain, "size": by_size, "tokens": by_tokens, "saved": saved, "compute": by_compute}
