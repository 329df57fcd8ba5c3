"""Runs that already exist, as variants: those that differ in nothing but their seed go together."""

from pathlib import Path

from config import Config
from config_io import flatten, load_config
from flatlm.common.errors import UserError, redact
from flatlm.lab.sweeps.outcomes import Outcome, Variant, read_summary
from flatlm.lab.sweeps.sweep import INCIDENTAL, UNFINISHED
from flatlm.monitoring.metrics import read_metrics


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
