"""Where variants come from: the grid of `--vary`, or runs that exist, grouped if they differ only in their seed."""

import itertools
import math
import re
from collections import Counter
from pathlib import Path

from config import Config
from config_io import flatten, load_config, schema
from flatlm.common.errors import UserError, redact
from flatlm.lab.sweeps.outcomes import Outcome, Variant, label, read_summary
from flatlm.lab.sweeps.sweep import INCIDENTAL, UNFINISHED
from flatlm.monitoring.metrics import read_metrics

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


def open_run(folder: Path) -> tuple[Config, Outcome]:
    """One that has not ended is taken as it stands in its metrics.csv."""
    rows, summary = read_metrics(folder), read_summary(folder)
    if not ((folder / "config.yaml").is_file() and (rows or summary.get("status") == "diverged")):
        raise UserError(f"{folder} is not a run that has logged a step. Name folders such as runs/tiny, or use --vary")
    if summary.get("status") in (None, *UNFINISHED):
        latest = {name: value for row in rows for name, value in row.items()}
        summary |= {"status": "unfinished", "steps": latest["step"], "tokens": latest["tokens"]}
        summary |= {f"final_{name}": value for name, value in latest.items()}
    return load_config(folder / "config.yaml"), Outcome(folder, summary)


def settings_of(config: Config, outcome: Outcome) -> dict[str, str]:
    """With the hashes of its code and its data, where it has recorded them."""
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
