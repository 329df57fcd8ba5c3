"""Logs the training loop's metrics, and tells the loop when to validate, sample, checkpoint and stop.

Each step's numbers stay on the device until something is due. The step number decides that, so the host waits for the
device only at those steps. The steps since the last read are then checked in order, so warnings and divergence are
reported for the same steps whatever log.interval is.
"""

import collections
import functools
import math
import shlex
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only  # torch has no public version of these.

from data import Loader
from flatlm.common.console import invocation, say, warn
from flatlm.common.errors import DivergedError, UserError
from flatlm.common.running_means import Metrics, add
from flatlm.models import checkpoint
from flatlm.models.flops import FlopCounter
from flatlm.monitoring import plots
from flatlm.monitoring.metrics import Tracker
from flatlm.optimizers.tensors import whole
from flatlm.setup.plan import Plan
from flatlm.training import summary
from flatlm.training.run_folder import RunFolder
from flatlm.training.train_state import Progress
from loss import Objective

DIVERGENCE_ADVICE = "Try a lower optim.lr, a longer warm-up, train.precision=fp32 or model.qk_norm=true"
MAX_OVERRUN = 100  # times the planned steps. Without a cap, steps with no tokens would never end a token budget.
PLOTTING_SHARE = 0.01  # After the first validation, the plots are redrawn within this share of the time.
MAX_UNREAD_STEPS = 1000  # A run that rarely logs must still notice that it has diverged.


class UnreadStep(NamedTuple):
    """Holds one step's results until they are read from the device."""

    step: int
    was_taken: bool  # False if the host skipped the step, such as for an empty batch
    losses: list[tuple[Any, Any]]  # the sum and the count of each micro-batch
    grad_norm: Any  # None if the loop did not log one
    loss_scale: Any


def to_host(values: Any) -> Any:
    """Copy all tensors in nested containers to the host at once. A 0-d tensor becomes a number, any other an array."""
    alike = collections.defaultdict(list)
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            alike[value.device, value.dtype].append(value.detach().flatten())
    read = {kind: iter(torch.cat(tensors).tolist()) for kind, tensors in alike.items()}

    def take(tensor: Tensor) -> Any:
        numbers = [next(read[tensor.device, tensor.dtype]) for _ in range(tensor.numel())]
        return np.array(numbers) if tensor.ndim else numbers[0]

    return tree_map_only(Tensor, take, values)


def columns(numbers: dict[str, Any]) -> dict[str, float]:
    """Give each element of an array a column of its own."""
    found: dict[str, float] = {}
    for name, value in numbers.items():
        parts = {f"{name}.{n}": part for n, part in enumerate(value.flat)} if np.ndim(value) else {name: value}
        found |= {column: float(part) for column, part in parts.items()}
    return found


