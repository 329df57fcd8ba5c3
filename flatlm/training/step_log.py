"""What the steps since the last row of metrics.csv left on the device, and the one place where the host reads it."""

import dataclasses
import functools
import math
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Config
from flatlm.common.console import invocation, say, warn
from flatlm.common.errors import DivergedError
from flatlm.common.running_means import Metrics, add
from flatlm.setup.plan import Plan
from flatlm.training.train_state import Progress

ADVICE = "Try a lower optim.lr, a longer warm-up, train.precision=fp32 or model.qk_norm=true"
MOST_UNREAD = 1000  # steps. A run that writes few rows must still notice that it has diverged


@dataclasses.dataclass
class Outcome:
    """Of one step. Its numbers may still be on the device."""

    metrics: Metrics = dataclasses.field(default_factory=dict)  # this process's sums and counts
    logged: dict[str, Any] = dataclasses.field(default_factory=dict)  # the same on every process
    loss_scale: Tensor | float = 1.0


def to_host(values: list[Any]) -> list[float]:
    """Numbers, of which those on the device are read all at once."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    read = {}
    for device in {tensor.device for tensor in tensors}:  # an objective's own metric may be on the host
        read[device] = iter(torch.stack([t.detach().reshape(()) for t in tensors if t.device == device]).tolist())
    return [next(read[value.device]) if isinstance(value, Tensor) else value for value in values]


def flattened(logged: dict[str, Any]) -> dict[str, Any]:
    """A vector becomes a column for each of its elements."""
    columns: dict[str, Any] = {}
    for name, value in logged.items():
        is_vector = isinstance(value, Tensor) and value.ndim
        columns |= {f"{name}.{index}": part for index, part in enumerate(value)} if is_vector else {name: value}
    return columns


@dataclasses.dataclass
class StepLog:
    """Steps are reviewed late but in order, so a run warns and diverges at the same steps however often it logs."""

    config: Config
    plan: Plan
    progress: Progress
    folder: Path
    unread: list[tuple[int, Outcome]] = dataclasses.field(default_factory=list)
    unread_tokens: int = 0
    began: float = 0.0  # when the first unread step did
    is_warm: bool = False  # the launch's first step, which compiles and allocates, has been read

    def begin_step(self) -> None:
        if not self.unread:
            self.began = time.perf_counter()

    def end_step(self, outcome: Outcome, tokens: int) -> None:
        self.progress.step += 1
        self.progress.tokens += tokens
        self.progress.unlogged = {}
        self.unread.append((self.progress.step, outcome))
        self.unread_tokens += tokens if "grad_norm" in outcome.logged else 0  # a step that was left out has no speed

    @property
    def must_be_read(self) -> bool:
        return not self.is_warm or len(self.unread) >= MOST_UNREAD or self.config.train.overfit

    def read(self, gather: Callable[[Any], list[Any]]) -> None:
        """Wait for the device, and bring `progress` up to date. The last step's row goes to `progress.unlogged`."""
        if not self.unread:
            return
        steps, outcomes = zip(*self.unread, strict=True)
        last, logged = outcomes[-1].metrics, flattened(outcomes[-1].logged)
        by_step = [(*o.metrics.get("loss", (0, 0)), o.logged.get("grad_norm"), o.loss_scale) for o in outcomes]
        wanted = [*by_step, *last.values(), logged.values()]
        numbers = iter(to_host([value for values in wanted for value in values]))
        mine: Metrics = {}
        norms_and_scales = []
        for step in steps:
            mine[f"loss of {step}"] = next(numbers), next(numbers)
            norms_and_scales.append((next(numbers), next(numbers)))
        mine |= {name: (next(numbers), next(numbers)) for name in last}
        row = dict(zip(logged, numbers, strict=True))
        means = {name: total / count for name, (total, count) in functools.reduce(add, gather(mine)).items() if count}

        speed = self.progress.record_time(self.unread_tokens, time.perf_counter() - self.began, self.is_warm)
        self.unread, self.unread_tokens, self.is_warm = [], 0, True
        for step, (norm, loss_scale) in zip(steps, norms_and_scales, strict=True):
            self.review(step, means.pop(f"loss of {step}", None), norm, loss_scale)
        if self.progress.unlogged is not None:
            self.progress.unlogged = row | means | speed | self.plan.mfu(speed["tokens_per_sec"])

    def review(self, step: int, loss: float | None, norm: float | None, loss_scale: float) -> None:
        """`norm` is None if the host left the step out."""
        progress = self.progress
        progress.record_loss(step, loss)
        if norm is None:
            progress.skipped += 1
        elif math.isfinite(norm):
            if step > 10 and norm > self.config.log.spike_factor * progress.mean_grad_norm > 0:
                warn(
                    f"step {step}: gradient norm {norm:.3g}, after a recent mean of {progress.mean_grad_norm:.3g}. "
                    f"To see its documents: {self.command_that_shows(step)}"
                )
            progress.record_update(step, norm)
        elif loss_scale > 1:  # how fp16 finds its scale, and no failure
            progress.skipped += 1
            say(f"step {step} skipped: fp16 overflowed, and the loss scale is now {loss_scale:g}")
        else:
            progress.record_failure()
            warn(f"step {step} skipped: the loss or its gradient is not finite. {ADVICE}")
            self.raise_if_diverged(step)

    def command_that_shows(self, step: int) -> str:
        return f"{invocation('data')} --config {shlex.quote(str(self.folder / 'config.yaml'))} --step {step}"

    def raise_if_diverged(self, step: int) -> None:
        progress, allowed = self.progress, self.config.train.max_skipped_steps
        if progress.failures_in_a_row >= allowed:
            raise DivergedError(f"{progress.failures_in_a_row} steps in a row were not finite", step)
        if progress.failures >= allowed and progress.recent_failure_rate > 0.5:
            raise DivergedError(f"most recent steps, and {progress.failures} in all, were not finite", step)
