"""Where a run's folder is, and what may differ between a checkpoint and the config that continues it."""

import fnmatch
import itertools
from pathlib import Path
from typing import Any

from checkpoint import Checkpoint
from config import Config
from config_io import flatten
from console import UserError, say, warn

# Keys that may change on --resume. Sources are compared by their content, so that files may move.
RECORDS = ["log.*", "eval.*", "checkpoint.*", "train.stop_after_step"]
DATA = ["data.path", "data.sources", "data.val_path", "data.val_sources"]
FREE = [*RECORDS, *DATA, "train.*", "model.activation_checkpointing", "model.parameters"]
FREE += ["rollout.chunk_size", "data.cache_dir", "data.retry_minutes"]
FIXED = ["train.batch_size", "train.overfit"]
# Keys that --from cannot change: the saved tensors would not fit.
STRUCTURE = ["objective", "model.*", "lora.*", "optim.name", "data.tokenizer", "data.bpe_vocab_size"]
NOT_STRUCTURE = ["model.*dropout", "model.activation_checkpointing", "model.parameters", "model.rope_*"]


def matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def choose_folder(config: Config, name: str | None, resume: bool) -> Path:
    """A run is never overwritten. The default name is numbered if taken, and --resume takes the last of those."""
    root = Path(config.log.out_dir).expanduser()
    if name:
        if not (root / name).exists() and Path(name, "metrics.csv").exists():
            raise UserError(f"--run-name takes a name within log.out_dir ({root}), not a path. Try {Path(name).name}")
        if (root / name).exists() and not resume:
            raise UserError(f"{root / name} exists. Add --resume to continue it, or choose another --run-name")
        return root / name
    numbers = {0: root / config.name}
    for path in root.iterdir() if root.is_dir() else []:
        number = path.name.removeprefix(f"{config.name}-")
        if number != path.name and number.isdigit():
            numbers[int(number)] = path
    last = numbers[max(numbers)]
    if resume or not last.exists():
        return last
    return next(
        path for n in itertools.count(max(*numbers, 1) + 1) if not (path := root / f"{config.name}-{n}").exists()
    )


def refuse_changes(saved: Checkpoint, config: Config, is_branch: bool, resolved: bool) -> None:
    before, now = flatten(saved.config), flatten(config)
    is_open = [key for key in now if now[key] is None or (config.model.init_from and matches(key, ["model.*"]))]
    if config.objective not in ("pretrain", "sft"):
        is_open += ["model.dropout", "model.attention_dropout"]
    changed = [key for key in now if before[key] != now[key] and (resolved or key not in is_open)]
    if is_branch:
        refused = [key for key in changed if matches(key, STRUCTURE) and not matches(key, NOT_STRUCTURE)]
        advice = "To take only its weights, set model.init_from"
    else:
        refused = [key for key in changed if key in FIXED or not matches(key, FREE)]
        advice = "To change them, branch a new run with --from"
    if refused:
        lines = listed(refused + [key for key in changed if key in DATA], before, now)
        raise UserError(
            f"cannot continue {saved.folder} with these changes:{lines}\n"
            f"To continue it unchanged, use --config {saved.folder}/config.yaml. {advice}"
        )
    if is_branch and resolved and (notable := [key for key in changed if not matches(key, RECORDS)]):
        say(f"the branch differs from its checkpoint in:{listed(notable, before, now)}")


def listed(keys: list[str], before: dict[str, Any], now: dict[str, Any]) -> str:
    return "".join(f"\n  {key}: was {before[key]}, now {now[key]}" for key in dict.fromkeys(keys))


def refuse_other_data(saved: Checkpoint, config: Config, statistics: list[dict[str, Any]]) -> None:
    for use, keys in (("train", DATA[:2]), ("validation", DATA[2:])):
        before, now = (
            [(p["digest"], p["share"]) for p in parts if p["use"] == use]
            for parts in (saved.state["statistics"], statistics)
        )
        if before != now:
            old, new = flatten(saved.config), flatten(config)
            moved = [key for key in keys if old[key] != new[key]]
            named = next((key for key in keys if new[key]), keys[0])
            raise UserError(
                f"cannot continue {saved.folder}: the content or the weights of {named} have changed."
                f"{listed(moved, old, new)}\nGive it the same data, or branch a new run with --from"
            )


def report_changes(saved: Checkpoint, circumstances: dict[str, Any]) -> None:
    before = saved.state["circumstances"]
    changed = {
        name: f"{before.get(name)} -> {value}" for name, value in circumstances.items() if before.get(name) != value
    }
    if steps := changed.pop("steps", None):
        warn(f"the run's length has changed ({steps} steps), which moves its schedule")
    if changed.pop("code", None):
        warn("the code has changed since this checkpoint was saved")
    if changed:
        listed = ", ".join(f"{name} {change}" for name, change in changed.items())
        warn(f"the batches are the same, but results may differ in rounding and dropout: {listed}")
