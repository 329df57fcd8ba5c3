"""Ideas that cross layers: model.architecture and model.block, multi-token prediction, and the speedrun recipe."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, column, export, last_tensors, random_model, small
from safetensors.torch import load_file
from test_compile import backend, gradient, twins  # noqa: F401
from test_engines import assert_close_runs, launch
from torch._dynamo.utils import counters

import flatlm
from config_io import load_config
from data import Batch
from flatlm.checks.invariants import CHECKS, Fixture, run_check, shrink
from flatlm.common import named
from flatlm.common.errors import UserError
from flatlm.layers.kv_cache import KVCache
from flatlm.models.building import non_embedding_parameters, training_only
from flatlm.models.flops import flops_per_token
from model import Transformer
from pretrained import open_model
from train import train

SPEEDRUN = {
    "architecture": "experiments/speedrun.py:NormedEmbedding",
    "block": "experiments/speedrun.py:ScaledBlock",
    "attention": "experiments/speedrun.py:ValueAttention",
    "logit_softcap": 15.0,
    "window": 5,
    "window_pattern": "SL",
}
IDEAS = {
    "speedrun": [f"model.{key}={value}" for key, value in SPEEDRUN.items()],
    "mtp": ["model.architecture=experiments/mtp.py:TwoHeads", "objective=experiments/mtp.py:MultiToken"],
}
LOOPED = """
from model import Transformer

class Looped(Transformer):
    def __init__(self, config, place, loops=1):
        super().__init__(config, place)
        self.loops = loops

    def run_blocks(self, x, run):
        for _ in range(self.loops):
            x = super().run_blocks(x, run)
        return x
"""


def speedrun_logits(model, ids):
    """The recipe's formulas, written out for one row."""
    config, time = model.config, len(ids)
    angles = torch.arange(time)[:, None, None] * config.rope_theta ** -(torch.arange(0, 8, 2) / 8)
    behind = torch.arange(time)[:, None] - torch.arange(time)

    def rope(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = x0 = F.rms_norm(model.embedding(ids), [32])
    values = []
    for index, (block, window) in enumerate(zip(model.blocks, [5, time, 5], strict=True)):
        x = block.stream_scale * x + block.shortcut_scale * x0
        layer, h = block.attention, block.attention_norm(x)
        q, k, v = (project(h).view(time, 4, 8) for project in (layer.query, layer.key, layer.value))
        values.append(v)
        if index:
            v = (1 - layer.first_share) * v + layer.first_share * values[0]
        if index != 1:
            v = v + 3 * layer.gate(h[:, :12]).sigmoid()[..., None] * layer.table(ids).view(time, 4, 8)
        scores = torch.einsum("qhd,khd->hqk", rope(layer.query_norm(q)), rope(layer.key_norm(k))) / 8**0.5
        weights = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(-1)
        x = x + layer.out(torch.einsum("hqk,khd->qhd", weights, v).flatten(1))
        x = x + block.mlp(block.mlp_norm(x))
    return 15 * torch.tanh(model.head(model.norm(x)) / 15)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_speedrun_model_follows_its_formulas_and_gradients_reach_what_is_carried(recomputes):
    model, ids = random_model(**SPEEDRUN, n_layers=3, activation_checkpointing=recomputes), torch.randint(257, (14,))
    results = [model(ids[None])[0], speedrun_logits(model, ids)]
    pairs = [(y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))) for y in results]
    torch.testing.assert_close(*pairs, atol=2e-3, rtol=1e-3)


def test_value_embeddings_are_look_ups_and_not_counted_as_matrices():
    recipe = random_model(**SPEEDRUN).config
    standard, gate = random_model(window=5, window_pattern="SL").config, 12 * 4
    assert non_embedding_parameters(recipe) == non_embedding_parameters(standard) + gate
    assert flops_per_token(recipe) == flops_per_token(standard) + 6 * gate


def test_a_looped_model_is_its_unrolled_twin_also_through_the_kv_cache():
    Path("mine.py").write_text(LOOPED)
    switches = {"window": 4, "window_pattern": "SL", "mlp": "experiments/gated_mlp.py:GatedMLP"}
    looped = random_model(architecture="mine.py:Looped", args={"loops": 2}, **switches)
    unrolled = random_model(n_layers=4, **switches)
    unrolled.load_state_dict(looped.state_dict(), strict=False)
    unrolled.blocks[2], unrolled.blocks[3] = looped.blocks
    ids, cache = torch.randint(257, (2, 12)), KVCache(12)
    (logits, extras), (expected, each) = (model(ids, extras_over=ids >= 0) for model in (looped, unrolled))
    with torch.no_grad():
        cached = torch.cat([looped(part, cache=cache) for part in ids.split([9, 1, 1, 1], 1)], 1)
    torch.testing.assert_close([logits, cached], [expected, expected], atol=1e-4, rtol=0)
    torch.testing.assert_close(extras[1]["opening"], (each[1]["opening"] + each[3]["opening"]) / 2)
    assert flops_per_token(looped.config) == flops_per_token(unrolled.config)


