"""Trains many runs for ablate.py and scale.py: side by side, resuming those that stopped and reusing those that ended.

A run's folder is named for a hash of all that decides its result, which the order and number of jobs do not.
"""

import contextlib
import dataclasses
import json
import os
import re
import signal
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from pathlib import Path
from typing import Any

from config import Config
from config_io import flatten, updated
from flatlm.common import console, hardware, provenance
from flatlm.common.console import say, silence, warn
from flatlm.common.errors import DivergedError, RunError, UserError, first_line
from flatlm.common.files import write_text
from flatlm.lab.sweeps import slots
from flatlm.lab.sweeps.outcomes import Outcome, read_summary
from flatlm.models import checkpoint
from flatlm.setup.resolve_config import trusted
from flatlm.sources.records import digest
from pretrained import open_model
from train import train

UNFINISHED = ("interrupted", "out of time")
# Keys that change no result.
INCIDENTAL = {"log.out_dir", "log.trackers", "log.project", "train.max_minutes", "train.threads", "data.cache_dir"}


def plan_of(config: Config, branch: str | None = None) -> dict[str, Any]:
    """A dry run's plan, with its warnings and any budget in minutes."""
    said: list[str] = []
    console.listeners.append(said.append)
    try:
        with silence():
            plan = train(config, branch=branch, dry_run=True)
    finally:
        console.listeners.remove(said.append)
    warnings = [line.removeprefix("warning: ") for line in said if line.startswith("warning: ")]
    return plan | {"warnings": warnings, "minutes": config.train.minutes}


def outside_inputs(config: Config) -> list[Any]:
    """What decides a run besides its config and its data: other models' weights, and the code."""
    names = filter(None, [config.model.init_from, config.loss.teacher])
    weights = [open_model(name, trust_code=trusted(config)).fingerprint() for name in names]
    return [weights, provenance.CODE, provenance.code_files(config.named_code)]


def file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=-]+", "_", name)[:100]


@dataclasses.dataclass(eq=False)
class Job:
    name: str
    config: Config
    trunk: "Job | None" = None  # an earlier job, from which it branches
    at_step: int = 0

    def __str__(self) -> str:
        return f"{self.name}, seed {self.config.seed}"


