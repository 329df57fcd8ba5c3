"""Stages of the batch size, budgets in tokens, and the dial that derives settings from a reference run."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, column, open_data, python, rows_of, small
from hypothesis import given
from hypothesis import strategies as st

from config import TrainConfig
from config_io import load_config
from flatlm.common.errors import UserError
from flatlm.dataset.mixture import BatchSchedule
from flatlm.setup import dial
from loss import NextToken
from train import train

STAGES = "train.batch_size=[[0, 2], [0.5, 8]]"


def batch_sizes(run):
    return (np.diff(column(run, "tokens"), prepend=0) / 32).tolist()


@given(st.lists(st.integers(1, 99), unique=True, max_size=3), st.integers(1, 60), st.data())
def test_the_rows_of_a_schedule_are_the_sum_of_its_batches(percents, steps, draw):
    stages = [[percent / 100, draw.draw(st.integers(1, 9))] for percent in [0, *sorted(percents)]]
    schedule = BatchSchedule(TrainConfig(batch_size=stages), steps)
    sizes = [[size for share, size in stages if round(share * steps) <= done][-1] for done in range(steps)]
    assert [schedule.size(step + 1) for step in range(steps)] == sizes
    for step, rows in enumerate(itertools.accumulate(sizes), 1):
        assert (schedule.rows_in(step), schedule.steps_for(rows)) == (rows, step)


@pytest.mark.parametrize(
    "budget, sizes", [("train.max_steps=6", [2, 2, 2, 8, 8, 8]), ("train.max_tokens=1024", [2] * 8 + [8] * 2)]
)
def test_a_stage_begins_at_its_share_of_the_budget_and_no_row_moves(budget, sizes, monkeypatch):
    seen, prepare = [], NextToken.prepare

    def noting(self, loader, step):
        batches, metrics = prepare(self, loader, step)
        seen.extend(example.ids.tolist() for batch in batches for example in batch.examples)
        return batches, metrics

    monkeypatch.setattr(NextToken, "prepare", noting)
    assert train(small(STAGES, budget), "run")["tokens"] == 32 * sum(sizes)
    assert batch_sizes("runs/run") == sizes
    assert seen == rows_of(open_data()[0], sum(sizes))


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_with_stages_resumes_exactly(stop):
    train(small(STAGES, "train.max_steps=6"), "whole")
    train(small(STAGES, "train.max_steps=6", f"train.stop_after_step={stop}"), "parts")
    train(small(STAGES, "train.max_steps=6"), "parts", resume=True)
    assert_same_run("runs/whole", "runs/parts")


def test_a_cooldown_keeps_the_batch_size_that_its_parent_had_reached():
    train(small(STAGES, "train.max_steps=20", "train.stop_after_step=4"), "parent")
    train(
        load_config(None, ["schedule.cooldown=2"], branch="runs/parent/checkpoint-0000004"),
        "cooled",
        branch="runs/parent",
    )
    assert column("runs/cooled", "tokens") == [32 * 10, 32 * 12]


@pytest.mark.slow
def test_a_run_with_stages_resumes_on_another_number_of_processes():
    stages = ["train.batch_size=[[0, 1], [0.5, 5]]", "train.max_steps=6", "eval.interval=0"]
    train(small(*stages), "whole")
    train(small(*stages, "train.stop_after_step=2"), "parts")
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "flatlm", "train"]
    python(*launch, "--config", "runs/parts/config.yaml", "--resume")
    assert batch_sizes("runs/parts") == [1, 1, 1, 5, 5, 5]
    assert column("runs/parts", "loss") == pytest.approx(column("runs/whole", "loss"), abs=1e-4)


@pytest.mark.parametrize("value", ["0", "[]", "[4, 16]", "[[0.1, 4]]", "[[0, 4], [1, 8]]", "[[0, 2.5]]", "[[0, 0]]"])
def test_stages_that_make_no_sense_are_refused(value):
    with pytest.raises(UserError, match=r"train\.batch_size"):
        small(f"train.batch_size={value}")


@pytest.mark.parametrize("rows, steps", [(8, 4), (4, 8), (2, 16)])
def test_a_token_budget_and_its_schedule_follow_the_tokens_that_were_trained(rows, steps, monkeypatch):
    def prepare(self, loader, step):  # The plan expects 4 rows of 32 tokens in a step.
        examples = [example for batch in next(loader) + next(loader) for example in batch.examples]
        return self.splitter.split(examples[:rows], rows), {}

    monkeypatch.setattr(NextToken, "prepare", prepare)
    settings = ["train.max_tokens=1024", "schedule.name=wsd", "schedule.stable_ratio=0", "schedule.warmup_steps=0"]
    summary = train(small(*settings, "optim.lr=0.01"), "run")
    assert (summary["status"], summary["steps"], summary["tokens"]) == ("finished", steps, 1024)
    assert column("runs/run", "lr") == pytest.approx([0.01 * (1 - done / steps) for done in range(steps)], abs=0.0007)
    train(small(*settings, "optim.lr=0.01", f"train.stop_after_step={steps - 1}"), "parts")
    train(small(*settings, "optim.lr=0.01"), "parts", resume=True)
    assert_same_run("runs/run", "runs/parts")


def test_a_skipped_batch_does_not_count_against_a_token_budget():
    summary = train(small("train.max_tokens=512", "data.skip_steps=[2]"))
    assert (summary["steps"], summary["tokens"]) == (5, 512)


def derived(*settings):
    return dial.derived_settings(load_config("configs/depth.yaml", ["model.vocab_size=32768", *settings]))


def test_the_dial_gives_nanochats_settings():
    at_12, at_24 = derived(), derived("model.depth=24")
    assert at_12["train.batch_size"] * 2048 == 2**19
    assert (at_12["optim.matrix_lr"], at_12["optim.head_lr"], at_12["optim.matrix_weight_decay"]) == (0.02, 0.008, 0.28)
    longer = (12 * 24 * 1536**2 + 32768 * 1536) / 110_100_480
    assert at_24["train.batch_size"] * 2048 == 2**20
    assert at_24["optim.matrix_lr"] == pytest.approx(0.02 * math.sqrt(2), rel=1e-3)
    assert at_24["optim.matrix_weight_decay"] == pytest.approx(0.28 * math.sqrt(2) / longer, rel=1e-3)
    assert derived("train.tokens_per_parameter=80")["train.batch_size"] * 2048 == 2**20  # training longer counts too


@pytest.mark.parametrize("order", [1, -1])
def test_a_value_that_the_user_sets_wins_over_the_dial(order):
    values = derived(*["train.batch_size=16", "optim.head_lr=0.1", "model.depth=12"][::order])
    assert not values.keys() & {"train.batch_size", "optim.head_lr"}
    assert values["optim.matrix_lr"] == 0.02 / 4  # It follows the batch size that is really used.


def test_the_plan_prints_what_was_derived_and_a_resume_or_a_cooldown_keeps_it(capsys):
    Path("mine.yaml").write_text(
        "{dial: {optim: {lr: 0.01}, tokens: 4096, batch_tokens: 512}, train: {max_tokens: 1024},"
        " data: {path: 'builtin:arithmetic', seq_len: 32}, model: {n_layers: 1, d_model: 16}, eval: {max_batches: 1},"
        " schedule: {name: constant, warmup_steps: 0}, log: {sample_interval: 0, plot: false}}"
    )
    train(load_config("mine.yaml", ["train.stop_after_step=2"]), "run")
    assert "train.batch_size=8, optim.lr=0.007071" in capsys.readouterr().out
    train(load_config("mine.yaml", ["schedule.cooldown=2"]), "cooled", branch="runs/run")
    train(load_config("mine.yaml"), "run", resume=True)
    assert batch_sizes("runs/run") == [8] * 4 and column("runs/run", "lr") == [0.007071] * 4
    assert column("runs/cooled", "lr") == pytest.approx([0.007071, 0.007071 / 2])