class Log:
    steps_to_warm_up = 1  # The first steps compile and allocate, so they do not count towards the speed.

    def __init__(self, run: RunFolder, plan: Plan, objective: Objective, loader: Loader) -> None:
        self.run, self.config, self.engine = run, run.config, run.engine
        self.plan, self.objective, self.loader = plan, objective, loader
        self.progress = Progress()
        self.status: str | None = None  # why the run ends, once it does
        # fault_tolerance.py sets these hooks, to take the snapshot that it saves after an error.
        self.on_step_begin: Callable[[], None] | None = None
        self.on_step_end: Callable[[], None] | None = None
        self.profiler: Any = None
        self.layer_stats = None
        if (settings := self.config.log).layers or settings.grad_norms:
            from flatlm.monitoring.diagnostics import LayerStats

            self.layer_stats = LayerStats(settings, self.engine, objective.model, lambda sizes: self.add(**sizes))
        self.flops = FlopCounter(self.config.model, plan.flops_per_token)
        for model in filter(None, [self.engine.model, self.engine.reference]):
            self.flops.watch(model, run.cleanup)
        self.step_flops = 0.0  # of the last step whose Python code ran, which is the step that a CUDA graph replays

        # The current step:
        self.pairs: dict[str, list[tuple[Any, Any]]] = collections.defaultdict(list)
        self.numbers: dict[str, Any] = {}  # Each value stays here until the next read, perhaps in a later step.
        self.scores: dict[str, float] | None = None
        self.tokens = 0
        self.is_last = self.is_timed_out = self.is_stopping = False

        # The steps since the device was last read:
        self.unread: list[UnreadStep] = []
        self.unread_tokens = 0
        self.unread_flops = 0.0
        self.began = 0.0

    def state_dict(self) -> dict[str, Any]:
        return vars(self.progress) | {"wall_clock": self.progress.wall_clock + time.monotonic() - self.run.started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state).without_scores() if self.run.is_branch else Progress(**state)

    def open(self) -> None:
        """Start writing to the run's folder, from the step that the run has reached."""
        run, progress, writes = self.run, self.progress, self.engine.is_main
        run.open(progress.step)
        tracker = Tracker(run.path, self.config, progress.logged_step, self.plan.steps, writes)
        self.tracker = run.cleanup.enter_context(tracker)
        self.next_plot = 0 if writes and self.config.log.plot else math.inf  # the earliest time to redraw the plots
        self.write_records = self.objective.open_records(tracker) if writes else None
        if self.config.train.profile and writes:
            from flatlm.monitoring.diagnostics import profile

            profiler = profile(self.config.train, progress.step, self.plan.steps, self.engine.device, run.path)
            self.profiler = run.cleanup.enter_context(profiler)

    # The methods that train.py calls, in order

    def needs_initial_scores(self) -> bool:
        return self.progress.step == 0

    def add_initial_scores(self, scores: dict[str, float]) -> None:
        self.progress.initial = {name: value for name, value in scores.items() if not name.startswith("scalar/")}
        if self.progress.initial:
            say("before training  " + "  ".join(f"{name} {value:.4f}" for name, value in self.progress.initial.items()))

    def remaining_steps(self) -> range:
        first = self.progress.logged_step + 1
        self.status = self.reason_to_end() if self.progress.unlogged is None else None
        last = self.plan.steps * (MAX_OVERRUN if self.plan.token_budget else 1)
        return range(first, first if self.status else last + 1)

    def begin_step(self, step: int) -> bool:
        """Begin a step. Return False if its update was made before a resume, so only validation and logging remain."""
        if not self.unread:
            self.began = time.perf_counter()
        self.pairs.clear()
        self.tokens = self.flops.total = 0
        if self.layer_stats:
            self.layer_stats.begin_step(step, is_logged=self.writes_line(step))
        if self.on_step_begin:
            self.on_step_begin()
        return step > self.progress.step

    def scheduled_step(self, step: int) -> int:
        """Return the step of the learning-rate schedule to use.

        Under a token budget, this is the step at which the plan expected to reach the tokens trained so far. So the
        schedule ends with the budget, even if the objective trains on more or fewer tokens per step than planned.
        """
        if not self.plan.token_budget:
            self.progress.lead = 0  # A branch may have inherited another value from its parent.
        elif step > self.progress.step:
            data = self.loader.data
            expected = 1 + round(data.batches.steps_for(self.progress.tokens / data.tokens_per_row))
            self.progress.lead = min(expected, self.plan.steps) - step
        return step + self.progress.lead

    def count_tokens(self, tokens: float) -> None:
        self.tokens += int(tokens)

    def say_skipped(self, step: int, is_empty: bool) -> None:
        if is_empty:
            warn(f"step {step} skipped: its batch has nothing to train on")
        else:
            say(f"step {step} skipped: it is listed in data.skip_steps")

    def add(self, *metrics: Metrics, **numbers: Any) -> None:
        """Log numbers, lists or tensors without reading the device.

        For a keyword, the next log line shows the main process's latest value. Each (sum, count) pair in `metrics` is
        summed over the step's micro-batches and all ranks, and logged as a mean.
        """
        for name, value in (item for named in metrics for item in named.items()):
            if isinstance(value, tuple | list):
                self.pairs[name].append((value[0], value[1]))
            else:
                numbers[name] = value
        for name, value in numbers.items():
            if isinstance(value, tuple | list):
                self.add(**{f"{name}.{index}": part for index, part in enumerate(value)})
            elif isinstance(value, Tensor):
                self.numbers[name] = whole(value.detach()).clone()  # It may be a weight, which the update changes.
            elif isinstance(value, int | float | np.number | np.ndarray):
                self.numbers[name] = value
            else:
                raise UserError(f"log.add got a {type(value).__name__} as {name}. It takes numbers and tensors")

    def end_step(self, step: int) -> None:
        """Record a step after its update. This reads the device only if something is due."""
        progress, train, engine = self.progress, self.config.train, self.engine
        if step > progress.step:
            if self.layer_stats and self.config.log.layers:
                self.layer_stats.end_step()
            norm = self.numbers.pop("grad_norm", None)
            self.unread.append(
                UnreadStep(step, engine.is_in_step, self.pairs.pop("loss", []), norm, engine.loss_scale())
            )
            self.unread_tokens += self.tokens
            if engine.is_in_step:
                self.step_flops = self.flops.total or self.step_flops
                self.unread_flops += self.step_flops
            engine.is_in_step = False
            progress.step, progress.tokens, progress.unlogged = step, progress.tokens + self.tokens, {}
        if self.on_step_end:
            self.on_step_end()
        if self.profiler:
            self.profiler.step()

        is_timed_out = time.monotonic() - self.run.started > 60 * (train.max_minutes or math.inf)
        # If one rank gets a signal or runs out of time, all must stop, or the rest would wait for it forever.
        is_signalled, self.is_timed_out = map(bool, engine.all_reduce([bool(self.run.signals), is_timed_out]))
        self.is_stopping = is_signalled or step == train.stop_after_step
        saves = self.falls_on(step, "checkpoint") or step in self.config.checkpoint.milestones
        is_due = (
            self.is_stopping or self.is_timed_out or saves or self.writes_line(step) or self.falls_on(step, "sample")
        )
        if (
            is_due
            or self.has_spent_budget()
            or self.steps_to_warm_up
            or train.overfit
            or len(self.unread) >= MAX_UNREAD_STEPS
        ):
            self.read(engine.gather)
        self.is_last = self.is_timed_out or bool(self.reason_to_end())

    def is_due(self, kind: str) -> bool:
        """Tell whether this step should run `kind`, which is "eval" or "sample"."""
        is_off = kind == "sample" and self.config.log.sample_interval == 0
        return not is_off and (self.is_last or self.falls_on(self.progress.step, kind))

    def add_scores(self, scores: dict[str, float]) -> None:
        self.scores = scores

    def add_sample(self, text: str) -> None:
        self.tracker.sample(self.progress.step, text)

    def write(self) -> None:
        """Write a line of metrics if one is due, and set `status` if the run ends here."""
        progress, step, scores = self.progress, self.progress.step, self.scores or {}
        self.scores = None
        if self.is_last or scores or self.falls_on(step, "log"):
            self.read(self.engine.gather)  # This picks up what was added after `end_step`.
            with progress.unchanged_on_error():
                self.record_validation(scores)
                numbers = progress.peaks | (progress.unlogged or {}) | scores | self.loader.metrics()
                self.tracker.log({"step": step} | numbers)
                if self.write_records:
                    self.write_records(step)
                progress.peaks = {}
            if scores and not self.is_last and (began := time.monotonic()) > self.next_plot:
                plots.try_to_plot(self.run.path)
                self.next_plot = began + (time.monotonic() - began) / PLOTTING_SHARE
        progress.unlogged = None
        self.tracker.bar.update()
        self.status = self.reason_to_end() or (
            "out of time" if self.is_timed_out else "interrupted" if self.is_stopping else None
        )

    def checkpoints_due(self) -> list[str]:
        """Return the names under which this step is to be saved."""
        progress, step = self.progress, self.progress.step
        is_good = not progress.failures_in_a_row  # A diverging run must not replace its good checkpoints.
        is_numbered = self.status or (is_good and self.falls_on(step, "checkpoint"))
        return self.checkpoint_names(bool(is_numbered or step in self.config.checkpoint.milestones))

    def finish(self) -> dict[str, Any]:
        """Write summary.json and the plots, and return the summary."""

        return summary.finish(
            self.run, self.plan, self.progress, self.status or "stopped early", self.objective, self.tracker.last_sample
        )

    # What is due

    def falls_on(self, step: int, kind: str) -> bool:
        interval = self.plan.intervals[kind]  # An interval in epochs may be a fractional number of steps.
        return interval > 0 and int(step / interval + 1e-9) > int((step - 1) / interval + 1e-9)

    def writes_line(self, step: int) -> bool:
        return step == self.plan.steps or self.falls_on(step, "log") or self.falls_on(step, "eval")

    def has_spent_budget(self) -> bool:
        tokens = self.plan.token_budget
        return self.progress.tokens >= tokens if tokens else self.progress.step >= self.plan.steps

    def reason_to_end(self) -> str | None:
        progress, config = self.progress, self.config
        if config.eval.patience and progress.validations_without_gain >= config.eval.patience:
            return "stopped early"
        if config.train.overfit and progress.first_loss is not None and progress.last_loss is not None:
            if self.objective.overfitted(progress.first_loss, progress.last_loss):
                return "overfitted"
        return "finished" if self.has_spent_budget() else None

    def checkpoint_names(self, is_numbered: bool) -> list[str]:
        step = self.progress.step
        best = [checkpoint.BEST] if self.progress.best_step == step else []
        return [*best, checkpoint.name_of(step)] if is_numbered else best

    def record_validation(self, scores: dict[str, float]) -> None:
        """Update the best validation score, and the patience counter of early stopping."""
        name, higher_is_better = self.objective.score, self.objective.higher_is_better
        if name in scores:
            measured = {key: value for key, value in scores.items() if not key.startswith("scalar/")}
            self.progress.record_scores(measured, name, higher_is_better)
            if self.falls_on(self.progress.step, "eval"):  # An unscheduled validation must not affect early stopping.
                self.progress.spend_patience(scores[name], higher_is_better, self.config.eval.min_delta)

    # Reading the device

    def read(self, gather: Callable[[Any], list[Any]]) -> None:
        """Wait for the device, and update `progress`. The current step's metrics go to `progress.unlogged`."""
        progress = self.progress
        pairs, unread, numbers = to_host((self.pairs, self.unread, self.numbers))
        pairs |= {f"loss of {past.step}": past.losses for past in unread} | {"step flops": [(self.unread_flops, 1)]}
        mine = {name: tuple(map(sum, zip(*parts, strict=True))) for name, parts in pairs.items() if parts}
        means = {name: total / count for name, (total, count) in functools.reduce(add, gather(mine)).items() if count}
        self.pairs.clear()
        self.numbers, self.unread = {}, []

        progress.peaks = progress.peaks | columns(numbers)
        progress.flops += means.pop("step flops") * self.engine.world / self.config.train.tensor_parallel
        progress.flop_tokens += self.unread_tokens
        self.unread_flops = 0.0
        if unread:
            seconds = time.perf_counter() - self.began
            means |= progress.record_time(self.unread_tokens, seconds, is_warm=not self.steps_to_warm_up)
            means |= self.plan.mfu(means["tokens_per_sec"])
            self.unread_tokens, self.steps_to_warm_up = 0, max(0, self.steps_to_warm_up - len(unread))
        for past in unread:
            loss, norm = means.pop(f"loss of {past.step}", None), past.grad_norm
            size = 0 * (loss or 0) if norm is None else norm  # Without a norm, this is NaN if the loss is not finite.
            self.check_step(past.step, loss, size if past.was_taken else None, past.loss_scale)
            if past.step == progress.step:
                means |= {name: value for name, value in (("loss", loss), ("grad_norm", norm)) if value is not None}
        if progress.unlogged is not None:
            progress.unlogged = progress.unlogged | {k: v for k, v in means.items() if not np.ndim(v)}
            progress.unlogged |= columns({k: v for k, v in means.items() if np.ndim(v)})

    def check_step(self, step: int, loss: float | None, norm: float | None, loss_scale: float) -> None:
        """Warn about a gradient spike or a skipped step, and raise DivergedError if too many steps were not finite."""
        progress = self.progress
        progress.record_loss(step, loss)
        if norm is None:
            progress.skipped += 1
        elif math.isfinite(norm):
            if step > 10 and norm > self.config.log.spike_factor * progress.mean_grad_norm > 0:
                config = shlex.quote(str(self.run.path / "config.yaml"))
                warn(
                    f"step {step}: gradient norm {norm:.3g}, after a recent mean of {progress.mean_grad_norm:.3g}. "
                    f"To see its documents: {invocation('data')} --config {config} --step {step}"
                )
            progress.record_update(step, norm)
        elif loss_scale > 1:  # Overflow is normal while fp16 searches for its loss scale.
            progress.skipped += 1
            say(f"step {step} skipped: fp16 overflowed, and the loss scale is now {loss_scale:g}")
        else:
            progress.record_failure()
            warn(f"step {step} skipped: the loss or its gradient is not finite. {DIVERGENCE_ADVICE}")
            allowed = self.config.train.max_skipped_steps
            if progress.failures_in_a_row >= allowed:
                raise DivergedError(
                    f"the loss or gradient was not finite for {progress.failures_in_a_row} steps in a row", step
                )
            if progress.failures >= allowed and progress.recent_failure_rate > 0.5:
                raise DivergedError(
                    f"the loss or gradient was not finite in most recent steps ({progress.failures} in all)", step
                )
