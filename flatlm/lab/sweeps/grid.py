"""From `--vary` to a sweep's variants, and from `--name` to its folder."""

import itertools
import math
import re
from collections import Counter
from pathlib import Path

from config import Config
from config_io import load_config, schema
from flatlm.common.errors import UserError
from flatlm.lab.sweeps.outcomes import Variant, label

MAX_RUNS = 10_000


def refuse_too_many(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UserError(f"that is {runs:,} runs, and a sweep has at most {MAX_RUNS:,}. Give fewer values or --seeds")


def parse_axis(text: str) -> list[str]:
    """key=a,b as [key=a, key=b]. Commas inside brackets belong to a value."""
    key, _, values = text.partition("=")
    if not values:
        raise UserError(f"{text}: write key=a,b, such as optim.name=adamw,muon")
    settings, depth = [f"{key}="], 0
    for piece in re.split(r"([][{},])", values):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            settings.append(f"{key}=")
        else:
            settings[-1] += piece
    return settings


def variants_of(
    file: str | None, shared: list[str], axes: list[list[str]], trust_code: bool, branch: str | None = None
) -> list[Variant]:
    """One for each crossing of the axes. `shared` are the settings of --set."""
    refuse_too_many(math.prod(map(len, axes)))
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
        raise UserError(f"--name takes a name within log.out_dir, not a path such as {name}. Set log.out_dir for that")
    return Path(config.log.out_dir, name).expanduser()
