"""loss.png, while a run trains and after it has crashed."""

import math

import numpy as np
import pytest
from helpers import small
from matplotlib.image import imread

from flatlm.monitoring import plots
from flatlm.monitoring.metrics import read_metrics
from flatlm.training import log, validation
from train import train


def test_the_smoothed_loss_follows_the_curve_and_passes_over_a_nan():
    curve = 2 + 8 / np.arange(1, 401)
    noisy = curve + np.random.default_rng(0).normal(0, 0.1, 400)
    noisy[200] = math.nan
    errors = np.array(plots.smoothed(list(noisy))) - curve
    assert np.flatnonzero(np.isnan(errors)).tolist() == [200]
    assert np.nanmax(abs(errors)) < 0.25 and np.nanstd(errors[50:]) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("share, steps", [(1e9, [2, 4, 6]), (1e-9, [2, 6])])
def test_the_plot_is_redrawn_after_each_validation_that_its_share_of_the_time_allows(share, steps, monkeypatch):
    drawn, plot = [], plots.plot
    monkeypatch.setattr(log, "PLOTTING_SHARE", share)
    monkeypatch.setattr(plots, "plot", lambda run: [plot(run), drawn.append(read_metrics(run)[-1]["step"])])
    train(small("log.plot=true", "train.max_steps=6", "eval.interval=2"), "a")
    assert drawn == steps and imread("runs/a/loss.png").std() > 0


@pytest.mark.slow
def test_a_run_that_fails_just_after_a_validation_has_a_plot(monkeypatch):
    monkeypatch.setattr(validation, "sample", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(small("log.plot=true", "eval.interval=2", "log.sample_interval=3"), "a")
    assert imread("runs/a/loss.png").std() > 0
