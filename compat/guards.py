from collections.abc import Callable
from contextlib import AbstractContextManager

import train
from _moved import moved
from flatlm.training import guards, probe
from flatlm.training.profiling import profile
from run import Run

moved(__name__, "flatlm.training.guards")


def stop_signals(run: Run) -> AbstractContextManager[list[float]]:
    return guards.catching_signals(run.home.path, run.engine.is_main, run.loader.stop_retrying)


def saving_if_data_stops(run: Run) -> AbstractContextManager[None]:
    return train.guarded(run)


def gradient_norms(run: Run) -> dict[str, float]:
    return probe.norms_by_parameter(run.engine, run.progress.step)


def review_gradient(run: Run, norm: float) -> None:
    guards.review_step(norm, run.engine.loss_scale(), run.progress, run.config, run.home.path)


def profiling(run: Run) -> AbstractContextManager[Callable[[], None]]:
    return profile(run.config.train, run.progress.step, run.plan.steps, run.engine, run.home.path)
