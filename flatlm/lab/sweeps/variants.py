"""Builds the variants that a sweep compares, from a `--vary` grid or from existing runs.

Existing runs that differ only in their seeds are grouped into one variant.
"""

import dataclasses
import itertools
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from config import Config
from config_io import flatten, load_config, schema
from flatlm.common import named
from flatlm.common.errors import UserError, redact
from flatlm.lab.sweeps.sweep import FAILED, INCIDENTAL, UNFINISHED, Outcome
from flatlm.lab.verdicts.rules import Cost
from flatlm.monitoring.metrics import read_metrics
from flatlm.sources.sources import training_sources, validation_sources
from flatlm.training.validation import loss_key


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
        """Say why the variant has no score on some seed, if that is so."""
        failed = [outcome.summary for outcome in self.outcomes.values() if not math.isfinite(outcome.score(metric))]
        if not failed:
            return self.broken
        if failed[0]["status"] not in FAILED:
            return f"a run has no {metric}"
        cause = f" ({failed[0]['error']})" if "error" in failed[0] else ""
        return f"{failed[0]['status']} on {len(failed)} of {len(self.outcomes)} seeds{cause}"

    def loss_key(self) -> list[Any]:
        """Return what its val_loss means. An objective that may not be run is taken to be like no other."""
        config = self.config
        may_run = config.trust_code or config.declared_form or named.is_trusted(config.objective)
        key = loss_key(config) if may_run else [config.objective, config.loss]
        sees_ahead = any(outcome.summary.get("causal") is False for outcome in self.outcomes.values())
        return ["not causal"] if sees_ahead and key == [config.form] else key  # NextToken itself has been edited.

    def comparison_key(self) -> list[Any]:
        """What its score is measured on and with. Two variants can be compared only if these agree."""
        data = self.config.data
        sources = validation_sources(data) or training_sources(data)
        held_out = [[dataclasses.replace(source, weight=1.0) for source in sources], data.val_fraction]  # unweighted
        return [held_out, data.layout == "documents", self.loss_key()]

    @property
    def validation_rows(self) -> int:
        """The most validation rows that are scored from each source, or 0 for all of them."""
        most = (self.config.eval.max_batches or 0) * self.config.train.largest_batch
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


def parse_axis(text: str) -> list[str]:
    """Split key=a,b into [key=a, key=b]. Commas inside brackets or a URL's query belong to a value."""
    key, _, values = text.partition("=")
    if not values:
        raise UserError(f"{text} lists no values. Write key=a,b, such as optim.name=adamw,muon")
    settings, depth = [f"{key}="], 0
    for piece in re.split(r"([][{}]|,(?![^,?]*&[\w-]+=))", values):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            settings.append(f"{key}=")
        else:
            settings[-1] += piece
    return settings


def variants_of(
    file: str | None, shared: list[str], axes: list[list[str]], trust_code: bool, branch: str | None = None
) -> list[Variant]:
    """Return a variant for each crossing of the axes. `shared` are the settings of --set."""
    variants: list[Variant] = []
    repeats: Counter[str] = Counter()
    for choice in itertools.product(*axes):
        own_file = next((c.removeprefix("config=") for c in choice if c.startswith("config=")), file)
        config = load_config(own_file, shared + [c for c in choice if not c.startswith("config=")], branch=branch)
        config.trust_code = trust_code
        name = label(choice) or config.name
        repeats[name] += 1
        variants.append(Variant(f"{name} ({repeats[name]})" if repeats[name] > 1 else name, choice, config))
    share_settings([variant.config for variant in variants])
    return variants


def share_settings(configs: list[Config]) -> None:
    """A setting that has no effect is refused. In a sweep, it is enough that it has one on some of the runs."""
    conditions = {name: field.metadata.get("when") for name, field in schema().items()}
    in_effect = {name for name, when in conditions.items() if when and any(map(when.holds, configs))}
    for config in configs:
        config.inherited |= in_effect


def folder_named(config: Config, name: str) -> Path:
    if Path(name).name != name or name == "..":
        raise UserError(
            f"--name must be a plain folder name, not a path such as {name}. To choose the parent folder, set "
            "log.out_dir"
        )
    return Path(config.log.out_dir, name).expanduser()


def open_run(folder: Path) -> tuple[Config, Outcome]:
    """Read a run. One that has not ended is taken as it stands in its metrics.csv."""
    rows, summary = read_metrics(folder), Outcome.read(folder).summary
    if not ((folder / "config.yaml").is_file() and (rows or summary.get("status") == "diverged")):
        raise UserError(f"{folder} is not a run that has logged a step. Give folders such as runs/tiny, or use --vary")
    was_resumed = rows and rows[-1]["step"] > summary.get("steps", math.inf)  # since it wrote that summary
    if was_resumed or summary.get("status") in (None, *UNFINISHED):
        latest = {name: value for row in rows for name, value in row.items()}
        summary |= {"status": "unfinished", "steps": latest["step"], "tokens": latest["tokens"]}
        summary |= {f"final_{name}": value for name, value in latest.items()}
    return load_config(folder / "config.yaml"), Outcome(folder, summary)


def settings_of(config: Config, outcome: Outcome) -> dict[str, str]:
    """Return a run's settings, with the hashes of its code and its data where it has recorded them."""
    ignored = ("seed", "log.", "checkpoint.", *INCIDENTAL)
    settings = {key: redact(str(value)) for key, value in flatten(config).items() if not key.startswith(ignored)}
    files = outcome.summary.get("files") or {"code": outcome.summary.get("code")}
    data = {f"{part['use']} tokens of {part['name']}": part["digest"] for part in outcome.summary.get("data", [])}
    return settings | {name: value[:8] for name, value in (files | data).items() if value}


def read_variants(folders: list[Path], trust_code: bool, equal: str) -> list[Variant]:
    groups: list[tuple[dict[str, str], Variant]] = []
    names = [folder.resolve().name for folder in folders]
    for folder, name in zip(folders, names if len(set(names)) == len(names) else map(str, folders), strict=True):
        config, outcome = open_run(folder)
        config.trust_code = trust_code
        settings = settings_of(config, outcome)
        alike = (v for known, v in groups if all(known.get(key, value) == value for key, value in settings.items()))
        variant = next((v for v in alike if config.seed not in v.outcomes), None)
        if variant:
            variant.name += f", {name}"
        else:
            variant = Variant(name, (f"run={name}",), config, equal=equal)
            groups.append((settings, variant))
        variant.outcomes[config.seed] = outcome
        if outcome.summary["status"] == "unfinished":
            variant.caveats.append(f"{name} has not finished: it stands at step {outcome.summary['steps']}")
    for key in dict.fromkeys(key for settings, _ in groups for key in settings):
        if len({settings[key] for settings, _ in groups if key in settings}) > 1:
            for settings, variant in groups:
                variant.differences[key] = settings.get(key, "")
    return [variant for _, variant in groups]
