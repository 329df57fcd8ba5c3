"""One law is for one recipe on one dataset. This finds the column that shows a table to hold several."""

import fnmatch
import shlex
from collections import defaultdict
from pathlib import Path

from config_io import flatten, load_config
from flatlm.common.errors import UserError
from flatlm.lab.sweeps.outcomes import Outcome

# Settings that may follow the size or the budget within one recipe, or that change no loss.
SCALED = ["seed", "train.*", "log.*", "eval.*", "checkpoint.*", "*lr", "*weight_decay", "schedule.*_steps"]
SCALED += ["model.n_*", "model.d_*", "model.depth", "model.width_per_layer", "model.head_dim", "model.parameters"]
SCALED += ["model.init_std", "model.activation_checkpointing", "model.max_positions", "schedule.cooldown"]
SCALED += ["data.path", "data.*sources", "data.*_path", "data.cache_dir", "data.retry_minutes"]  # see `dataset`
BOOKKEEPING = ["variant", "trunk", "run", "*seed*", "tuned", "status", "git_commit", "*loss", "val_*", "*_per_sec"]
NAMES_A_RECIPE = ["dataset", "data", "corpus", "tokenizer", "recipe", "optimizer", "objective"]


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def recipe_columns(run: Outcome) -> dict[str, str]:
    """A run's training data, and its other settings that a ladder keeps fixed."""
    parts = [part for part in run.summary["data"] if part["use"] == "train"]
    dataset = " + ".join(f"{part['share']:.3g} {part['name']} {str(part['digest'])[:8]}" for part in parts)
    path = run.folder / "config.yaml"
    settings = flatten(load_config(path)) if path.is_file() else {}
    return {"dataset": dataset} | {key: str(value) for key, value in settings.items() if not matches(key, SCALED)}


def refuse_mixed_recipes(runs: list[tuple[dict[str, str], tuple[float, float]]], path: Path) -> None:
    """`runs` are rows, each with its size and budget.

    A column divides them into recipes if it is named like a setting, or if one of its values spans several sizes and
    several budgets: then it is no name for either. A number, such as a batch size, may rise in steps with the size,
    so it counts only if it also tells apart runs of one size and budget.
    """
    for name in runs[0][0]:
        places: dict[str, set[tuple[float, float]]] = defaultdict(set)
        for row, place in runs:
            places[row.get(name, "")].add(place)
        if len(places) < 2 or matches(name, BOOKKEEPING):
            continue
        is_setting = name in NAMES_A_RECIPE or ("." in name and not matches(name, SCALED))
        spans = any(min(len(set(axis)) for axis in zip(*own, strict=True)) > 1 for own in places.values())
        repeats = sum(map(len, places.values())) > len({place for _, place in runs})
        is_text = all(value[:1].isalpha() for value in places)
        if is_setting or (spans and (repeats or is_text) and len(places) <= len(runs) / 3):
            values = list(places)
            raise UserError(
                f"{path} holds runs of several recipes: {name} is {', '.join(values[:5]):.300}. One law fits one. "
                f"Choose with --where {shlex.quote(f'{name}={values[0]}')}, or add --pool if that makes no difference"
            )
