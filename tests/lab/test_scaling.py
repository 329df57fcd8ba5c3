"""model.depth, muP, ladders, and the scaling law with its back-test."""

import contextlib
import csv
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SHORT, SMALL, jsonl, last_tensors, python, random_model, sentences, shared, small
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

import flatlm
import scale
from config import ModelConfig, OptimConfig
from config_io import load_config, updated
from flatlm.checks import coordinate_check
from flatlm.common.errors import UserError
from flatlm.lab import laws
from flatlm.lab.laws import Fit, Law, fit_law, gains
from flatlm.lab.points import Point, parse_count, read_points
from optim import groups_of
from train import train

PLANTED = Law(1.7, 400.0, 410.0, 0.34, 0.28)
GRID = [(n, d) for n in (1e6, 4e6, 16e6, 64e6) for d in (1e8, 4e8, 16e8, 64e8)]


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["scale.py", *map(str, arguments)])
    monkeypatch.setattr(laws, "DRAWS", 4)
    if arguments[0] == "fit":
        monkeypatch.setattr(scale, "save", lambda *_: None)  # drawing takes longer than fitting
    scale.main()
    return "".join(capsys.readouterr())


def write_points(rows, header="parameters,tokens,loss"):
    Path("runs.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return "runs.csv"


def test_the_dial_sets_the_shape_and_the_budget_and_a_later_key_wins():
    model = load_config("configs/25m.yaml", ["model.depth=12"]).model
    assert (model.n_layers, model.d_model, model.n_heads, model.parameters) == (12, 768, 12, None)
    assert load_config(None, ["model.depth=4", "model.n_heads=2"]).model.n_heads == 2
    config = load_config(None, ["model.n_kv_heads=2"])
    for depth, heads in ((3, 4), (5, 6), (8, 8)):
        config.model.depth = depth
        config = updated(config)
        assert (config.model.n_heads, config.model.kv_heads, config.model.d_head) == (heads, heads // 2, 64)
    tree = {"model": {"depth": 2, "width_per_layer": 16}, "train": {"tokens_per_parameter": 20}}
    plan = flatlm.train(tree, dry_run=True)
    assert plan["non_embedding_parameters"] == 2 * 12 * 32**2 + 257 * 32
    assert plan["steps"] == math.ceil(20 * plan["non_embedding_parameters"] / (16 * 128))


@pytest.mark.parametrize(
    ("switches", "slower"), [({}, 4), ({"name": "muon"}, 2), ({"name": "muon", "muon_scale": "original"}, 1)]
)
def test_rates_are_carried_as_the_table_says_and_each_role_has_its_own(switches, slower):
    model = random_model(base_width=8, base_layers=1)
    config = OptimConfig(lr=0.01, embedding_lr=0.2, head_lr=0.03, vector_lr=0.004, **switches)
    group = {p: group for group in groups_of(model, config) for p in group["params"]}
    matrices = group[model.blocks[0].mlp.up.weight]
    assert (matrices["lr"], matrices["eps"]) == pytest.approx((0.01 / slower, 1e-8 / 8))
    assert matrices["lr"] * matrices["weight_decay"] == pytest.approx(0.01 * 0.1)
    assert [group[layer.weight]["lr"] for layer in (model.embedding, model.head, model.norm)] == [0.2, 0.03, 0.004]


def test_at_its_base_a_model_trains_as_without_one():
    train(small(), "plain")
    train(small("model.base_width=32", "model.base_layers=2"), "based")
    torch.testing.assert_close(last_tensors("runs/plain"), last_tensors("runs/based"), rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_layers_move_alike_at_any_width_only_with_transfer(name, monkeypatch):
    monkeypatch.setattr(coordinate_check, "SEEDS", 2)

    def steepest(**base):
        shape = ModelConfig(vocab_size=257, max_positions=64, **base)
        return max(map(abs, coordinate_check.slopes(shape, OptimConfig(name=name), "width").values()))

    assert steepest(base_width=64) <= 0.15 < steepest()


@pytest.mark.parametrize(
    "switches",
    [
        "model.tie_embeddings=true",
        "model.norm=layernorm model.positions=learned model.qk_norm=false model.activation=gelu model.bias=true",
    ],
)
def test_the_multipliers_fold_into_a_stock_class(switches):
    from transformers import AutoModelForCausalLM

    import export

    train(small("model.base_width=8", "model.base_layers=1", "optim.lr=0.03", *switches.split()), "a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export.py", "runs/a", "out"])
        export.main()
    ids = torch.arange(40, 70)[None]
    with torch.no_grad():
        ours, theirs = flatlm.load("runs/a").model(ids), AutoModelForCausalLM.from_pretrained("out")(ids).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@settings(max_examples=5)
@given(st.floats(0.5, 2.5), st.floats(0.15, 0.7), st.floats(0.15, 0.7))
def test_a_planted_law_is_recovered(floor, alpha, beta):
    law = Law(floor, 1e6**alpha, 1.5 * 1e8**beta, alpha, beta)
    assert fit_law([Point(n, d, law.loss(n, d), "") for n, d in GRID], "two_exponents") == pytest.approx(law, rel=1e-3)


def test_one_bad_run_does_not_bend_a_noisy_fit_and_the_intervals_hold_the_truth(monkeypatch):
    monkeypatch.setattr(laws, "DRAWS", 40)
    noise = 1 + 0.001 * np.random.default_rng(0).standard_normal(len(GRID))
    noise[5] = 1.2
    monkeypatch.setattr(laws.BackTest, "of", lambda *_: None)
    points = [Point(n, d, PLANTED.loss(n, d) * e, str(e)) for (n, d), e in zip(GRID, noise, strict=True)]
    fit = Fit(points, "two_exponents")
    low, high = fit.intervals["alpha"]
    assert low < PLANTED.alpha < high
    assert fit.law.loss(2e8, 2e10) == pytest.approx(PLANTED.loss(2e8, 2e10), rel=0.01)


def test_the_best_size_is_the_minimum_at_that_compute():
    found = minimize_scalar(lambda x: PLANTED.loss(math.exp(x), 1e20 / 6 / math.exp(x)), bounds=(10, 30))
    assert PLANTED.best(1e20)[0] == pytest.approx(math.exp(found.x), rel=1e-3)


def test_published_runs_give_the_known_fit(monkeypatch, capsys):
    table = shared("scaling_runs.csv")
    chosen = ["--where", "dataset=rpj", "--where", "parameters<1B", "--form", "two_exponents"]
    command(monkeypatch, capsys, "fit", table, *chosen, "--predict", "1.44B,28.8B", "--json", "out.json")
    fit = json.loads(Path("out.json").read_text())
    found = [fit[key] for key in ("E", "A", "B", "alpha", "beta", "predicted_loss")]
    assert found == pytest.approx([1.458, 62.8, 301.9, 0.204, 0.273, 2.731], rel=2e-3)
    assert fit["form"] == "two_exponents" and fit["predicted_interval"][0] < 2.769 < fit["predicted_interval"][1]


@pytest.mark.in_ci("c4")
@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["c4_original", "rpj", "rw_original"])
def test_the_cheaper_half_of_published_runs_predicts_the_dearer(corpus, monkeypatch):
    monkeypatch.setattr(laws, "DRAWS", 0)
    points = sorted(read_points(Path(shared("scaling_runs.csv")), [f"dataset={corpus}"]), key=lambda p: p.compute)
    fit = Fit(points[: math.ceil(len(points) / 2)])
    dearer = [point for point in points if point.compute >= 4 * fit.points[-1].compute]
    inside = [low < p.loss < high for p in dearer for low, high in [fit.predicted_interval(*p[:2])]]
    errors = [abs(fit.law.loss(*point[:2]) / point.loss - 1) for point in dearer]
    assert fit.form == "one_exponent" and np.mean(errors) < 0.0415 and np.mean(inside) >= 0.8


@pytest.mark.parametrize(("beta", "form"), [(0.34, "one_exponent"), (0.6, "two_exponents")])
def test_the_back_test_finds_the_form(beta, form, monkeypatch):
    monkeypatch.setattr(laws, "DRAWS", 0)
    law, rng = Law(1.7, 400.0, 2 * 1e8**beta, 0.34, beta), np.random.default_rng(0)
    fit = Fit([Point(n, d, law.loss(n, d) * rng.normal(1, 0.002), "") for n, d in GRID])
    assert fit.form == form and fit.law.loss(2e8, 2e10) == pytest.approx(law.loss(2e8, 2e10), rel=0.01)


@pytest.mark.slow
def test_a_predictions_interval_holds_most_noisy_runs_and_is_not_much_wider_than_the_noise(monkeypatch):
    monkeypatch.setattr(laws, "DRAWS", 0)
    rng, inside, widths = np.random.default_rng(0), [], []
    for _ in range(10):
        fit = Fit([Point(n, d, PLANTED.loss(n, d) * rng.normal(1, 0.005), "") for n, d in GRID])
        low, high = fit.predicted_interval(2e8, 2e10)
        inside += [low < loss < high for loss in PLANTED.loss(2e8, 2e10) * rng.normal(1, 0.005, 20)]
        widths.append(high / low - 1)
    assert np.mean(inside) >= 0.8 and np.median(widths) < 0.06


ROWS = [(n, d, PLANTED.loss(n, d)) for n, d in GRID]


@pytest.mark.parametrize(
    ("name", "value", "is_mixed"),
    [
        ("corpus", lambda n, d: "ab"[n > 5e6], True),
        ("source", lambda n, d: "ab"[n > 5e6], True),
        ("optim.name", lambda n, d: "ab"[n == 1e6], True),
        ("model", lambda n, d: f"size{n}", False),
        ("batch", lambda n, d: 64 if n > 5e6 else 32, False),
        ("id", lambda n, d: f"run{n}-{d}", False),
    ],
)
def test_runs_of_two_recipes_are_not_pooled_unless_asked(name, value, is_mixed):
    table = Path(write_points([(*row, value(*row[:2])) for row in ROWS], f"parameters,tokens,loss,{name}"))
    with pytest.raises(UserError, match=f"--where {name}=") if is_mixed else contextlib.nullcontext():
        read_points(table, [])
    assert len(read_points(table, [], pool=True)) == 16


def test_a_folder_of_runs_on_two_datasets_or_optimizers_is_refused():
    validation = f"data.val_path={jsonl('v.jsonl', sentences(9, seed=2))}"
    first, second = (f"data.path={jsonl(f'{seed}.jsonl', sentences(40, seed))}" for seed in (0, 1))
    train(small(validation, first), "a")
    train(small(validation, first, "model.n_layers=1", "optim.lr=0.02", "train.max_steps=3"), "b")
    assert len(read_points(Path("runs"), [])) == 2
    for changes, column in (([second], "dataset"), ([first, "optim.name=adamw"], "optim.name")):
        train(small(validation, *changes), "c")
        with pytest.raises(UserError, match=f"several recipes: {column} is"):
            read_points(Path("runs"), [])
        shutil.rmtree("runs/c")


@pytest.mark.parametrize(
    "last",
    [[("Total", "", "", 96.5)], [("Summe", *np.sum(ROWS, 0))], [("", *np.sum(ROWS, 0)), ("Mittel", *np.mean(ROWS, 0))]],
)
def test_a_row_of_totals_is_no_run(last):
    table = write_points([("c4", *row) for row in ROWS] + last, "dataset,parameters,tokens,loss")
    assert [point[:3] for point in read_points(Path(table), [])] == ROWS


@pytest.mark.parametrize(
    ("places", "reason"),
    [
        (GRID[:8], "3 sizes"),
        (GRID[::4] + GRID[1::4], "3 budgets"),
        ([(1e6 * 2**i, 2e7 * 2**i) for i in range(8)], "in step"),
        ([GRID[i] for i in (0, 1, 6, 11)], "at least 6"),
    ],
)
def test_points_that_cannot_support_a_fit_are_refused(monkeypatch, capsys, places, reason):
    with pytest.raises(UserError, match=f"cannot support a fit.*{reason}"):
        command(monkeypatch, capsys, "fit", write_points((n, d, PLANTED.loss(n, d)) for n, d in places))


def test_doubts_are_said_and_only_when_there_is_cause(monkeypatch, capsys):
    monkeypatch.setattr(laws.BackTest, "of", lambda *_: None)
    assert "warning" not in command(monkeypatch, capsys, "fit", write_points(ROWS), "--predict", "1e8,1e10")
    assert "far outside" in command(monkeypatch, capsys, "fit", "runs.csv", "--predict", "7e10,1e12")
    repeated = write_points([(*row, row[1] / 2e9) for row in ROWS], "parameters,tokens,loss,epochs")
    assert "3.2 times" in command(monkeypatch, capsys, "fit", repeated)
    flat = write_points((n, d, PLANTED.loss(1e7, d)) for n, d in GRID)
    assert "hardly falls with size" in command(monkeypatch, capsys, "fit", flat)


@pytest.mark.parametrize(
    "text", ["1440000000", "1.44e9", "1,44E+09", "1,440,000,000", "1.440.000.000", "1 440 000 000", "1.44B", "1440M"]
)
def test_counts_are_read_however_they_are_written(text):
    assert parse_count(text, "it") == pytest.approx(1.44e9)


def test_a_spreadsheets_table_reads_like_a_clean_one_and_a_bad_cell_is_located(capsys):
    Path("a.csv").write_text("Loss;Parameters;Tokens\r\n3,25;1.000.000;2E+07\r\n;5;6\r\n", encoding="utf-16")
    assert [point[:3] for point in read_points(Path("a.csv"), ["tokens>1"])] == [(1e6, 2e7, 3.25)]
    assert "line 3 has no loss" in capsys.readouterr().err
    assert len(read_points(Path(write_points([(1e6, 1e7, 2.769), (1e6, 1e6, 3.1)])), ["loss<3"])) == 1
    for cell in ("many", "-3", "211.386", '"1,400B"'):
        with pytest.raises(UserError, match="line 2: tokens is"):
            read_points(Path(write_points([(1e6, cell, 3)])), [])


@pytest.mark.parametrize(("slope", "verdict"), [(0.01, "grows"), (-0.01, "shrinks"), (0, "cannot tell")])
def test_a_planted_trend_in_a_gain_is_found_and_noise_seldom_passes_for_one(slope, verdict):
    rng = np.random.default_rng(0)
    baseline = [Point(n, d, PLANTED.loss(n, d), str(n)) for n, d in GRID]
    lower = [p._replace(loss=p.loss - 0.1 - slope * math.log2(p.parameters / 8e6)) for p in baseline]
    found = [gains(baseline, [p._replace(loss=rng.normal(p.loss, 0.001)) for p in lower], PLANTED) for _ in range(50)]
    assert sum(trends["size"].verdict == verdict for trends in found) >= 43
    assert sum(trends["tokens"].verdict == "cannot tell" for trends in found) >= 43
    assert (found[0]["gain"].value, found[0]["size"].value) == pytest.approx((0.1, slope), abs=1e-3)


@pytest.mark.parametrize(("power", "verdict"), [(0, "cannot tell"), (0.05, "grows"), (-0.05, "fades")])
def test_a_gain_is_given_as_a_multiple_of_compute(power, verdict, monkeypatch, capsys):
    """The idea is the baseline with 2 times the compute at the middle of the grid, and more or less at its ends."""
    monkeypatch.setattr(laws.BackTest, "of", lambda *_: None)
    growth = {(n, d): math.sqrt(2 * (n * d / 64e14) ** power) for n, d in GRID}
    rows = [("old", *row) for row in ROWS] + [("new", n, d, PLANTED.loss(n * g, d * g)) for (n, d), g in growth.items()]
    table = write_points(rows, "variant,parameters,tokens,loss")
    output = command(monkeypatch, capsys, "fit", table, "--form", "two_exponents", "--json", "out.json")
    gain = json.loads(Path("out.json").read_text())["gains"]["new"]
    assert (gain["compute_multiple"]["value"], gain["compute"]["factor"]) == pytest.approx((2, 2**power), rel=1e-3)
    assert gain["compute"]["verdict"] == verdict and "worth 2 times the compute" in output


LADDER = ["run", "--name", "l", "--depths", "1,2,3", "--tokens", "640,1280,2560", "--compute", "2e9"]


@pytest.mark.slow
def test_a_branch_is_a_run_of_its_own_and_the_best_config_trains(monkeypatch, capsys):
    settings = ["--jobs", "1", "--set", *SMALL, *SHORT, f"data.path={jsonl('a.jsonl', sentences(40))}"]
    output = command(monkeypatch, capsys, *LADDER, *settings)
    assert "repeated" in output and "(no interval)" in output
    with open("runs/l/results.csv", encoding="utf-8") as file:
        [row] = [row for row in csv.DictReader(file) if (row["depth"], row["tokens"]) == ("2", "1280")]
    branch = Path("runs/l", row["run"])
    assert "branching from" in (branch / "train.log").read_text()
    alone = train(load_config(branch / "config.yaml", ["log.out_dir=runs"]), "alone")
    assert alone["final_val_loss"] == float(row["loss"])
    for folder in [branch, *Path("runs/l/runs").glob("*depth_2_steps_20*/checkpoint-*")]:
        shutil.rmtree(folder)
    output = command(monkeypatch, capsys, *LADDER, *settings)  # without its trunk's checkpoint
    assert output.count("(reused)") == 8 and f"val_loss {float(row['loss']):.4f}\n" in output
    plan = train(load_config("runs/l/best.yaml"), dry_run=True)
    assert 6 * plan["non_embedding_parameters"] * plan["tokens"] == pytest.approx(2e9, rel=0.05)
    assert Path("runs/l/scaling.png").exists()


@pytest.mark.slow
def test_a_size_that_crashes_costs_only_its_own_runs(monkeypatch, capsys):
    layer = "def forward(self, x):\n        return 1 / 0 if self.training and x.shape[-1] == 64 else super().forward(x)"
    Path("mine.py").write_text(f"from model import MLP\nclass Mine(MLP):\n    {layer}")
    settings = [*SMALL, *SHORT, "model.mlp=mine.py:Mine", f"data.path={jsonl('a.jsonl', sentences(40))}"]
    output = command(monkeypatch, capsys, *LADDER, "--depths", "1,2,3,4", "--jobs", "1", "--set", *settings)
    assert output.count("failed, it crashed: ZeroDivisionError") == output.count("has no loss") == 3
    assert "on 9 runs" in output


@pytest.mark.full
def test_a_ladder_for_each_variant_says_how_the_gain_changes():
    output = python("scale.py", *LADDER, "--vary", "optim.lr=1e-4,3e-3", "--jobs", "1", "--set", *SMALL, *SHORT)
    assert "optim.lr=3e-3 lowers the loss of optim.lr=1e-4 by +" in output
    assert json.loads(Path("runs/l/fit.json").read_text())["gains"]["optim.lr=3e-3"]["tokens"]["value"] > 0