SOMETIMES = """import random, torch
from model import Transformer
class Looped(Transformer):
    def run_blocks(self, x, run):
        for _ in range({}):
            x = super().run_blocks(x, run)
        return x
"""


@pytest.mark.slow
@pytest.mark.in_ci("torch")
@pytest.mark.parametrize("loops", ["int(torch.randint(1, 8, ()))", "random.randint(1, 7)"])
def test_a_model_that_loops_at_random_has_the_flops_of_its_mean_depth(loops):
    Path("mine.py").write_text(SOMETIMES.format(loops))
    config, unrolled = random_model(architecture="mine.py:Looped").config, random_model(n_layers=8).config
    before = torch.get_rng_state()
    assert flops_per_token(config) == flops_per_token(config) == pytest.approx(flops_per_token(unrolled), rel=0.05)
    assert torch.equal(before, torch.get_rng_state())


def test_a_loop_that_is_written_into_model_py_counts_too(monkeypatch):
    config, unrolled, once = (
        random_model().config,
        flops_per_token(random_model(n_layers=4).config),
        Transformer.run_blocks,
    )
    monkeypatch.setattr(Transformer, "run_blocks", lambda self, x, run: once(self, once(self, x, run), run))
    assert flops_per_token(config) == unrolled


def test_flops_that_depend_on_the_data_are_not_planned_but_counted(capsys):
    Path("mine.py").write_text(SOMETIMES.format("1 + int(x.sum() > 0)"))
    summary = train(small("model.architecture=mine.py:Looped", "train.max_steps=1"))
    assert summary["flops_per_token"] > 0 and "flops_per_token()" in capsys.readouterr().err


def test_the_second_head_predicts_the_token_after_next_within_each_document():
    model, tokens = random_model(architecture="experiments/mtp.py:TwoHeads"), torch.randint(257, (1, 13))
    ids, targets = tokens[:, :-1], tokens[:, 1:]
    objective = named.find("experiments/mtp.py:MultiToken", "objective")(small(), None, model, None, ids.device)
    loss, metrics = objective.loss(Batch([], ids, targets, torch.empty(0), ids >= 0, (5, 7), 12, 12))
    hidden = model(ids, lengths=(5, 7), on_hidden=lambda _, x: x)[0]
    inside = torch.tensor([0, 1, 2, 3, 5, 6, 7, 8, 9, 10])
    first = F.cross_entropy(model.head(model.norm(hidden)), targets[0], reduction="sum")
    ahead = model.head(model.norm(hidden + model.ahead(hidden)))
    second = F.cross_entropy(ahead[inside], tokens[0, inside + 2], reduction="sum")
    torch.testing.assert_close([loss, *metrics["ahead_loss"]], [first + 0.3 * second, second, torch.tensor(10)])
    assert training_only(model) == {"ahead.0.weight", "ahead.1.up.weight", "ahead.1.down.weight"}
    model.training_only = ["ahaed"]
    with pytest.raises(UserError, match="training_only of TwoHeads names ahaed"):
        training_only(model)


@pytest.mark.slow
def test_the_trunk_of_multi_token_prediction_exports_as_a_stock_model():
    from transformers import AutoModelForCausalLM

    train(small(*IDEAS["mtp"], "model.activation_checkpointing=true"), "a")
    export("runs/a", Path("out"))
    lm, theirs = flatlm.load("runs/a"), AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(theirs(torch.tensor([list(b"abc")])).logits[0], lm.logits("abc"), atol=1e-4, rtol=0)
    assert "ahead.1.up.weight" in last_tensors("runs/a") and len(column("runs/a", "ahead_loss")) == 6
    assert not any("ahead" in name for name in load_file("out/model.safetensors"))


@pytest.mark.full
@pytest.mark.parametrize("config, settings", [("speedrun", []), (None, IDEAS["mtp"])], ids=IDEAS)
def test_each_passes_every_check(config, settings, tmp_path, capsys):
    subject = Fixture(shrink(load_config(config, settings)), train, tmp_path / "checks")
    assert all([run_check(name, subject) for name in CHECKS]), capsys.readouterr().out


def test_the_speedrun_model_resumes_exactly_and_generates():
    train(small(*IDEAS["speedrun"], "train.max_steps=4"), "straight")
    for stop in (2, 9):
        train(small(*IDEAS["speedrun"], "train.max_steps=4", f"train.stop_after_step={stop}"), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    assert flatlm.load("runs/broken").generate("a", max_tokens=8, temperature=0)


@pytest.mark.slow
def test_carried_tensors_keep_their_gradients_when_compiled_and_recomputed(backend):  # noqa: F811
    backend("aot_eager")
    models, ids = twins(True, **SPEEDRUN, activation_checkpointing=True), torch.randint(257, (2, 12))
    torch.testing.assert_close(*(gradient(model, ids) for model in models), rtol=1e-3, atol=1e-3)
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]


