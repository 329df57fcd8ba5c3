"""Tracks a run's progress and its scores."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from flatlm.common.console import warn


@dataclasses.dataclass
class Progress:
    """Holds the counters and scores that a resume restores. Tensors and the data position are saved elsewhere."""

    step: int = 0
    tokens: int = 0
    lead: int = 0  # Under a token budget, the learning-rate schedule is this many steps ahead of `step`.
    flops: float = 0.0  # as counted in the forward passes, while training on `flop_tokens` tokens
    flop_tokens: int = 0  # A branch counts only its own steps, since its model.args may differ.
    seconds: float = 0.0  # spent in training steps
    steady_tokens: int = 0  # This and the next field leave out each launch's first step, which compiles and allocates.
    steady_seconds: float = 0.0
    wall_clock: float = 0.0  # seconds taken by earlier launches
    skipped: int = 0  # steps that changed no weight, for whatever reason
    failures: int = 0  # skipped steps whose loss or gradient was not finite
    failures_in_a_row: int = 0
    recent_failure_rate: float = 0.0  # This and the next field are moving averages.
    mean_grad_norm: float = 0.0
    first_loss: float | None = None
    last_loss: float | None = None
    # `peaks` holds the maxima and the latest logged values since the last log line.
    peaks: dict[str, float] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best: dict[str, float] = dataclasses.field(default_factory=dict)  # validation metrics at the best step
    latest: dict[str, float] = dataclasses.field(default_factory=dict)
    to_beat: float | None = None  # the score that resets the patience
    validations_without_gain: int = 0
    initial: dict[str, float] = dataclasses.field(default_factory=dict)  # the scores of model.init_from
    was_worse: bool = False  # True once the run has warned that it is much worse than `initial`
    unlogged: dict[str, float] | None = None  # the last step's metrics, until it has been validated and logged

    @property
    def logged_step(self) -> int:
        return self.step - (self.unlogged is not None)

    @contextlib.contextmanager
    def unchanged_on_error(self) -> Iterator[None]:
        """Restore the fields if the block raises, so that a resume can repeat it. The block must not mutate a field."""
        before = dict(vars(self))
        try:
            yield
        except Exception:
            vars(self).update(before)
            raise

    def record_time(self, tokens: int, seconds: float, is_warm: bool) -> dict[str, float]:
        """Record the tokens and seconds of some finished steps, and return the throughput metrics."""
        self.seconds += seconds
        if is_warm:
            self.steady_tokens += tokens
            self.steady_seconds += seconds
        return {"tokens": self.tokens, "tokens_per_sec": tokens / seconds, "train_sec": self.seconds}

    def record_peak(self, name: str, step: int, value: float) -> None:
        if math.isfinite(value) and value > self.peaks.get(f"max_{name}", -math.inf):
            self.peaks = self.peaks | {f"max_{name}": value, f"max_{name}_step": step}

    def record_loss(self, step: int, loss: float | None) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.last_loss = loss
        if loss is not None:
            self.record_peak("loss", step, loss)
            start = max(self.initial.get("val_loss", math.inf), self.first_loss or 0)
            # One batch's loss is noisy, so the margin is wide.
            self.warn_if_worse(step, "loss", start, loss, margin=1.0)

    def record_update(self, step: int, norm: float) -> None:
        self.record_peak("grad_norm", step, norm)
        self.mean_grad_norm += max(0.05, 1 / step) * (norm - self.mean_grad_norm)
        self.recent_failure_rate *= 0.95
        self.failures_in_a_row = 0

    def record_failure(self) -> None:
        self.skipped += 1
        self.failures += 1
        self.failures_in_a_row += 1
        self.recent_failure_rate += 0.05 * (1 - self.recent_failure_rate)

    def warn_if_worse(self, step: int, name: str, start: float, now: float, margin: float) -> None:
        """Warn, once per run, if training has made the model much worse than model.init_from."""
        if not self.was_worse and now - start > margin * max(abs(start), 1):
            warn(f"step {step}: {name} is {now:.3f}, much worse than the starting {start:.3f}. Lower optim.lr")
            self.was_worse = True

    def record_scores(self, scores: dict[str, float], name: str, higher_is_better: bool) -> None:
        sign = 1 if higher_is_better else -1
        self.latest = scores
        if sign * scores[name] > sign * self.best.get(name, -sign * math.inf):
            self.best = scores
            self.best_step = self.step
        if "val_loss" in self.initial.keys() & scores.keys():
            self.warn_if_worse(self.step, "val_loss", self.initial["val_loss"], scores["val_loss"], margin=0.1)

    def spend_patience(self, score: float, higher_is_better: bool, min_delta: float) -> None:
        sign = 1 if higher_is_better else -1
        if self.to_beat is None or sign * (score - self.to_beat) > min_delta:
            self.to_beat = score
            self.validations_without_gain = 0
        else:
            self.validations_without_gain += 1

    def without_scores(self) -> "Progress":
        """Return a copy for a branch, which starts its own validation scores and FLOP count."""
        blank = Progress()
        names = ("best", "latest", "best_step", "to_beat", "validations_without_gain", "unlogged", "peaks")
        return dataclasses.replace(self, flops=0.0, flop_tokens=0, **{name: getattr(blank, name) for name in names})
