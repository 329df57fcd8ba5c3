"""Puts a run together from its config: engine, data, plan, models, objective and folder. train.py runs it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import filelock
import torch
from torch import nn

import checkpoint
import console
import data_report
import hardware
import lora
import ops
import provenance
import resume
import snapshot
import tracking
from batches import Splitter
from checkpoint import Checkpoint
from config import Config
from config_io import to_yaml
from console import UserError, say, write_text
from data import Data, Loader
from engine import start_engine
from model import Transformer
from objectives import Objective
from online import Online
from plan import OBJECTIVES, build_model, describe_plan, make_plan, resolve
from rollout import Rollouts
from sampling import Sampler


@dataclasses.dataclass
class Progress:
    """Everything about a run, other than tensors and the position in the data, that a resume must not forget."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in training steps
    steady_tokens: int = 0  # these two leave out each launch's first step, which compiles and allocates
    steady_seconds: float = 0.0
    wall_clock: float = 0.0  # of earlier launches
    skipped: int = 0
    failures_in_a_row: int = 0
    mean_grad_norm: float = 0.0
    first_loss: float | None = None
    last_loss: float | None = None
    best_step: int | None = None
    best: dict[str, float] = dataclasses.field(default_factory=dict)  # validation metrics at the best step
    latest: dict[str, float] = dataclasses.field(default_factory=dict)
    to_beat: float | None = None  # the score that resets the patience
    validations_without_gain: int = 0

    def record(self, loss: float | None, tokens: int, seconds: float, is_first: bool) -> dict[str, float]:
        """Note a finished step, and return what to log of it."""
        self.first_loss, self.last_loss = loss if self.first_loss is None else self.first_loss, loss
        self.seconds += seconds
        if not is_first:
            self.steady_tokens, self.steady_seconds = self.steady_tokens + tokens, self.steady_seconds + seconds
        return {"tokens": self.tokens, "tokens_per_sec": tokens / seconds, "train_sec": self.seconds}


