"""Checkpoints on disk: safetensors keyed by parameter name, and JSON. Nothing in one is pickled or evaluated.

model.safetensors        the state_dict: raw weights, or in checkpoint-best the weights that were validated
ema.safetensors          the EMA of the weights, in a numbered checkpoint
raw.safetensors          the raw weights, in a checkpoint-best that holds the EMA
optimizer.safetensors    the optimizer's state, keyed by "<parameter>/<state>"
reference.safetensors    the frozen starting model of DPO and GRPO
state.safetensors        tensors that a custom optimizer or an objective keeps, which state.json refers to
state.json               the format version, a checksum of each file and of itself, and the run's progress
config.yaml, tokenizer.json, tokenizer_config.json
"""

import contextlib
import errno
import functools
import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from config import CheckpointConfig, Config
from config_io import load_config
from flatlm.common.console import warn
from flatlm.common.errors import RunError, UserError, first_line
from flatlm.common.files import atomic_write
from flatlm.models.migrations import FORMAT, migrated_config, migrated_state

STATE_TENSORS = "state.safetensors"
# The keys that state.json must have.
PARTS = {"progress", "data", "objective", "statistics", "circumstances", "weights", "engine", "files"}
BEST = "checkpoint-best"
WAS_SAVED = ".saved"  # This file marks a run folder in which a checkpoint has been saved.
SCORE_ROW = 0  # a reward model's score is the logit of this token, at the last position
# In an export, this file holds a reward model's `score_token_id`, and `nf4_weights`: the base weights that QLoRA
# quantised.
NOTES = "flatlm.json"


class DamagedError(UserError):
    def __str__(self) -> str:
        return f"{self.args[0]} Use another checkpoint"


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value


