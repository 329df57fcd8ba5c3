"""What a sweep compares: its variants, and how each of their runs came out."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Config
from flatlm.common import named
from flatlm.common.errors import UserError, redact
from flatlm.lab.verdicts.costs import Cost
from flatlm.monitoring.metrics import read_metrics
from flatlm.sources.sources import training_sources, validation_sources
from loss import objective_class

FAILED = ("diverged", "crashed", "hung")  # statuses of a run


def read_summary(run: Path) -> dict[str, Any]:
    path = run / "summary.json"
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Remove it, and resume that run") from None


class Outcome(NamedTuple):
    folder: Path
    summary: dict[str, Any]

    def score(self, metric: str) -> float:
        """At the end of the run; NaN if it diverged or crashed."""
        value = self.summary.get(f"final_{metric}")
        return math.nan if value is None else value

    @property
    def flops(self) -> float | None:
        """None if the run failed, or its model's FLOPs cannot be counted."""
        per_token = self.summary.get("flops_per_token")
        return per_token and self.summary["tokens"] * per_token


def curve(outcome: Outcome, metric: str) -> list[dict[str, float]]:
    flops = outcome.summary.get("flops_per_token") or math.nan
    return [
        {
            "step": r["step"],
            "tokens": r["tokens"],
            "seconds": r["train_sec"],
            "flops": r["tokens"] * flops,
            metric: r[metric],
        }
        for r in read_metrics(outcome.folder)
        if metric in r
    ]


def label(choice: tuple[str, ...]) -> str:
    """Spell key=value settings for a name, a table or a plot: without the password or the query of any URL."""
    return " ".join(map(redact, choice))


def as_columns(choice: tuple[str, ...]) -> dict[str, str]:
    return dict(redact(setting).split("=", 1) for setting in choice)


@dataclasses.dataclass(eq=False)
class Variant:
    name: str
    choice: tuple[str, ...]  # a key=value from each --vary
    config: Config
    tuned: tuple[str, ...] = ()
    equal: str = "nothing"  # the cost that it must share with its baseline, as in --equal
    inherited_tokens: int = 0  # of the checkpoint that its runs branch from
    broken: str = ""  # why it was not trained
    caveats: list[str] = dataclasses.field(default_factory=list)
    outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)  # by seed
    trials: dict[tuple[str, ...], Outcome] = dataclasses.field(default_factory=dict)  # by a key=value from each --tune
    differences: dict[str, str] = dataclasses.field(default_factory=dict)  # of runs that were not trained as a grid

    def scores(self, metric: str) -> np.ndarray:
        return np.array([self.outcomes[seed].score(metric) for seed in sorted(self.outcomes)])

    def failure(self, metric: str) -> str:
        """Why it has no score on some seed, if that is so."""
        failed = [outcome.summary for outcome in self.outcomes.values() if not math.isfinite(outcome.score(metric))]
        if not failed:
            return self.broken
        if failed[0]["status"] not in FAILED:
            return f"a run has no {metric}"
        cause = f" ({failed[0]['error']})" if "error" in failed[0] else ""
        return f"{failed[0]['status']} on {len(failed)} of {len(self.outcomes)} seeds{cause}"

    def comparison_key(self) -> list[Any]:
        """What its score is measured on and with. Two variants can be compared only if these agree."""
        config, data = self.config, self.config.data
        sources = validation_sources(data) or training_sources(data)
        held_out = [[dataclasses.replace(source, weight=1.0) for source in sources], data.val_fraction]  # unweighted
        may_run = config.trust_code or config.declared_form or named.is_trusted(config.objective)
        loss = objective_class(config).comparison_key(config) if may_run else [config.objective, config.loss]
        return [held_out, data.layout == "documents", loss]

    @property
    def validation_rows(self) -> int:
        """The most from each source; 0 is all."""
        most = (self.config.eval.max_batches or 0) * self.config.train.batch_size
        parts = [part for outcome in self.outcomes.values() for part in outcome.summary.get("data", [])]
        sizes = [part["rows"] for part in parts if part["use"] == "validation"]
        return 0 if sizes and most >= max(sizes) else most

    def mean(self, key: str) -> float:
        values = [outcome.summary[key] for outcome in self.outcomes.values() if outcome.summary.get(key) is not None]
        return float(np.mean(values)) if values else math.nan

    def cost(self) -> Cost:
        tokens = self.mean("tokens")
        return Cost(tokens - self.inherited_tokens, tokens / self.mean("steps"), self.mean("flops_per_token"))

    def columns(self) -> dict[str, str]:
        return {"variant": self.name} | as_columns(self.choice) | self.differences
