"""Manages a run's folder: its name, its lock, train.log, and the checkpoint that the run continues from."""

import contextlib
import dataclasses
import json
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from config import Config
from config_io import to_yaml
from flatlm import extensions
from flatlm.common import console, hub, provenance
from flatlm.common.console import say
from flatlm.common.errors import UserError
from flatlm.common.files import append_text, locked, read_json, write_text
from flatlm.distributed.engine import Engine
from flatlm.models import checkpoint
from flatlm.models.checkpoint import Checkpoint
from flatlm.models.probe import probe_logits
from flatlm.monitoring.metrics import read_metrics
from flatlm.setup.plan import Plan

if TYPE_CHECKING:
    from pretrained import Pretrained


def read_record(folder: Path) -> dict[str, Any]:
    """Read run.json, which records how the run began: as a demo, with train.minutes, or without a config file.

    A branch's starting checkpoint is under `parent`. A checkpoint that gave only its weights is under `init_from`.
    """
    return read_json(folder / "run.json", "Remove it: the run resumes without it")


def place_of(saved: Checkpoint) -> dict[str, Any]:
    folder = saved.folder.resolve()
    return {"run": str(folder.parent), "checkpoint": folder.name, "step": saved.step}


def choose_folder(config: Config, name: str | None, resume: bool, branch: str | None = None) -> Path:
    """Return the run's folder, never overwriting a run. A default name that is taken gets the next number.

    With `resume`, return the folder with the highest number instead.
    """
    root = Path(config.log.out_dir).expanduser()
    numbers = {1: root / (name or config.name)}
    for path in root.iterdir() if root.is_dir() and not name else []:
        if (number := path.name.removeprefix(f"{config.name}-")) != path.name and number.isdecimal():
            numbers[int(number)] = path
    folder = numbers[max(numbers)]
    is_parent = branch and Path(branch).expanduser().resolve().is_relative_to(folder.resolve())
    is_free = not folder.exists() or (resume and not is_parent)
    if not name:
        return folder if is_free else root / f"{config.name}-{max(numbers) + 1}"
    is_outside = Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts
    if is_outside or (not folder.exists() and Path(name, "metrics.csv").exists()):
        raise UserError(
            f"--run-name takes a name within log.out_dir ({root}), not a path. "
            f"Try --run-name {Path(name).resolve().name} --set log.out_dir={Path(name).parent}"
        )
    if is_parent:
        raise UserError(f"a branch is a new run, but {name} is the run that it starts from. Choose another --run-name")
    if not is_free:
        raise UserError(f"{folder} exists. Add --resume to continue it, or choose another --run-name")
    return folder


def open_branch(branch: str) -> Checkpoint:
    if not (saved := checkpoint.find(branch)):
        raise UserError(f"--from {branch} is not a checkpoint or a run. For weights alone, set model.init_from")
    return saved


