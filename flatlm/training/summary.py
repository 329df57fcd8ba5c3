"""Tracks a run's progress and scores, and at its end writes them to summary.json and prints the result."""

import contextlib
import dataclasses
import json
import math
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config import Config
from flatlm.common import hardware, named
from flatlm.common.console import invocation, say, warn
from flatlm.common.errors import RunError
from flatlm.common.files import without_nan, write_text
from flatlm.dataset.documents import encoder_class
from flatlm.models.building import is_causal
from flatlm.monitoring import plots
from flatlm.setup.plan import Plan
from flatlm.tokenizer import Tokenizer
from flatlm.training.run_folder import RunFolder
from loss import Objective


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


def finish(
    run: RunFolder, plan: Plan, progress: Progress, status: str, objective: Objective, sample: str
) -> dict[str, Any]:
    """Write summary.json and the plots, and return the summary. Raise an error if the run trained almost nothing."""
    has_learned = progress.skipped < progress.step and 2 * progress.failures <= progress.step
    if failed := not has_learned and status not in ("interrupted", "out of time"):
        status = "skipped every step" if progress.skipped >= progress.step else "skipped most steps"
    speed = (progress.steady_tokens or progress.tokens) / (progress.steady_seconds or progress.seconds)
    summary = plan.environment | {
        "status": status,
        "folder": str(run.path),
        "git_commit": run.commit,
        "tokenizer": objective.tokenizer.identity,
        "causal": is_causal(run.config.model),
        "parameters": sum(plan.parameters.values()),
        "active_parameters": sum(plan.parameters.values()) - plan.idle_parameters,
        "non_embedding_parameters": plan.non_embedding_parameters,
        "steps": progress.step,
        "skipped_steps": progress.skipped,
        "tokens": progress.tokens,
        "first_loss": progress.first_loss,
        "final_loss": progress.last_loss,
        "best_step": progress.best_step,
        "final_val_loss": None,
        "best_val_loss": None,
        **{f"initial_{name}": value for name, value in progress.initial.items()},
        **{f"final_{name}": value for name, value in progress.latest.items()},
        **{f"best_{name}": value for name, value in progress.best.items()},
        "wall_clock_sec": progress.wall_clock + time.monotonic() - run.started,
        "tokens_per_sec": speed,
        **plan.mfu(speed),
        "flops_per_token": progress.flops / progress.flop_tokens if progress.flop_tokens else plan.flops_per_token,
        "peak_memory_mb": max(run.engine.gather(hardware.peak_memory_mb(run.engine.device))),
        "planned_memory_mb": plan.memory.total / 2**20,
        "data": plan.statistics,
    }
    if run.engine.is_main:
        write_text(run.path / "summary.json", json.dumps(without_nan(summary), indent=2))
        if run.config.log.plot:
            plots.try_to_plot(run.path)
    if failed:
        run.engine.raise_if_peer_failed()  # A launcher kills the main process as soon as another exits.
        raise RunError(f"the run {status}, so its model has not been trained. {run.path}/train.log says why")
    say(final_message(summary, run.config, objective.score, sample, objective.tokenizer))
    return summary


def final_message(summary: dict[str, Any], config: Config, score: str, sample: str, tokenizer: Tokenizer) -> str:
    folder = Path(summary["folder"])
    outcome = f"{summary['status']} at step {summary['steps']}, after {summary['wall_clock_sec']:.0f} s"
    if summary["status"] == "interrupted":
        command = f"{invocation('train')} --config {shlex.quote(str(folder / 'config.yaml'))} --resume"
        return f"{outcome}. Saved: repeat the command with --resume to continue {folder}, or run\n{command}"
    if (best := summary.get(f"best_{score}")) is not None:
        outcome += f"; best {score} {best:.4f}, at step {summary['best_step']}"
    if (initial := summary.get(f"initial_{score}")) is not None:
        outcome += f"; before training, {initial:.4f}"
    first_word = re.search(r"\w{1,12}", sample)  # The tokenizer is sure to encode a word of the sample.
    word = first_word[0] if first_word else ""
    next_command = encoder_class(config).next_command(config, tokenizer, shlex.quote(str(folder)), word)
    if not all(map(named.is_trusted, config.model.layer_names)):
        next_command += " --trust-code"
    lines = [
        sample and f"--- sample ---\n{sample}\n--------------",
        outcome,
        "This was a short demo, not the real run." if config.is_demo else "",
        f"plot: {folder / 'loss.png'}" if config.log.plot and (folder / "loss.png").exists() else "",
        f"next: {next_command}",
    ]
    return "\n".join(filter(None, lines))
