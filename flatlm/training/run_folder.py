"""A run's folder: finding it, the checkpoint that the run goes on from, its lock, its log, and what it must keep."""

import contextlib
import difflib
import itertools
import json
import shutil
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from config import Config
from config_io import Layer, to_yaml
from flatlm import extensions
from flatlm.common import console, hub, provenance
from flatlm.common.console import say
from flatlm.common.errors import UserError
from flatlm.common.files import append_text, write_text
from flatlm.common.lock import locked
from flatlm.distributed.engine import Engine
from flatlm.models import checkpoint
from flatlm.models.checkpoint import Checkpoint
from flatlm.monitoring.metrics import read_metrics
from pretrained import KEPT_BASE, Pretrained

RECORD = "run.json"


def read_record(folder: Path) -> dict[str, Any]:
    """How the run began: `parent` for a branch, `demo`, `minutes`, and a checksum of each value in its config file."""
    try:
        return json.loads((folder / RECORD).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        raise UserError(f"{folder / RECORD} is damaged. Remove it: the run resumes without it") from None


def checksums(layer: Layer) -> dict[str, int]:
    return {key: zlib.crc32(repr(value).encode()) for key, value in layer.items()}


def choose_folder(config: Config, name: str | None, resume: bool, branch: str | None = None) -> Path:
    """A run is never overwritten. The default name is numbered if taken, and --resume takes the last of those."""
    root = Path(config.log.out_dir).expanduser()

    def is_parent(folder: Path) -> bool:
        return bool(branch and Path(branch).expanduser().resolve().is_relative_to(folder.resolve()))

    if name:
        is_outside = Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts
        if is_outside or (not (root / name).exists() and Path(name, "metrics.csv").exists()):
            raise UserError(
                f"--run-name takes a name within log.out_dir ({root}), not a path. "
                f"Try --run-name {Path(name).resolve().name} --set log.out_dir={Path(name).parent}"
            )
        if is_parent(root / name):
            raise UserError(f"a branch is a new run, and {name} is its parent. Choose another --run-name")
        if (root / name).exists() and not resume:
            raise UserError(f"{root / name} exists. Add --resume to continue it, or choose another --run-name")
        return root / name
    numbers = {0: root / config.name}
    for path in root.iterdir() if root.is_dir() else []:
        number = path.name.removeprefix(f"{config.name}-")
        if number != path.name and number.isdecimal():
            numbers[int(number)] = path
    last = numbers[max(numbers)]
    if (resume and not is_parent(last)) or not last.exists():
        return last
    return next(
        path for n in itertools.count(max(*numbers, 1) + 1) if not (path := root / f"{config.name}-{n}").exists()
    )


def open_branch(branch: str) -> Checkpoint:
    if not (saved := checkpoint.find(branch)):
        raise UserError(f"--from {branch} is not a checkpoint or a run. For weights alone, set model.init_from")
    return saved


class RunFolder:
    """Nothing is written until `open`. Until then, what is said is kept for train.log."""

    path: Path
    reopens: bool  # it is there already, and this launch resumes it
    saved: Checkpoint | None  # what the run goes on from
    is_branch: bool  # that checkpoint is another run's
    engine: Engine
    record: dict[str, Any]  # for run.json

    def __init__(
        self,
        config: Config,
        name: str | None,
        resuming: bool,
        branch: str | None,
        is_dry: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.config = config
        self.name, self.resuming, self.branch, self.is_dry = name, resuming, branch, is_dry
        self.cleanup = cleanup  # which is closed when the run ends
        self.started = time.monotonic()
        self.signals: list[float] = []  # when each one that asks for a stop came
        self.writing: Future[None] | None = None  # a checkpoint, in the background
        self.commit: str | None = None
        self.facts: dict[str, Any] = {}  # that every checkpoint stores, about the data, the code and other models
        self.inputs: dict[str, Pretrained] = {}  # models that it needs for life, by where it keeps another run's
        self.unlogged: list[str] = []
        self.listen(self.unlogged.append)
        if config.notice:
            say(config.notice, error=True)

    @property
    def has_only_best(self) -> bool:
        """Whether the run goes on from its checkpoint-best, for want of a numbered one as new."""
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
        self.engine, resuming, branch = engine, self.resuming, self.branch
        self.path = engine.broadcast(
            choose_folder(self.config, self.name, resuming, branch) if engine.is_main else None
        )
        self.reopens = resuming and engine.broadcast(self.path.exists())
        self.record = read_record(self.path) if self.reopens else {}
        self.saved, self.is_branch = self.find_checkpoint(engine, resuming, branch)
        if self.saved:
            hub.pin(self.saved.state["circumstances"].get("hub_commits", {}))

    def find_checkpoint(self, engine: Engine, resuming: bool, branch: str | None) -> tuple[Checkpoint | None, bool]:
        own = None
        if self.reopens and engine.is_main:
            self.lock()
            own = checkpoint.newest_whole(self.path)
        if own := engine.broadcast(own):
            say(f"resuming from {own.folder}, at step {own.step}")
            return own, False
        if self.reopens and any((self.path / file).exists() for file in ("summary.json", checkpoint.WAS_SAVED)):
            raise UserError(
                f"{self.path} holds results, but no checkpoint to resume from. Put its checkpoints back, "
                "or start again under another --run-name"
            )
        if resuming:
            others = [path.parent.name for path in self.path.parent.glob("*/metrics.csv") if path.parent != self.path]
            similar = "".join(f", beside {name}" for name in difflib.get_close_matches(self.path.name, others, n=1))
            say(f"nothing to resume in {self.path}: starting afresh{similar}")
        if parent := self.record.get("parent"):  # a branch that was killed before its first checkpoint
            branch = branch or str(Path(parent["run"], parent["checkpoint"]))
        if not branch:
            return None, False
        (other := open_branch(branch)).verify()
        say(f"branching from {other.folder}, at step {other.step}")
        folder = other.folder.resolve()
        self.record["parent"] = {"run": str(folder.parent), "checkpoint": folder.name, "step": other.step}
        return other, True

    def open(self, step: int) -> None:
        """Create or reopen the folder, and write the resolved config, which repeats the run."""
        engine, config = self.engine, self.config
        if engine.is_main:
            if not self.reopens:
                self.create()
            elif not self.saved or self.is_branch:
                self.set_metrics_aside()
            for name, model in self.inputs.items():
                model.keep_in(self.path / name)
            write_text(self.path / "config.yaml", to_yaml(config))
            self.write_record(config)
            self.commit = provenance.commit()
            if diff := provenance.diff_from("HEAD"):
                write_text(self.path / (f"code-{step}.diff" if self.reopens else "code.diff"), diff)
            for line in self.unlogged:
                self.log(line)
            self.listen(self.log)
        self.path = engine.broadcast(self.path)
        self.facts["circumstances"]["hub_commits"] = hub.pinned()
        if base := self.inputs.get(KEPT_BASE):  # only now, since a fingerprint reads every weight
            self.facts["base"] = extensions.adapters(config).as_base(base, self.path / KEPT_BASE)

    def create(self) -> None:
        while True:
            try:
                self.path.mkdir(parents=True)
                self.cleanup.push(self.remove_if_it_failed_at_once)
                return self.lock()
            except FileExistsError:  # another run took the name while this one was tokenizing
                self.path = choose_folder(self.config, self.name, resume=False)

    def remove_if_it_failed_at_once(self, error_class: type[BaseException] | None, *_: object) -> None:
        """A folder that this launch made, and that holds no result, would only block the corrected command."""
        has_results = any(self.path.glob("checkpoint-*")) or (self.path / "summary.json").exists()
        if error_class and not (has_results or read_metrics(self.path)):
            shutil.rmtree(self.path, ignore_errors=True)

    def set_metrics_aside(self) -> None:
        """Those of a launch that was killed before its first checkpoint."""
        if (metrics := self.path / "metrics.csv").exists():
            metrics.rename(self.path / f"metrics-abandoned-{len(list(self.path.glob('metrics-abandoned-*'))) + 1}.csv")

    def write_record(self, config: Config) -> None:
        if config.recipe or not self.reopens:
            self.record |= {"recipe": checksums(config.recipe), "recipe_is_default": config.file is None}
        write_text(
            self.path / RECORD, json.dumps(self.record | {"demo": config.is_demo, "minutes": config.minutes}, indent=1)
        )

    def log(self, line: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the message about it must still get out
            append_text(self.path / "train.log", f"{line}\n")
