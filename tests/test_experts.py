"""The mixture of experts."""

import math
from pathlib import Path

import pytest
import torch
from helpers import IS_WHOLE, column, export, history, jsonl, last_tensors, random_model, sentences, small
from test_engines import assert_close_runs, launch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from config_io import load_config
from flatlm.checks.invariants import CHECKS, Fixture, run_check, shrink
from flatlm.layers.kernels import grouped
from model import Where
from train import train

MOE = ["model.experts=4", "model.activation=swiglu"]
RAGGED = [
    "data.path=a.jsonl",
    "data.layout=documents",
    "train.batch_size=5",
    "model.args={balance: 1, bias_rate: 0.01}",
]


def test_the_balance_loss_is_transformers_on_each_sequence_without_its_padding():
    layer = random_model(experts=4, args={"balance": 1.0}).blocks[0].mlp
    x, real = torch.randn(1, 20, 32), (torch.arange(20) < 17)[None]
    positions = torch.cat([torch.arange(8), torch.arange(12)])[None]
    _, extras = layer(x, Where(None, None, positions, real, None, {}))
    for part in (slice(0, 8), slice(8, 17)):
        expected = load_balancing_loss_func((x[0, part] @ layer.router.T,), 4, 2) / 2
        torch.testing.assert_close(extras["balance_loss"][0, part].mean(), expected)


def test_one_grouped_product_is_the_same_as_a_product_for_each_expert(monkeypatch):
    model, ids, results = random_model(experts=8, activation="swiglu"), torch.randint(256, (1, 3)), []
    for is_grouped in (False, True):
        monkeypatch.setattr(grouped, "runs_grouped_mm", lambda *_, answer=is_grouped: answer)
        results.append(torch.autograd.grad(model(ids, ids).sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


def test_micro_batches_and_recomputing_change_nothing_and_the_bias_follows_the_loads():
    jsonl("a.jsonl", sentences(60, longest=6))
    train(small(*MOE, *RAGGED), "whole")
    train(small(*MOE, *RAGGED, "train.micro_batch_size=2", "model.activation_checkpointing=true"), "parts")
    assert_close_runs("runs/parts", "runs/whole")
    loads = torch.tensor([column("runs/whole", f"layer/load/1.{expert}") for expert in range(4)])
    change = 0.01 * (loads.mean(0) - loads).sign()
    torch.testing.assert_close(last_tensors("runs/whole")["blocks.1.mlp.bias"], (change - change.mean(0)).sum(1))
    assert history("runs/whole")[0]["layer/router_entropy/0"] == pytest.approx(math.log(4), abs=0.02)
    assert export("runs/whole", Path("out")) < 1e-4


@pytest.mark.in_ci("gated")
@pytest.mark.slow
@pytest.mark.parametrize("settings", [MOE, ["model.experts=3", "model.experts_per_token=1"]], ids=["gated", "one"])
def test_it_passes_every_check_and_exports_as_qwen3_moe(settings, tmp_path, capsys):
    subject = Fixture(shrink(load_config(None, settings)), train, tmp_path / "checks")
    assert all([run_check(name, subject) for name in CHECKS]), capsys.readouterr().out
    assert ("as Qwen3MoeForCausalLM" in capsys.readouterr().out) == IS_WHOLE


def test_active_parameters_and_flops_are_the_dense_models_and_a_routers():
    dense, mixed = (train(small(*settings, "train.max_steps=1")) for settings in (MOE[1:], MOE))
    routers = 2 * 4 * 32
    assert mixed["active_parameters"] == dense["parameters"] + routers == mixed["parameters"] - 2 * 3 * 32 * 128
    assert mixed["flops_per_token"] == dense["flops_per_token"] + 6 * routers


@pytest.mark.in_ci("fsdp2")
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "compiled"])
def test_each_engine_trains_it_with_muon_as_one_process_does(engine):
    jsonl("a.jsonl", sentences(60, longest=6))
    settings = [*MOE, *RAGGED, "model.activation_checkpointing=true", "train.max_steps=4"]
    train(small(*settings), "alone")
    if engine == "compiled":
        train(small(*settings, "train.compile=true"), "a")
    else:
        launch(engine, "a", *settings)
    assert_close_runs("runs/a", "runs/alone", 1e-3)
