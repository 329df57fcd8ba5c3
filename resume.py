"""Where a run's folder is, and what may differ between a checkpoint and the config that continues it."""

import fnmatch
import itertools
from pathlib import Path
from typing import Any

from checkpoint import Checkpoint
from config import Config
from config_io import flatten
from console import UserError, warn

# Keys that may change on --resume. Sources are compared by their content, so that files may move.
FREE = ["log.*", "eval.*", "checkpoint.*", "train.*", "model.activation_checkpointing", "model.parameters"]
FREE += ["rollout.chunk_size", "data.cache_dir", "data.retry_minutes", "data.*path", "data.*sources"]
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
        lines = "".join(f"\n  {key}: was {before[key]}, now {now[key]}" for key in refused)
        raise UserError(
            f"cannot continue {saved.folder} with these changes:{lines}\n"
            f"To continue it unchanged, use --config {saved.folder}/config.yaml. {advice}"
        )


def refuse_other_data(saved: Checkpoint, config: Config, statistics: list[dict[str, Any]]) -> None:
    for use, keys in (("train", ("path", "sources")), ("validation", ("val_path", "val_sources"))):
        before, now = (
            [(p["digest"], p["share"]) for p in parts if p["use"] == use]
            for parts in (saved.state["statistics"], statistics)
        )
        if before != now:
            key = next((key for key in keys if getattr(config.data, key)), keys[0])
            raise UserError(
                f"cannot continue {saved.folder}: the content or the weights of data.{key} have changed. "
                "Put the data back, or branch a new run with --from"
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