@pytest.mark.in_ci("fsdp2")
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_both_together_train_on_two_processes_as_on_one(engine):
    Path("mine.py").write_text(
        "from experiments.mtp import TwoHeads\nfrom experiments.speedrun import NormedEmbedding\n"
        "class Both(TwoHeads, NormedEmbedding): pass\n"
    )
    settings = [*IDEAS["speedrun"], *IDEAS["mtp"], "model.architecture=mine.py:Both", "train.max_steps=4"]
    settings += ["model.activation_checkpointing=true", "train.micro_batch_size=1"]
    train(small(*settings), "alone")
    launch(engine, "a", *settings)
    assert_close_runs("runs/a", "runs/alone", 1e-3)


def normuon_steps(start, gradients, rates=None, **args):
    """The weights after each step."""
    p = torch.nn.Parameter(start.clone())
    off = {"momentum_warmup": 0, "polar_express": False, "normuon": False, "cautious": False}
    optimizer, weights = named.find("experiments/normuon.py:NorMuon", "optim.name")([p], lr=0.1, **off | args), []
    for p.grad, optimizer.param_groups[0]["lr"] in zip(gradients, rates or [0.1] * len(gradients), strict=True):
        optimizer.step()
        weights.append(p.detach().clone())
    return weights


def test_normuon_with_its_switches_off_is_torchs_muon():
    start, gradients = torch.randn(12, 8), torch.randn(4, 12, 8)
    p = torch.nn.Parameter(start.clone())
    theirs = torch.optim.Muon([p], lr=0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
    for p.grad in gradients.clone():
        theirs.step()
    ours = normuon_steps(start, gradients, weight_decay=0.3)[-1]
    assert (ours - p).norm() < 0.02 * (p - start).norm()  # torch's iterates in bf16


def test_polar_express_lifts_smaller_singular_values_than_newton_schulz():
    gradient = torch.diag(torch.logspace(0, -2.7, 16))[None]
    ours, usual = (-normuon_steps(0 * gradient[0], gradient, polar_express=on)[0].diag() / 0.08 for on in (True, False))
    assert 0.8 < ours.min() < ours.max() < 1.2 and usual.min() < 0.7


def test_normuon_evens_out_the_rows_and_keeps_the_norm():
    gradient = torch.randn(1, 16, 4) * torch.logspace(0, 1, 16)[:, None]
    evened, usual = (normuon_steps(torch.zeros(16, 4), gradient, normuon=on)[0] for on in (True, False))
    torch.testing.assert_close(evened, F.normalize(usual, dim=1) * usual.norm() / 4)


def test_cautious_decay_goes_only_with_the_update_and_falls_with_the_rate():
    start, gradient = torch.tensor([[1.0, -1.0]]), torch.ones(1, 1, 2)
    step = start - normuon_steps(start, gradient)[0]
    first, second = normuon_steps(start, gradient.repeat(2, 1, 1), [0.1, 0.05], weight_decay=2, cautious=True)
    torch.testing.assert_close(first, start * torch.tensor([0.8, 1]) - step)
    torch.testing.assert_close(second, first * torch.tensor([0.95, 1]) - step / 2)


def test_the_momentum_warms_up_and_falls_in_the_cool_down(monkeypatch):
    kind, seen = named.find("experiments/normuon.py:NorMuon", "optim.name"), []
    monkeypatch.setattr(kind, "orthogonal_updates", lambda _, params, momentum: seen.append(momentum) or params)
    normuon_steps(torch.ones(2, 2), torch.ones(6, 2, 2), [0.05, 0.1, 0.1, 0.1, 0.05, 0], momentum_warmup=2)
    assert seen == pytest.approx([0.85, 0.91, 0.97, 0.97, 0.935, 0.90])


def test_a_model_whose_blocks_share_a_weight_reloads_with_it_shared():
    Path("mine.py").write_text(
        "from model import Transformer\n"
        "class Shares(Transformer):\n"
        "    def __init__(self, config, place):\n"
        "        super().__init__(config, place)\n"
        "        self.blocks[1].mlp.up.weight = self.blocks[0].mlp.up.weight\n"
    )
    train(small("model.architecture=mine.py:Shares", "model.n_layers=2", "train.max_steps=1"), "a")
    first, second = (block.mlp.up.weight for block in open_model("runs/a", trust_code=True).load().blocks)
    stored = load_file("runs/a/checkpoint-best/model.safetensors")["blocks.0.mlp.up.weight"]
    assert first is second and torch.equal(first, stored)
