"""Trains many runs in parallel, for ablate.py and scale.py.

A run's folder name includes a hash of everything that decides its result, which the order of the runs and the number
that train at once do not. So an interrupted run is resumed, and a finished one is reused.
"""

import contextlib
import dataclasses
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from config import Config
from config_io import flatten, updated
from flatlm.common import console, hardware, provenance
from flatlm.common.console import say, silence, warn
from flatlm.common.errors import DivergedError, RunError, UserError, first_line, redact
from flatlm.common.files import read_json
from flatlm.lab.verdicts import Summary
from flatlm.lab.workers import Worker, WorkerError
from flatlm.models import checkpoint
from flatlm.setup.resolve_config import trusted
from flatlm.sources.records import digest
from pretrained import open_model
from train import train

UNFINISHED = (None, "interrupted", "out of time")  # the statuses of a run that can be continued
# Keys that change no result.
INCIDENTAL = {"log.out_dir", "log.trackers", "log.project", "train.max_minutes", "train.threads", "data.cache_dir"}
VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


@dataclasses.dataclass(eq=False)
class Run:
    """One training run. For a run that is still to be trained, a Sweep fills in the folder, summary and plan."""

    name: str
    config: Config
    folder: Path = Path()
    summary: Summary = dataclasses.field(default_factory=dict)
    plan: Summary = dataclasses.field(default_factory=dict)
    fork: "tuple[Run, int] | None" = None  # an earlier run of the sweep, and the step at which this one branches off

    @property
    def flops(self) -> float | None:
        """Return the counted FLOPs, or None if the run failed or its model's FLOPs cannot be counted."""
        per_token = self.summary.get("flops_per_token")
        return per_token and self.summary["tokens"] * per_token

    def sources(self, use: str) -> list[dict[str, Any]]:
        """Return the statistics of the data sources that the run used for "train" or for "validation"."""
        return [part for part in self.summary.get("data", []) if part["use"] == use]

    def announce(self, remark: str = "") -> None:
        loss = self.summary.get("final_val_loss")
        outcome = [self.summary["status"], self.summary.get("error"), loss and f"val_loss {loss:.4f}"]
        say(f"{self.name}, seed {self.config.seed}: {', '.join(filter(None, outcome))}{remark}")


def folder_named(config: Config, name: str) -> Path:
    if Path(name).name != name or name == "..":
        raise UserError(f"--name must be a folder's name, not a path such as {name}. log.out_dir sets its parent")
    return Path(config.log.out_dir, name).expanduser()


def file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=-]+", "_", name)[:100]


def read_summary(folder: Path) -> Summary:
    return read_json(folder / "summary.json", "Remove it, and resume that run")


def plan_of(config: Config, branch: str | None = None) -> Summary:
    """Return a dry run's plan, with its warnings and any budget in minutes."""
    said: list[str] = []
    console.listeners.append(said.append)
    try:
        with silence():
            plan = train(config, branch=branch, dry_run=True)
    finally:
        console.listeners.remove(said.append)
    if not any(part["use"] == "validation" for part in plan["data"]):
        raise UserError("a sweep compares validation losses, but there is no validation data. Set data.val_fraction")
    warnings = [line.removeprefix("warning: ") for line in said if line.startswith("warning: ")]
    return plan | {"warnings": warnings, "minutes": config.train.minutes}


def train_quietly(config: Config, name: str, branch: str | None) -> Summary:
    try:
        with silence():
            return train(config, name, resume=True, branch=branch)
    except DivergedError:
        return {"status": "diverged"}
    except UserError as error:
        return {"status": "refused", "error": str(error)}


def environments(device: torch.device, memory: int) -> list[dict[str, str]]:
    """Return an environment for each worker: one to a GPU, or one to a core as far as runs of `memory` bytes fit."""
    if variable := VISIBLE.get(device.type):
        count = torch.get_device_module(device).device_count()
        names = os.environ[variable].split(",") if os.environ.get(variable) else range(count)
        return [{variable: str(name)} for name in names[:count]]
    fitting = int(0.7 * hardware.total_memory(device) / (memory + 2**29))
    return [{}] * (max(1, min(hardware.cores(), fitting)) if device.type == "cpu" else 1)


