"""Turns train.minutes into train.max_steps, by timing a trial run that writes nothing and is then thrown away.

The real run then has a budget in steps from the start, so its whole schedule is known and it can be reproduced exactly.
"""

import gc
import math
import time
from collections.abc import Callable
from typing import Any

from config import Config
from config_io import updated
from flatlm.common.console import say, silence
from flatlm.dataset.mixture import mean_batch_size
from flatlm.setup.plan import PROVISIONAL_STEPS
from flatlm.training.log import Log

UNTIMED_STEPS = 3  # The first steps compile, allocate memory and capture a CUDA graph.


def trial_seconds(minutes: float) -> float:
    return min(max(6 * minutes, 2), 30)


class TrialLog(Log):
    """Keeps the loop running until the steps have been timed. Nothing is validated, written or saved."""

    steps_to_warm_up = UNTIMED_STEPS
    warm_since = math.inf

    def open(self) -> None:
        self.first_step = self.progress.step

    def needs_initial_scores(self) -> bool:
        return False

    def remaining_steps(self) -> range:
        return range(self.first_step + 1, self.first_step + 1 + PROVISIONAL_STEPS)

    def is_due(self, kind: str) -> bool:
        return False

    def write(self) -> None:
        if not self.steps_to_warm_up:
            self.warm_since = min(self.warm_since, time.perf_counter())
        if self.engine.any_rank(time.perf_counter() - self.warm_since > trial_seconds(self.config.train.minutes or 0)):
            self.status = "timed"

    def checkpoints_due(self) -> list[str]:
        return []

    def finish(self) -> dict[str, Any]:
        self.read(self.engine.gather)  # This waits for the device to finish.
        steps = max(1, self.progress.step - self.first_step - UNTIMED_STEPS)
        pace = self.engine.broadcast((time.perf_counter() - self.warm_since) / steps)
        return {"first_step": self.first_step, "seconds_per_step": pace, "compile": self.plan.compile}


def in_steps(config: Config, minutes: float, train: Callable[[Config, type[Log]], dict[str, Any]]) -> Config:
    """Time a trial run, and return the config with the train.max_steps that take this many minutes."""
    say(f"timing the steps for {trial_seconds(minutes):g} s, to fit {minutes:g} minutes")
    trial = updated(config, {"log.trackers": [], "schedule.short_steps": 0, "train.max_skipped_steps": 2**30})
    if isinstance(config.train.batch_size, list):  # The trial times an average step of these stages.
        trial.train.batch_size = round(mean_batch_size(config.train))
    with silence():
        timed = train(trial, TrialLog)
    gc.collect()  # Free the trial's model before the real run builds its own.
    steps = timed["first_step"] + max(1, round(60 * minutes / timed["seconds_per_step"]))
    config = updated(config, {"train.max_steps": steps, "train.compile": timed["compile"]})
    config.minutes = minutes
    return config
