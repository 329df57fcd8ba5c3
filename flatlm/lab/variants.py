"""Expands the grid of `--vary` into variants, each a config with the runs that are trained from it."""

import argparse
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable

from config import Config
from config_io import load_config, schema
from flatlm.common.errors import UserError, redact
from flatlm.lab.sweep import Run
from flatlm.training.validation import loss_key


@dataclasses.dataclass(eq=False)
class Variant:
    """The runs of one config, which differ only in their seeds."""

    name: str
    choice: tuple[str, ...]  # a key=value from each --vary
    config: Config
    runs: dict[int, Run] = dataclasses.field(default_factory=dict)  # by seed
    tuned: tuple[str, ...] = ()  # a key=value from each --tune
    trials: dict[tuple[str, ...], Run] = dataclasses.field(default_factory=dict)  # a tuning run for each such choice
    broken: str = ""  # why it was not trained
    differences: dict[str, str] = dataclasses.field(default_factory=dict)  # of runs that were not trained as a grid

    def columns(self) -> dict[str, str]:
        return {"variant": self.name} | as_columns(self.choice) | self.differences


def baseline_of(variant: Variant, variants: list[Variant]) -> Variant:
    """Return what the variant is judged against: the same variant, but with the first value of the first --vary."""
    return next(other for other in variants if other.choice[1:] == variant.choice[1:])


def label(choice: Iterable[str]) -> str:
    """Spell key=value settings for a name, a table or a plot: without the password or the query of any URL."""
    return " ".join(map(redact, choice))


def as_columns(choice: Iterable[str]) -> dict[str, str]:
    return dict(redact(setting).split("=", 1) for setting in choice)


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


def variants_of(args: argparse.Namespace, branch: str | None = None) -> list[Variant]:
    """Return a variant for each point of the --vary grid, from --config and --set."""
    variants: list[Variant] = []
    repeats: Counter[str] = Counter()
    for choice in itertools.product(*map(parse_axis, args.vary)):
        file = next((c.removeprefix("config=") for c in choice if c.startswith("config=")), args.config)
        config = load_config(file, args.set + [c for c in choice if not c.startswith("config=")], branch=branch)
        config.trust_code = args.trust_code
        name = label(choice) or config.name
        repeats[name] += 1
        variants.append(Variant(f"{name} ({repeats[name]})" if repeats[name] > 1 else name, choice, config))
    share_settings(variants)
    return variants


def share_settings(variants: list[Variant]) -> None:
    """A setting that has no effect is refused. In a sweep, it is enough that it has one on some of the runs."""
    configs = [variant.config for variant in variants]
    conditions = {name: field.metadata.get("when") for name, field in schema().items()}
    in_effect = {name for name, when in conditions.items() if when and any(map(when.holds, configs))}
    for config in configs:
        config.inherited |= in_effect


def require_one_loss(variants: list[Variant], advice: str) -> None:
    """Raise an error if the variants' validation losses measure different things, as an ELBO and a cross-entropy do."""
    for variant in variants:
        if loss_key(variant.config) != loss_key(variants[0].config):
            raise UserError(f"{variant.name} and {variants[0].name} have losses that cannot be compared. {advice}")