class Sweep(contextlib.ExitStack):
    """Trains runs in `folder`, `jobs` at a time, or as many as fit. Its workers live until the `with` block ends."""

    def __init__(self, folder: Path, jobs: int | None, branch: str | None = None, timeout: float | None = None) -> None:
        super().__init__()
        self.is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1  # Every rank then joins in every run.
        if jobs is not None and jobs < 1:
            raise UserError("--jobs must be at least 1")
        if timeout and self.is_distributed:
            raise UserError("--timeout does not work under a multi-process launcher. Leave it out, or use python")
        self.folder, self.jobs, self.timeout = folder / "runs", 1 if self.is_distributed else jobs, timeout
        self.branch = branch  # a checkpoint from which every run starts
        self.workers: list[Worker] = []
        self.warned: set[str] = set()

    def train(self, runs: list[Run]) -> None:
        """Give each run its summary, by training it or from an earlier sweep. A crash costs only its own run."""
        for run in runs:
            self.prepare(run)
        waiting = [run for run in runs if run.summary.get("status") in UNFINISHED]
        waiting.sort(key=lambda run: -run.plan["flops"])  # The longest go first, so that none runs alone at the end.
        for wave in filter(None, ([run for run in waiting if not run.fork], [run for run in waiting if run.fork])):
            self.train_at_once(wave)

    def prepare(self, run: Run) -> None:
        """Plan the run, and find its folder and any summary that is there already."""
        quiet = {"out_dir": str(self.folder), "plot": False, "sample_interval": 0}
        run.config = config = updated(run.config, {"log": quiet})
        run.plan = plan_of(config, self.branch)
        for warning in run.plan["warnings"]:
            if warning not in self.warned and not warning.startswith("log.sample_"):
                self.warned.add(warning)
                warn(f"{run.name}: {warning}")
        models = filter(None, [config.model.init_from, config.loss.teacher, self.branch])
        weights = [open_model(name, trust_code=trusted(config)).fingerprint() for name in models]
        settings = {key: value for key, value in flatten(config).items() if key not in INCIDENTAL}
        inputs = digest(settings, provenance.code_files(config.named_code), run.plan["data"], weights)
        run.folder = self.folder / f"{file_name(run.name)}-seed{config.seed}-{inputs[:8]}"
        run.summary = read_summary(run.folder)
        if run.summary.get("status") not in UNFINISHED:
            run.announce(" (reused)")

    def train_at_once(self, runs: list[Run]) -> None:
        device = hardware.choose_device(runs[0].config.train.device)
        room = environments(device, max(run.plan["memory"] for run in runs))
        count, remaining = min(len(runs), self.jobs or len(room)), iter(runs)

        def work(worker: Worker | None) -> None:
            for run in remaining:
                self.train_one(run, worker, threads=max(1, hardware.cores() // count) if count > 1 else None)

        # Even one GPU gets a worker, since a device-side assert would leave this process without it for later runs.
        if self.is_distributed or (count == 1 and device.type == "cpu" and not self.timeout):
            return work(None)
        say(f"training {len(runs)} runs, {count} at a time. Each has a train.log in {self.folder}")
        for number in range(len(self.workers), count):  # With more workers than GPUs, they share.
            self.workers.append(self.enter_context(Worker(__file__, sys.path, room[number % len(room)])))
        with ThreadPoolExecutor(count) as pool:
            try:
                for future in as_completed([pool.submit(work, worker) for worker in self.workers[:count]]):
                    future.result()
            except BaseException:  # Start no more runs. Leaving the pool waits until the running ones have saved.
                runs.clear()
                for worker in self.workers:
                    worker.stop()
                raise

    def train_one(self, run: Run, worker: Worker | None, threads: int | None) -> None:
        branch = self.branch
        if run.fork and (saved := run.fork[0].folder / checkpoint.name_of(run.fork[1])).exists():
            branch = str(saved)  # Without that checkpoint, the run starts at step 0, which gives the same result.
        arguments = updated(run.config, {"train.threads": run.config.train.threads or threads}), run.folder.name, branch
        try:
            summary = worker.call("train_quietly", self.timeout, *arguments) if worker else train_quietly(*arguments)
        except Exception as error:
            if self.is_distributed:  # A rank that went on alone would hang the others.
                raise
            reason = redact(str(error)) if isinstance(error, WorkerError) else f"it crashed: {first_line(error)}"
            summary = {"status": "failed", "error": reason}
        if summary["status"] == "refused":
            raise UserError(summary["error"])
        if summary["status"] in UNFINISHED:
            raise RunError(f"the sweep stopped ({summary['status']}). Run the same command again to continue")
        run.summary = summary
        run.announce()
