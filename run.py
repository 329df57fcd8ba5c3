"""Puts a run together from its config, and takes it to and from a checkpoint. The loop itself is in train.py."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor, nn

import chat
import checkpoint
import console
import hardware
import lora
import ops
import provenance
import resume
import tracking
from batches import Splitter
from checkpoint import Checkpoint
from config import Config
from config_io import to_yaml
from console import UserError, say, write_text
from data import Data, Loader
from documents import TRAINED
from engine import start_engine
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
    validations_without_gain: int = 0

    def record(self, loss: float | None, tokens: int, seconds: float, steady: bool) -> dict[str, float]:
        """Note a finished step, and return what to log of it."""
        self.first_loss, self.last_loss = loss if self.first_loss is None else self.first_loss, loss
        self.seconds += seconds
        if steady:
            self.steady_tokens, self.steady_seconds = self.steady_tokens + tokens, self.steady_seconds + seconds
        return {"tokens": self.tokens, "tokens_per_sec": tokens / seconds, "train_sec": self.seconds}


class Run:
    """Making one plans the run, and touches nothing but the cache of tokens. `start` allocates and writes."""

    def __init__(
        self, config: Config, name: str | None, resuming: bool, branch: str | None, cleanup: contextlib.ExitStack
    ) -> None:
        self.started, self.cleanup, self.run_name = time.monotonic(), cleanup, name
        self.unlogged: list[str] = []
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
        self.statistics = self.data.statistics()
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
        config, engine, self.progress, self.last_sample = self.config, self.engine, Progress(), ""
        self.cleanup.enter_context(ops.plain(not config.train.fast_paths))
        self.splitter = Splitter.for_run(
            config, self.tokenizer, self.plan.memory.micro_batch_size, engine.rank, engine.world
        )
        self.build_models()
        if self.saved:
            self.restore(self.saved)
        else:
            self.data.start()
        self.open_folder()
        rows = config.train.batch_size * (config.rollout.interval if isinstance(self.objective, Online) else 1)
        self.loader = Loader(self.data, rows, self.splitter, engine.device.type == "cuda", engine.broadcast)
        self.cleanup.callback(self.loader.close)

    def build_models(self) -> None:
        config, engine, kind = self.config, self.engine, OBJECTIVES[self.config.objective]
        torch.manual_seed(config.seed)  # the same on every process, so all draw the same weights
        self.model = build_model(config, engine)
        if self.plan.compile:
            ops.compile_blocks(self.model, config.train.compile_mode)
        forward = engine.prepare(self.model)
        self.load_origin(self.model)
        engine.start_state()
        self.reference: nn.Module | None = None
        reference: Callable[..., Any] = lora.without_adapters(self.model, forward)
        if kind.needs_reference(config) and not config.lora.rank:
            torch.manual_seed(config.seed)
            self.reference = build_model(config, engine)
            reference = engine.prepare_frozen(self.reference)
            self.load_origin(self.reference)
        self.sampler = Sampler(forward, config.model, self.tokenizer, engine.device, anyone=engine.anyone)
        parts: list[Any] = [config, self.tokenizer, forward, reference, engine.device]
        if issubclass(kind, Online):
            parts += [Rollouts(config, self.sampler, self.plan.memory.chunk_size), self.splitter, engine.gather]
        self.objective = kind(*parts)
        self.base = None
        if self.origin and config.lora.rank:
            self.base = {"name": self.origin.name, "fingerprint": self.origin.fingerprint()}

    def load_origin(self, model: nn.Module) -> None:
        for name, p in model.named_parameters() if self.origin else []:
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

    def tensor_files(self, weights: dict[str, str]) -> dict[str, dict[str, tuple[Tensor, str | None]]]:
        """For each file of a checkpoint, its keys, and the parameter and optimizer state that each holds."""
        engine = self.engine
        files: dict[str, dict[str, tuple[Tensor, str | None]]] = {
            file: {name: (p, None if kind == "raw" else kind) for name, p in engine.trained.items()}
            for kind, file in weights.items()
        }
        files["optimizer.safetensors"] = {
            f"{name}/{state}": (p, state)
            for name, p in engine.trained.items()
            for state in engine.optimizer.state_names(engine.groups[p])
            if state != "average"
        }
        if self.reference:
            files["reference.safetensors"] = {name: (p, None) for name, p in self.reference.named_parameters()}
        return files

    def save(self, best: bool = False) -> None:
        engine, weights = self.engine, {"raw": "model.safetensors"}
        if self.config.optim.ema_decay:  # the best holds the weights that earned the score
            weights = (
                {"raw": "raw.safetensors", "average": "model.safetensors"}
                if best
                else weights | {"average": "ema.safetensors"}
            )
        engine.release(self.reference)

        def gathered() -> Iterator[tuple[str, dict[str, Tensor]]]:
            for file, slots in self.tensor_files(weights).items():
                values = ((key, engine.read(*slot)) for key, slot in slots.items())  # every process joins in
                yield file, {key: value.cpu().contiguous() for key, value in values if engine.is_main}

        def finish(folder: Path) -> dict[str, Any]:
            write_text(folder / "config.yaml", to_yaml(self.config))
            self.tokenizer.save(folder)
            return {
                "weights": weights,
                "base": self.base,
                "progress": dataclasses.asdict(self.progress) | {"wall_clock": self.wall_clock()},
                "data": self.loader.position,
                "objective": self.objective.state_dict(),
                "engine": engine.state_dict(),
                "statistics": self.statistics,
                "circumstances": self.circumstances(),
            }

        if engine.is_main:
            name = checkpoint.BEST if best else f"checkpoint-{self.progress.step:07d}"
            checkpoint.write(self.folder / name, gathered(), finish)
            checkpoint.prune(self.folder, self.config.checkpoint)
        else:
            list(gathered())

    def restore(self, saved: Checkpoint) -> None:
        self.progress = progress = Progress(**saved.state["progress"])
        weights = {"raw": saved.weights_file("raw")}
        if self.config.optim.ema_decay:  # a branch may begin an average where there was none
            weights["average"] = saved.state["weights"].get("average", weights["raw"])
        self.engine.start_state(updates=progress.step - progress.skipped)
        for kind in weights:
            for file, slots in self.tensor_files({kind: weights[kind]}).items():
                if kind == "raw" or file == weights[kind]:
                    self.restore_file(saved, file, slots)
        self.data.load_state_dict(saved.state["data"])
        self.objective.load_state_dict(saved.state["objective"])
        self.engine.load_state_dict(saved.state["engine"])
        if self.is_branch:  # its own validations decide its best
            progress.best, progress.latest, progress.best_step, progress.validations_without_gain = {}, {}, None, 0
            if progress.step >= self.plan.steps:
                raise UserError(
                    f"{saved.folder} is at step {progress.step}, the end of the budget. Raise train.max_steps"
                )

    def restore_file(self, saved: Checkpoint, file: str, slots: dict[str, tuple[Tensor, str | None]]) -> None:
        stored = saved.tensors(file) if file in saved.state["files"] else {}
        if missing := slots.keys() - stored.keys():
            raise UserError(f"{saved.folder / file} has no {min(missing)}. Start from its weights with model.init_from")
        for key, (p, state) in slots.items():
            self.engine.write(p, stored[key](), state)

    def sample(self) -> None:
        """Continue the same prompt with the same seed, so that samples differ only by what was learned."""
        config, tokenizer, prompt = self.config, self.tokenizer, self.config.log.sample_prompt
        example = next(iter(self.data.validation.values()), next(iter(self.data.feeds.values())).rows)[0]
        if prompt is not None:
            asks = config.objective != "pretrain" and tokenizer.chats
            ids = chat.encode_prompt(tokenizer, [{"role": "user", "content": prompt}] if asks else prompt)
        elif example.flags is None:
            ids = example.ids[:8].tolist()
        else:
            ids = example.ids[: int((example.flags & TRAINED).argmax()) or None].tolist()
        sampler = dataclasses.replace(self.sampler, temperature=0.8)
        [(completion, _)] = sampler.complete([ids], config.log.sample_tokens, [config.seed])
        self.last_sample = tokenizer.decode(ids + completion)
        self.tracker.sample(self.progress.step, self.last_sample)

    def scalars(self) -> dict[str, float]:
        """Parameters of one element, such as a learned temperature."""
        singles = {name: p for name, p in self.engine.trained.items() if getattr(p, "ds_numel", p.numel()) == 1}
        return {f"scalar/{name}": float(self.engine.read(p)) for name, p in singles.items()}

    def publish_pid(self) -> None:
        """Launchers do not pass SIGUSR1 on, so a job script sends it to this process."""
        if self.engine.is_main:
            write_text(self.folder / "pid", f"{os.getpid()}\n")
            self.cleanup.callback((self.folder / "pid").unlink, missing_ok=True)

    def wall_clock(self) -> float:
        return self.progress.wall_clock + time.monotonic() - self.started

    def finish(self, status: str) -> dict[str, Any]:
        progress, plan = self.progress, self.plan
        speed = (
            progress.steady_tokens / progress.steady_seconds
            if progress.steady_seconds
            else progress.tokens / progress.seconds
        )
        summary = self.circumstances() | {
            "status": status,
            "folder": str(self.folder),
            "parameters": sum(plan.parameters.values()),
            "steps": progress.step,
            "skipped_steps": progress.skipped,
            "tokens": progress.tokens,
            "first_loss": progress.first_loss,
            "final_loss": progress.last_loss,
            "best_step": progress.best_step,
            "final_val_loss": None,
            "best_val_loss": None,
            **{f"final_{name}": value for name, value in progress.latest.items()},
            **{f"best_{name}": value for name, value in progress.best.items()},
            "wall_clock_sec": self.wall_clock(),
            "tokens_per_sec": speed,
            "flops_per_token": plan.flops_per_token,
            "peak_memory_mb": max(self.engine.gather(hardware.peak_memory_mb(self.engine.device))),
            "data": self.statistics,
            "tokenizer": self.tokenizer.identity,
        }
        if self.engine.is_main:
            summary["git_commit"] = self.commit
            strict = json.loads(json.dumps(summary), parse_constant=lambda _: None)  # NaN is not JSON
            write_text(self.folder / "summary.json", json.dumps(strict, indent=2))
            if self.config.log.plot and status != "interrupted":
                tracking.plot(self.folder)
        return summary
