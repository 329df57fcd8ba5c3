"""The released two-phase Run, built by train.py's own set-up."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

import engine  # noqa: F401 (gives Engine its released methods)
import train
from config import Config
from flatlm.models.checkpoint import Checkpoint
from flatlm.training import continuing, starting
from flatlm.training.progress import Progress


class Run(train.Run):
    """Making one plans the run, and touches nothing but the cache of tokens. `start` allocates and writes."""

    def __init__(
        self, config: Config, name: str | None, resuming: bool, branch: str | None, cleanup: contextlib.ExitStack
    ) -> None:
        vars(self).update(vars(train.plan_run(config, name, resuming, branch, cleanup)))
        self.cleanup = cleanup
        self.progress = Progress()
        self.statistics = self.plan.statistics

    def __getattr__(self, name: str) -> Any:
        parts = {"model": "engine", "reference": "saver", "splitter": "loader", "last_sample": "tracker"}
        parts |= dict.fromkeys(["saved", "is_branch", "reopens", "commit", "unlogged"], "home")
        if name in parts:
            return getattr(getattr(self, parts[name]), name)
        if name in ("folder", "run_name"):
            return self.home.path if name == "folder" else self.home.name
        if name == "base":
            return self.origin.as_base if self.origin and self.config.lora.rank else None
        raise AttributeError(name)

    def start(self) -> None:
        setup = train.Setup(*(getattr(self, field.name) for field in dataclasses.fields(train.Setup)))
        vars(self).update(vars(train.start_run(setup, self.cleanup)))

    def build_models(self) -> None:
        """The models are built as a part of `start`."""
        if "objective" not in vars(self):
            self.start()

    def open_folder(self) -> None:
        self.build_models()

    def begin_branch(self, saved: Checkpoint) -> None:
        self.home.saved, self.home.is_branch = saved, True
        self.progress = continuing.take_up(self.home, self.saver, self.data, self.objective)

    def load_origin(self, model: nn.Module) -> None:
        starting.load_origin(model, self.origin, self.engine)

    def listen(self, listener: Callable[[str], object]) -> None:
        self.home.listen(listener)

    def lock(self) -> None:
        self.home.lock()

    def find_checkpoint(self, resuming: bool, branch: str | None) -> tuple[Checkpoint | None, bool]:
        return self.home.find_checkpoint(self.engine, resuming, branch)

    def circumstances(self) -> dict[str, Any]:
        return self.plan.circumstances

    def wall_clock(self) -> float:
        return train.wall_clock(self)