class Run:
    """Making one plans the run, and touches nothing but the cache of tokens. `start` allocates and writes."""

    # Made by `start`:
    model: Transformer
    reference: Transformer | None  # a frozen copy of the starting model; under LoRA, none is needed
    base: dict[str, Any] | None  # the model that LoRA's adapters sit on
    objective: Objective
    sampler: Sampler
    splitter: Splitter
    loader: Loader
    tracker: tracking.Tracker

    def __init__(
        self, config: Config, name: str | None, resuming: bool, branch: str | None, cleanup: contextlib.ExitStack
    ) -> None:
        self.started, self.cleanup, self.run_name = time.monotonic(), cleanup, name
        self.progress, self.last_sample = Progress(), ""
        self.unlogged: list[str] = []  # what is said before there is a train.log
        self.listen(self.unlogged.append)
        if config.notice:
            say(config.notice, error=True)
        tracking.check_trackers(config)
        self.engine = engine = start_engine(config)
        self.folder = engine.broadcast(resume.choose_folder(config, name, resuming) if engine.is_main else None)
        self.reopens = resuming and engine.broadcast(self.folder.exists())
        self.saved, self.is_branch = self.find_checkpoint(resuming, branch)
        if self.saved:  # what was written out is compared now, and what follows from it below
            resume.refuse_changes(self.saved, config, self.is_branch, resolved=False)
        with engine.accelerator.main_process_first():  # which builds the cache
            self.config, self.tokenizer, self.origin = resolve(config, self.saved)
            self.data = Data(self.config, self.tokenizer)
        self.statistics = data_report.statistics(self.data)
        self.tokenizer.chats |= any("chats" in part["counts"] for part in self.statistics)
        self.plan = make_plan(self.config, self.data, engine)
        if self.saved:
            resume.refuse_changes(self.saved, self.config, self.is_branch, resolved=True)
        if self.saved and not self.is_branch:
            resume.refuse_other_data(self.saved, self.config, self.statistics)
            resume.report_changes(self.saved, self.circumstances())
        describe_plan(self.plan, self.config, self.data, engine, self.folder)

    def listen(self, listener: Callable[[str], object]) -> None:
        console.listeners.append(listener)
        self.cleanup.callback(console.listeners.remove, listener)

    def lock(self) -> None:
        try:
            self.cleanup.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"another process is training {self.folder}. Stop it, or use another --run-name") from None

    def find_checkpoint(self, resuming: bool, branch: str | None) -> tuple[Checkpoint | None, bool]:
        own = None
        if self.reopens and self.engine.is_main:
            self.lock()
            own = checkpoint.newest_whole(self.folder)
        if own := self.engine.broadcast(own):
            say(f"resuming from {own.folder}, at step {own.step}")
            return own, False
        if resuming:
            say(f"nothing to resume in {self.folder}: starting afresh")
        if not branch:
            return None, False
        if not (other := checkpoint.find(branch)):
            raise UserError(f"--from {branch} is not a checkpoint or a run. For weights alone, set model.init_from")
        other.verify()
        say(f"branching from {other.folder}, at step {other.step}")
        return other, True

    def circumstances(self) -> dict[str, Any]:
        """What decides the last digits of a result, besides the config."""
        engine, plan = self.engine, self.plan
        return {
            "steps": plan.steps,
            "code": provenance.CODE,
            "hardware": hardware.device_name(engine.device),
            "engine": engine.name,
            "world_size": engine.world,
            "threads": torch.get_num_threads(),
            "precision": engine.precision,
            "micro_batch_size": plan.memory.micro_batch_size,
            "compile": plan.compile,
            "fast_paths": self.config.train.fast_paths,
            "versions": provenance.versions(),
        }

    def start(self) -> None:
        config, engine, micro_batch_size = self.config, self.engine, self.plan.memory.micro_batch_size
        self.cleanup.enter_context(ops.plain(not config.train.fast_paths))
        self.splitter = Splitter.for_run(config, self.tokenizer, micro_batch_size, engine.rank, engine.world)
        self.build_models()
        if self.saved:
            snapshot.restore(self, self.saved)
        if self.saved and self.is_branch:
            self.begin_branch(self.saved)
        elif not self.saved:
            self.data.start()
        rows = config.train.batch_size * (config.rollout.interval if isinstance(self.objective, Online) else 1)
        self.loader = Loader(self.data, rows, self.splitter, engine.device.type == "cuda", engine.broadcast)
        self.cleanup.callback(self.loader.close)
        self.open_folder()
        if self.saved and self.saved.folder == self.folder / checkpoint.BEST:
            snapshot.save(self)  # it was killed before this step's numbered checkpoint, which may be a milestone

    def begin_branch(self, saved: Checkpoint) -> None:
        if saved.step >= self.plan.steps:
            raise UserError(f"{saved.folder} is at step {saved.step}, the end of the budget. Raise train.max_steps")
        forgotten: dict[str, Any] = {"best": {}, "latest": {}, "best_step": None, "to_beat": None}
        self.progress = dataclasses.replace(self.progress, validations_without_gain=0, **forgotten)
        before, now = saved.config.data, self.config.data
        if (before.start_epoch, before.start_sample) != (now.start_epoch, now.start_sample):
            say(f"the data starts again, at epoch {now.start_epoch} and sample {now.start_sample}")
            self.data = Data(self.config, self.tokenizer)
            self.data.start()

    def build_models(self) -> None:
        config, engine, kind = self.config, self.engine, OBJECTIVES[self.config.objective]
        torch.manual_seed(config.seed)  # the same on every process, so all draw the same weights
        self.model = build_model(config, engine)
        if self.plan.compile:
            ops.compile_blocks(self.model, self.plan.compile_mode)
        forward = engine.prepare(self.model)
        self.load_origin(self.model)
        engine.start_state()
        self.reference = None
        reference: Callable[..., Any] = lora.without_adapters(self.model, forward)
        if kind.needs_reference(config) and not config.lora.rank:
            torch.manual_seed(config.seed)
            self.reference = build_model(config, engine)
            reference = engine.prepare_frozen(self.reference)
            self.load_origin(self.reference)
        self.sampler = Sampler(forward, config.model, self.tokenizer, engine.device, anyone=engine.anyone)
        online: dict[str, Any] = {}
        if issubclass(kind, Online):
            rollouts = Rollouts(config, self.sampler, self.plan.memory.chunk_size)
            rollouts.trainer_state.max_steps = self.plan.steps
            online = {"rollouts": rollouts, "splitter": self.splitter, "gather": engine.gather}
        self.objective = kind(config, self.tokenizer, forward, reference, engine.device, **online)
        self.base = None
        if self.origin and config.lora.rank:
            self.base = {"name": self.origin.name, "fingerprint": self.origin.fingerprint()}

    def load_origin(self, model: nn.Module) -> None:
        for name, p in model.named_parameters():
            if self.origin and not lora.is_adapter(name):
                self.engine.write(p, self.origin.weight(lora.plain_name(name), getattr(p, "ds_shape", p.shape)))

    def open_folder(self) -> None:
        if self.engine.is_main:
            while not self.reopens:
                try:
                    self.folder.mkdir(parents=True)
                    self.lock()
                    break
                except FileExistsError:  # another run took the name while this one was tokenizing
                    self.folder = resume.choose_folder(self.config, self.run_name, resume=False)
            write_text(self.folder / "config.yaml", to_yaml(self.config))
            self.commit = provenance.commit()
            if diff := provenance.uncommitted_diff():
                write_text(self.folder / (f"code-{self.progress.step}.diff" if self.reopens else "code.diff"), diff)
            tracking.append(self.folder / "train.log", "".join(f"{line}\n" for line in self.unlogged))
            self.listen(lambda line: tracking.append(self.folder / "train.log", f"{line}\n"))
        self.folder = self.engine.broadcast(self.folder)
        self.tracker = tracking.Tracker(
            self.folder, self.config, self.progress.step, self.plan.steps, self.engine.is_main
        )
        self.cleanup.callback(self.tracker.close)

    def wall_clock(self) -> float:
        return self.progress.wall_clock + time.monotonic() - self.started