def state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in state.items() if key != "checksum"}).encode())


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state: dict[str, Any] = json.loads((folder / "state.json").read_bytes())
            version, self.step = self.state["format"], self.state["progress"]["step"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{folder}/state.json is damaged ({first_line(error)}).") from None
        if version not in range(1, FORMAT + 1):
            raise UserError(f"{folder} has format {version}, but this flatlm reads formats 1 to {FORMAT}. Upgrade it")
        is_unchecked = version == 1 and "checksum" not in self.state
        if PARTS - self.state.keys() or not (is_unchecked or self.state.get("checksum") == state_checksum(self.state)):
            raise DamagedError(f"{folder}/state.json is damaged (a key is missing, or its checksum does not match).")
        self.state = migrated_state(self.state)

    def verify(self, names: Iterable[str] | None = None) -> None:
        for name in names or self.state["files"]:
            if not (self.folder / name).is_file() or checksum(self.folder / name) != self.state["files"].get(name):
                raise DamagedError(f"{self.folder / name} is missing or damaged.")

    @functools.cached_property
    def config(self) -> Config:
        return migrated_config(load_config(self.folder / "config.yaml"), self.state["format"])

    @property
    def run(self) -> Path | None:
        """Return the folder of the run that wrote this checkpoint, or None if the checkpoint was copied out of it."""
        folder = self.folder.resolve()
        return folder.parent if "checkpoint-" in folder.name and (folder.parent / "config.yaml").exists() else None

    @property
    def is_reward_model(self) -> bool:
        """Return True if the model was trained with objective=reward or a subclass. This runs no custom code."""
        return self.state.get("form", self.config.form) == "ranked"

    def weights_file(self, which: str | None) -> str:
        """Return the name of the file with the "raw" or "average" (EMA) weights. None selects model.safetensors."""
        if which and which not in self.state["weights"]:
            raise UserError(f"{self.folder} was trained with optim.ema_decay=0, so it has no EMA. Use --weights raw")
        return self.state["weights"][which] if which else "model.safetensors"

    def tensors(self, file: str) -> dict[str, Callable[[], Tensor]]:
        return lazy_tensors(self.folder / file)

    def state_tensors(self) -> dict[str, Callable[[], Tensor]]:
        """Return the tensors that state.json refers to. Most checkpoints have none."""
        return self.tensors(STATE_TENSORS) if STATE_TENSORS in self.state["files"] else {}


def lazy_tensors(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Return a function that reads each tensor. Each call maps the file again, so tensors do not pile up in memory."""

    def reader(name: str) -> Callable[[], Tensor]:
        return lambda: safe_open(path, "pt").get_tensor(name)

    try:
        return {name: reader(name) for name in safe_open(path, "pt").keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Check that the file is complete") from None


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Save a safetensors file with the permissions that the umask gives. The library itself would make it private."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from None
    path.chmod(mode)


def write(
    folder: Path, tensors: Iterable[tuple[str, dict[str, Tensor]]], finish: Callable[[Path], dict[str, Any]]
) -> None:
    """Write a checkpoint atomically, via a temporary folder. `finish` adds the small files and returns the state."""
    try:
        with atomic_write(folder, durable=True) as temp:
            temp.mkdir()
            for name, content in tensors:
                save_tensors(content, temp / name)
            state = {"format": FORMAT, **finish(temp)}
            files = sorted(path for path in temp.rglob("*") if path.is_file())
            state["files"] = {path.relative_to(temp).as_posix(): checksum(path) for path in files}
            (temp / "state.json").write_text(json.dumps(state | {"checksum": state_checksum(state)}), encoding="utf-8")
        (folder.parent / WAS_SAVED).touch()
    except OSError as error:
        tidy(folder.parent)
        raise RunError(
            f"cannot write {folder} ({first_line(error)}). Earlier checkpoints are intact. Free disk space and --resume"
        ) from None


def tidy(run: Path) -> None:
    """Clean up after a killed process: restore a checkpoint that was being replaced, and delete temporary folders."""
    for old in run.glob(".checkpoint-*.old"):
        if not (folder := run / old.name[1:].removesuffix(".old")).exists():
            old.rename(folder)
    for leftover in run.glob(".checkpoint-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def name_of(step: int) -> str:
    return f"checkpoint-{step:07d}"


def numbered(run: Path) -> dict[int, Path]:
    steps = {path.name.removeprefix("checkpoint-"): path for path in run.glob("checkpoint-*")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))


def prune(run: Path, config: CheckpointConfig) -> None:
    for step, folder in list(numbered(run).items())[: -config.keep]:
        if step not in config.milestones:
            # Rename first, because a half-deleted checkpoint would look damaged.
            shutil.rmtree(folder.rename(run / f".{folder.name}.pruned"))


def newest_whole(run: Path) -> Checkpoint | None:
    """Return the newest intact checkpoint, to resume from. Damaged checkpoints are renamed, not deleted."""
    tidy(run)
    whole, damaged = [], {}
    for folder in [*run.glob(BEST), *reversed(numbered(run).values())]:
        try:
            (checkpoint := Checkpoint(folder)).verify()
        except DamagedError as error:
            damaged[folder] = error.args[0]
            continue
        whole.append(checkpoint)
        if folder.name != BEST:
            break
    if damaged and not whole:
        raise UserError(f"every checkpoint in {run} is damaged: {' '.join(damaged.values())} Use another --run-name")
    for folder, problem in damaged.items():
        renamed = run / f"damaged-{len(list(run.glob('damaged-*'))) + 1}-{folder.name}"
        warn(f"{problem} The checkpoint was skipped, and renamed to {folder.rename(renamed).name}")
    return max(reversed(whole), key=lambda checkpoint: checkpoint.step, default=None)


def format_of(folder: Path) -> int:
    """Return the format of a checkpoint, or of a run's newest checkpoint, without verifying its tensor files."""
    for candidate in (folder, *reversed(numbered(folder).values()), folder / BEST):
        with contextlib.suppress(DamagedError):
            return Checkpoint(candidate).state["format"]
    return FORMAT


def find(path: str | Path) -> Checkpoint | None:
    """Open a checkpoint, or a run's best one (its newest, if it never validated). Return None for any other path."""
    folder = Path(path).expanduser()
    if (folder / "state.json").exists():
        return Checkpoint(folder)
    for candidate in (folder / BEST, folder / f".{BEST}.old", *list(numbered(folder).values())[-1:]):
        if candidate.is_dir():
            return Checkpoint(candidate)
    if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
        raise UserError(f"the run {folder} has no complete checkpoint yet. Wait until it saves one, or resume it")
    return None


def to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Turn nested containers of numbers and tensors into JSON, without pickling. The tensors go into `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {"$tensor": key, "on_cpu": value.is_cpu and value.ndim == 0}  # torch keeps its step counts there
    if isinstance(value, np.ndarray):
        return {"$array": to_json(torch.from_numpy(value), tensors)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list):
        return [to_json(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": to_json(list(value), tensors)}
    if isinstance(value, dict) and all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: to_json(item, tensors) for key, item in value.items()}
    if isinstance(value, dict):
        return {"$dict": to_json([list(pair) for pair in value.items()], tensors)}
    if isinstance(value, str | int | float | None):
        return value
    raise UserError(f"a checkpoint cannot hold a {type(value).__name__}. Use tensors, numbers, lists and dicts")


def from_json(value: Any, tensors: Mapping[str, Callable[[], Tensor]], device: torch.device) -> Any:
    if isinstance(value, list):
        return [from_json(item, tensors, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors[value["$tensor"]]().to("cpu" if value["on_cpu"] else device, copy=True)
    if "$array" in value:
        return from_json(value["$array"], tensors, torch.device("cpu")).numpy()
    if "$tuple" in value:
        return tuple(from_json(value["$tuple"], tensors, device))
    if "$dict" in value:
        return dict(from_json(value["$dict"], tensors, device))
    return {key: from_json(item, tensors, device) for key, item in value.items()}