@dataclasses.dataclass(eq=False)
class RunFolder:
    """Represents one launch of a run. Nothing is written until `open`, and earlier messages are kept for train.log."""

    config: Config
    name: str | None
    resuming: bool
    branch: str | None
    is_dry: bool
    cleanup: contextlib.ExitStack  # closed when the run ends

    def __post_init__(self) -> None:
        self.started = time.monotonic()
        self.saved: Checkpoint | None = None  # the checkpoint to resume or branch from
        self.is_branch = False  # whether that checkpoint is another run's
        self.signals: list[float] = []  # the time at which each stop signal arrived
        self.writing: Future[None] | None = None  # the checkpoint that is being written in the background
        self.record: dict[str, Any] = {"recipe_is_default": self.config.file is None}  # for run.json
        self.is_open = False
        self.commit: str | None = None
        self.early_messages: list[str] = []
        self.listen(self.early_messages.append)

    @property
    def has_only_best(self) -> bool:
        """Tell whether the run resumes from checkpoint-best, because no numbered checkpoint is as recent."""
        return self.saved is not None and self.saved.folder == self.path / checkpoint.BEST

    def listen(self, listener: Callable[[str], object]) -> None:
        console.listeners.append(listener)
        self.cleanup.callback(console.listeners.remove, listener)

    def lock(self) -> None:
        try:
            self.cleanup.enter_context(locked(self.path / ".lock", wait=False))
        except TimeoutError:
            raise UserError(f"another process is training {self.path}. Stop it, or use another --run-name") from None

    def wait_for_checkpoint(self) -> None:
        """Wait until the last save is on disk. If it failed, its error is raised here."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def find(self, engine: Engine) -> None:
        """Choose the run folder and the checkpoint to continue from. The main process decides for all ranks."""
        self.engine = engine
        path = choose_folder(self.config, self.name, self.resuming, self.branch) if engine.is_main else None
        self.path: Path = engine.broadcast(path)
        self.reopens = self.resuming and engine.broadcast(self.path.exists())
        self.record = read_record(self.path) if self.reopens else self.record
        if self.reopens and engine.is_main:
            self.lock()
            self.saved = checkpoint.newest_whole(self.path)
        self.saved = engine.broadcast(self.saved)
        if self.saved:
            say(f"resuming from {self.saved.folder}, at step {self.saved.step}")
        elif self.reopens and any((self.path / file).exists() for file in ("summary.json", checkpoint.WAS_SAVED)):
            raise UserError(
                f"{self.path} holds results, but no checkpoint to resume from. Put its checkpoints back, "
                "or start again under another --run-name"
            )
        elif self.resuming:
            say(f"nothing to resume in {self.path}: starting from the beginning")
        parent = self.record.get("parent")  # A branch may have been killed before its first checkpoint.
        if not self.saved and (branch := self.branch or (parent and Path(parent["run"], parent["checkpoint"]))):
            self.saved, self.is_branch = open_branch(str(branch)), True
            self.saved.verify()
            say(f"branching from {self.saved.folder}, at step {self.saved.step}")
            self.record["parent"] = place_of(self.saved)
        if self.saved:
            hub.pin(self.saved.state["circumstances"].get("hub_commits", {}))

    def note_inputs(self, plan: Plan, init_model: "Pretrained | None") -> None:
        """Collect the metadata that every checkpoint stores, and the frozen models to keep in the run's folder."""
        self.metadata: dict[str, Any] = {"statistics": plan.statistics, "circumstances": plan.environment}
        self.metadata["probe"] = probe_logits(self.config.model)
        if init_model and init_model.saved and not self.saved:
            self.record["init_from"] = place_of(init_model.saved)
        self.kept_models = extensions.kept_models(self.config, init_model)

    def open(self, step: int) -> None:
        """Create or reopen the folder, and write config.yaml, the resolved config that reproduces the run."""
        engine, config = self.engine, self.config
        if engine.is_main:
            if not self.reopens:
                self.create()
            elif (not self.saved or self.is_branch) and (metrics := self.path / "metrics.csv").exists():
                number = len(list(self.path.glob("metrics-abandoned-*"))) + 1  # The last launch saved no checkpoint.
                metrics.rename(self.path / f"metrics-abandoned-{number}.csv")
            if self.kept_models:
                self.kept_models.keep_in(self.path)
            write_text(self.path / "config.yaml", to_yaml(config))
            self.record |= {"demo": config.is_demo, "minutes": config.minutes}
            write_text(self.path / "run.json", json.dumps(self.record, indent=1))
            self.commit = provenance.commit()
            if diff := provenance.diff_from("HEAD"):
                write_text(self.path / (f"code-{step}.diff" if self.reopens else "code.diff"), diff)
            self.log("\n".join(self.early_messages))
            self.listen(self.log)
        self.path = engine.broadcast(self.path)
        self.metadata["circumstances"]["hub_commits"] = hub.pinned()
        self.metadata["base"] = self.kept_models and self.kept_models.base_record(self.path)
        self.is_open = True

    def create(self) -> None:
        while True:
            try:
                self.path.mkdir(parents=True)
                self.cleanup.push(self.remove_if_it_failed_at_once)
                return self.lock()
            except FileExistsError:  # Another run took the name while this one was tokenizing.
                self.path = choose_folder(self.config, self.name, resume=False)

    def remove_if_it_failed_at_once(self, error_class: type[BaseException] | None, *_: object) -> None:
        """Remove a new folder if the launch failed without results, so that a corrected command can reuse its name."""
        has_results = any(self.path.glob("checkpoint-*")) or (self.path / "summary.json").exists()
        if error_class and not (has_results or read_metrics(self.path)):
            shutil.rmtree(self.path, ignore_errors=True)

    def log(self, line: str) -> None:
        with contextlib.suppress(OSError):  # If the disk is full, the error about that must still be printed.
            append_text(self.path / "train.log", f"{line}\n")