class Hang(BaseException):
    """Not an Exception, so that no fallback or retry inside the run takes it for its own."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Hang

    with contextlib.ExitStack() as cleanup:
        if seconds:
            cleanup.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, stop))
            cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        yield


def train_quietly(
    config: Config, run: Path, branch: str | None, timeout: float | None, forgiving: bool
) -> dict[str, Any]:
    try:
        with silence(), time_limit(timeout):
            return train(config, run.name, resume=True, branch=branch)
    except DivergedError:
        return {"status": "diverged"}
    except Hang:
        return {"status": "hung", "error": f"no result in {timeout:.0f} s"}
    except Exception as error:
        if not forgiving or isinstance(error, UserError):
            raise
        return {"status": "crashed", "error": first_line(error)}


class Sweep(contextlib.ExitStack):
    """Its workers last until the `with` block ends. `at_once` is None for as many as there is room for.

    With `branch`, every run starts from that checkpoint. If `forgiving`, a run that crashes does not end the sweep.
    """

    def __init__(
        self,
        folder: Path,
        at_once: int | None = 1,
        branch: str | None = None,
        timeout: float | None = None,
        forgiving: bool = False,
    ) -> None:
        super().__init__()
        if at_once is not None and at_once < 1:
            raise UserError("--jobs must be at least 1")
        is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1  # then each run has every device, and all ranks
        self.folder, self.timeout = folder, timeout
        self.at_once = 1 if is_launched else at_once
        self.forgiving = forgiving and not is_launched  # a rank that went on alone would hang the others
        self.branch = branch
        self.workers: list[slots.Slot] = []
        self.runs: dict[Job, Path] = {}
        self.plans: dict[Job, dict[str, Any]] = {}
        self.summaries: dict[Job, dict[str, Any]] = {}
        self.warned: set[str] = set()

    def run(self, jobs: list[Job]) -> list[Outcome]:
        waiting = []
        for job in jobs:
            self.place(job)
            self.summaries[job] = read_summary(self.runs[job])
            if self.summaries[job].get("status") in (None, *UNFINISHED):
                waiting.append(job)
            else:
                self.announce(job, " (reused)")
        if waiting:
            self.train(waiting)
        return [Outcome(self.runs[job], self.summaries[job]) for job in jobs]

    def place(self, job: Job) -> None:
        """Find the job's folder. If the job has been trained in another, say what has changed since."""
        quiet = {"out_dir": str(self.folder / "runs"), "plot": False, "sample_interval": 0}
        job.config = updated(job.config, {"log": quiet})
        self.plans[job] = plan = plan_of(job.config, self.branch)
        for warning in plan["warnings"]:
            if warning not in self.warned and not warning.startswith("log.sample_"):
                self.warned.add(warning)
                warn(f"{job.name}: {warning}")
        weights, code, files = outside_inputs(job.config)
        inputs = {key: digest(value) for key, value in flatten(job.config).items() if key not in INCIDENTAL} | files
        if self.branch:
            weights.append(open_model(self.branch, trust_code=trusted(job.config)).fingerprint())
        inputs |= {
            "its data": digest(plan["data"]),
            "the weights that it starts from or learns from": digest(weights),
            "the code": code,
        }
        stem = f"{file_name(job.name)}-seed{job.config.seed}"
        self.runs[job] = self.folder / "runs" / f"{stem}-{digest(inputs)[:8]}"
        record = self.folder / "jobs" / f"{stem}.json"
        if record.exists() and not self.runs[job].exists():
            changed = provenance.changed_files(json.loads(record.read_bytes()), inputs)
            if reasons := [name for name in changed if name != "the code"] or changed:
                say(f"{job}: training again, because {', '.join(reasons)} changed")
        record.parent.mkdir(parents=True, exist_ok=True)
        write_text(record, json.dumps(inputs))

    def open_slots(self, jobs: list[Job]) -> list[slots.Here | slots.Slot]:
        device = hardware.choose_device(jobs[0].config.train.device)
        count = min(len(jobs), self.at_once or slots.room_for(device, max(self.plans[job]["memory"] for job in jobs)))
        if count > 1:
            say(f"training {len(jobs)} runs, {count} at a time. Each has a train.log in {self.folder / 'runs'}")
        elif device.type == "cpu" or not self.forgiving:  # a device-side assert would leave this process without a GPU
            return [slots.Here()]
        self.workers += [self.enter_context(slots.Slot(device, slot)) for slot in range(len(self.workers), count)]
        return [*self.workers[:count]]

    def train(self, waiting: list[Job]) -> None:
        """The longest go first, so that none is left to run alone at the end."""
        free = self.open_slots(waiting)
        threads = max(1, hardware.cores() // len(free)) if len(free) > 1 else None
        waiting.sort(key=lambda job: -self.plans[job]["flops"] * (1 - job.at_step / self.plans[job]["steps"]))
        running: dict[Future[dict[str, Any]], tuple[Job, slots.Here | slots.Slot]] = {}
        while waiting or running:
            unfinished = {*waiting, *(job for job, _ in running.values())}
            for job in [job for job in waiting if job.trunk not in unfinished][: len(free)]:
                config = updated(job.config, {"train.threads": job.config.train.threads or threads})
                waiting.remove(job)
                slot = free.pop()
                running[
                    slot.submit(train_quietly, config, self.runs[job], self.start_of(job), self.timeout, self.forgiving)
                ] = job, slot
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, slot = running.pop(future)
                free.append(slot)
                try:
                    self.summaries[job] = future.result()
                except BrokenExecutor:
                    killed = "was killed, perhaps for memory. Continue with fewer --jobs"
                    if not self.forgiving:
                        raise RunError(f"{job} {killed}") from None
                    self.summaries[job] = {"status": "crashed", "error": f"it {killed}"}
                if isinstance(slot, slots.Slot) and self.summaries[job]["status"] in ("crashed", "hung"):
                    slot.restart()
                self.announce(job)

    def start_of(self, job: Job) -> str | None:
        """If the trunk's checkpoint is missing, a branch starts at step 0, which comes to the same."""
        if not job.trunk:
            return self.branch
        fork = self.runs[job.trunk] / checkpoint.name_of(job.at_step)
        return str(fork) if fork.exists() else None

    def announce(self, job: Job, remark: str = "") -> None:
        summary = self.summaries[job]
        if summary["status"] in UNFINISHED:
            raise RunError(f"{summary['status']}. Run the same command again to continue")
        loss = summary.get("final_val_loss")
        say(f"{job}: {summary['status']}" + (f", val_loss {loss:.4f}" if loss else "") + remark)
