"""Does an idea's gain grow or fade with scale? In loss, and as the multiple of compute that it saves."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from flatlm.lab.scaling.laws import Law
from flatlm.lab.scaling.points import Point

MOST = 10  # doublings of compute that one gain can stand for, either way


class Trend(NamedTuple):
    """A mean or a slope, and the half-width of its 95% t interval."""

    value: float
    margin: float

    @classmethod
    def of_mean(cls, values: list[float]) -> "Trend":
        return cls(float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)))

    @classmethod
    def of_slope(cls, xs: list[float], ys: list[float]) -> "Trend":
        line = stats.linregress(xs, ys)
        return cls(float(line.slope), float(stats.t.ppf(0.975, len(xs) - 2) * np.nan_to_num(line.stderr)))

    def __str__(self) -> str:
        return f"{self.value:+.4f} ({self.value - self.margin:+.4f} to {self.value + self.margin:+.4f})"

    @property
    def verdict(self) -> str:
        return (
            "cannot tell" if not abs(self.value) > max(self.margin, 1e-6) else "grows" if self.value > 0 else "shrinks"
        )

    def as_factor(self) -> list[float]:
        """Of a trend in doublings: the factor, and the two ends of its interval."""
        return [2 ** min(self.value + sign * self.margin, 100) for sign in (0, -1, 1)]


def doublings_saved(law: Law, point: Point, gain: float) -> float:
    """How often the baseline's compute must double, size and tokens growing alike, to lower its loss by `gain`."""

    def shortfall(doublings: float) -> float:
        growth = 2 ** (doublings / 2)
        return law.loss(point.parameters * growth, point.tokens * growth) - (law.loss(*point[:2]) - gain)

    if shortfall(MOST) > 0 or shortfall(-MOST) < 0:
        return math.copysign(MOST, gain)
    return float(optimize.brentq(shortfall, -MOST, MOST))


def paired_trunks(baseline: list[Point], idea: list[Point]) -> list[list[tuple[Point, float]]]:
    """The baseline's points, each with how much lower the idea's loss is there. Without trunks, a size is one."""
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
    """The values' mean, and what a doubling of size, and one of tokens, adds. Each trunk counts once."""
    sizes = [math.log2(trunk[0][0].parameters) for trunk in trunks]
    tokens = [np.log2([point.tokens for point, _ in trunk]) for trunk in trunks]
    values = [[value for _, value in trunk] for trunk in trunks]
    by_tokens = Trend.of_mean([np.polyfit(xs, ys, 1)[0] for xs, ys in zip(tokens, values, strict=True)])
    at_equal_tokens = [np.mean(ys) - by_tokens.value * xs.mean() for xs, ys in zip(tokens, values, strict=True)]
    return Trend.of_mean([float(np.mean(ys)) for ys in values]), Trend.of_slope(sizes, at_equal_tokens), by_tokens


def gains(baseline: list[Point], idea: list[Point], law: Law) -> dict[str, Trend]:
    """`law` is the baseline's. `saved` and `compute` are in doublings of compute; the others in loss."""
    trunks = paired_trunks(baseline, idea)
    if len({trunk[0][0].parameters for trunk in trunks}) < 3:
        return {}
    gain, by_size, by_tokens = trends(trunks)
    saved, *parts = trends([[(p, doublings_saved(law, p, lower)) for p, lower in trunk] for trunk in trunks])
    # A doubling of compute is half a doubling of size and half of tokens.
    by_compute = Trend(sum(part.value for part in parts) / 2, math.hypot(*(part.margin for part in parts)) / 2)
    return {"gain": gain, "size": by_size, "tokens": by_tokens, "saved": saved, "compute": by_compute}
