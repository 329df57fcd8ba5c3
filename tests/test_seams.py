"""An idea is one new file: each example in experiments/, and what the seams promise."""

import json
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_same_run,
    column,
    few_sums,
    history,
    jsonl,
    last_tensors,
    needs_whole_copy,
    open_data,
    python,
    random_model,
    sentences,
    small,
)
from hypothesis import given
from hypothesis import strategies as st
from test_engines import assert_close_runs, launch

import flatlm
from config import OptimConfig
from config_io import load_config
from flatlm.checks.invariants import CHECKS, Fixture, run_check, shrink
from flatlm.common import named
from flatlm.common.errors import UserError
from flatlm.layers.aux_losses import AuxLosses
from flatlm.models import checkpoint
from flatlm.models.building import make_model
from flatlm.models.flops import flops_per_token
from flatlm.setup.resolve_config import resolve
from optim import Optimizer
from pretrained import open_model
from train import train

GATED = "model.mlp=experiments/gated_mlp.py:GatedMLP"
IDEAS = {
    "layer": [GATED, "model.args={target: 0.25, weight: 0.5}"],
    "adafactor": ["optim.name=torch.optim:Adafactor", "optim.lr=0.03"],
    "shampoo": ["optim.name=experiments/shampoo.py:Shampoo", "optim.matrices_only=true"],
    "z-loss": ["objective=experiments/z_loss.py:ZLoss", "loss.args={weight: 0.001}"],
}
EXPERTS = """
import torch
from torch import nn

class Experts(nn.Module):
    rates = {"stack": 0.5}

    def __init__(self, config, index):
        super().__init__()
        self.stack = nn.Parameter(0.1 * torch.randn(4, config.d_model, config.d_model))
        self.frozen = nn.Parameter(torch.randn(config.d_model), requires_grad=False)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("calls", torch.tensor(index))
        self.register_buffer("table", torch.arange(config.d_model) / 99, persistent=False)

    def flops_per_token(self):
        return 7

    def forward(self, x, where):
        self.calls += self.training
        y = (x * self.frozen + self.table) @ self.stack.mean(0) / (1 + self.calls)
        return y, {"place": torch.stack([where.positions.expand(x.shape[:2]), 0 * x[..., 0].detach() + 1], -1)}
"""


@needs_whole_copy
def test_files_written_for_the_first_release_train_resume_and_generate_as_they_did_there():
    forks = ROOT / "tests" / "forks"
    rows = jsonl("a.jsonl", [f"{i} " + "the cat sat " * (i % 4 + 1) for i in range(60)])
    settings = [f"data.path={rows}", "data.document_attention=true", "model.n_kv_heads=1", "optim.lr=0.02"]
    settings += [f"model.attention={forks}/layers.py:Recent", f"model.mlp={forks}/layers.py:Steered"]
    settings += [f"optim.name={forks}/optimizer.py:Signum", f"objective={forks}/objective.py:Anchored"]
    settings += ["model.args={target: 0.25}", "optim.args={beta: 0.8}", "loss.args={pull: 0.2}"]
    for stop in (3, 9):
        train(small(*settings, f"train.stop_after_step={stop}"), "a", resume=True)
    released = {  # what that release logs
        "loss": [5.5313, 5.12319, 4.89956, 4.71807, 4.68398, 4.60107],
        "drift": [0.0, 0.22169, 0.64036, 1.20623, 1.58261, 1.97809],
        "layer/opening/1": [0.52304, 0.44174, 0.43214, 0.41883, 0.40544, 0.38812],
    }
    for name, values in released.items():
        assert column("runs/a", name) == pytest.approx(values, abs=2e-4)
    assert flatlm.load("runs/a", trust_code=True).generate("the c", max_tokens=12, temperature=0) == "at sat sat s"


def test_a_named_file_imports_the_module_beside_it(monkeypatch):
    """Not an installed one of that name, nor the one beside another named file. `model` stays ours."""
    for folder in ("installed", "first", "second"):
        Path(folder).mkdir()
        Path(folder, "ops.py").write_text(f"WHOSE = {folder!r}")
        Path(folder, "model.py").write_text("MLP = None")
        Path(folder, "mine.py").write_text("import ops\nfrom model import MLP\nfound = ops.WHOSE, MLP.__name__")
    monkeypatch.syspath_prepend(Path("installed").resolve())
    found = [named.find(f"{folder}/mine.py:found", "model.mlp") for folder in ("first", "second")]
    del sys.modules["ops"]
    assert found == [("first", "MLP"), ("second", "MLP")]


def test_a_skipped_step_leaves_a_layers_buffers_as_they_were():
    model, ids = random_model(mlp=GATED.partition("=")[2]), torch.randint(257, (2, 9))
    called, offsets = AuxLosses(model, model.blocks), []
    for grad_norm in (torch.nan, 1.0):
        with called.collecting(types.SimpleNamespace(real=ids >= 0, tokens=18)) as layers:
            called(ids)
        called.after_step([layers.metrics], torch.tensor(grad_norm), lambda total: total)
        offsets.append(float(model.blocks[1].mlp.offset))
    opening = float(layers.metrics["layer/opening/1"][0]) / 18
    assert offsets == [0, pytest.approx(0.5 * (0.5 - opening))] and offsets[1]


@pytest.mark.in_ci("shampoo")
@pytest.mark.slow
@pytest.mark.parametrize("idea", IDEAS)
def test_each_example_passes_every_check_resumes_exactly_and_generates(idea, tmp_path, capsys):
    subject = Fixture(shrink(load_config(None, IDEAS[idea])), train, tmp_path / "checks")
    assert all([run_check(name, subject) for name in CHECKS]), capsys.readouterr().out
    settings = [*IDEAS[idea], "optim.ema_decay=0.9", "model.activation_checkpointing=true"]
    train(small(*settings), "straight")
    for stop in (1, 5, 9):
        train(small(*settings, f"train.stop_after_step={stop}"), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    train(small(*settings[len(IDEAS[idea]) :]), "without")
    assert column("runs/straight", "loss") != column("runs/without", "loss")
    assert flatlm.load("runs/broken").generate("a", max_tokens=5, temperature=0)


@pytest.mark.in_ci("ddp-shampoo")
@pytest.mark.slow
@pytest.mark.parametrize("engine, idea", [("ddp", idea) for idea in IDEAS] + [("fsdp2", "layer"), ("zero3", "layer")])
def test_each_example_trains_on_two_processes_as_on_one(engine, idea):
    settings = ["optim.name=adamw", *IDEAS[idea], "train.batch_size=5", "train.micro_batch_size=2"]
    train(small(*settings), "alone")
    train(small(*settings, "train.stop_after_step=2"), "a")
    launch(engine, "a", *settings)
    assert_close_runs("runs/a", "runs/alone", 1e-3)
    assert python("generate.py", "runs/a", "--prompt", "Hi", "--max-tokens", 3).startswith("Hi")


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"])
def test_a_sharded_engine_says_that_it_cannot_run_a_named_optimizer(variable, monkeypatch):
    monkeypatch.setenv(variable, "true")
    monkeypatch.setenv("FSDP_VERSION", "2")
    with pytest.raises(UserError, match="Adafactor.*Use DDP"):
        train(small(*IDEAS["adafactor"]))


def test_a_layers_loss_is_its_mean_over_real_tokens_and_is_logged_apart_and_plotted():
    settings = [*IDEAS["layer"], f"data.path={jsonl('a.jsonl', sentences(60, longest=6))}", "data.layout=documents"]
    train(small(*settings, "train.micro_batch_size=3", "log.plot=true"), "a")
    data, _ = open_data(*settings)
    torch.manual_seed(0)
    net, openings = make_model(resolve(small(*settings))[0]), [[], []]
    for block, seen in zip(net.blocks, openings, strict=True):
        block.mlp.gate.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.sigmoid().flatten()))
    rows = [torch.tensor(rows[i].ids.astype("int64")) for rows, i in data.take(4)]
    loss = F.cross_entropy(torch.cat([net(row[None, :-1])[0] for row in rows]), torch.cat([row[1:] for row in rows]))
    own = [0.5 * (torch.cat(seen) * (1 - torch.cat(seen))).mean() for seen in openings]
    gradients = torch.autograd.grad(loss + sum(own), list(net.parameters()))
    first = history("runs/a")[0]
    assert len({len(row) for row in rows}) > 1
    assert [first["loss"], first["layer/indecision_loss/1"]] == pytest.approx([loss.item(), own[1].item()], rel=1e-5)
    assert first["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-5)
    steered = sum(0.5 * (0.25 - opening) for opening in column("runs/a", "layer/opening/0"))
    assert last_tensors("runs/a")["blocks.0.mlp.offset"] == pytest.approx(steered, rel=1e-5)
    assert Path("runs/a/layers.png").exists()


@pytest.mark.parametrize(
    "objective", ["dpo", *(pytest.param(o, marks=pytest.mark.slow) for o in ("sft", "online_grpo"))]
)
def test_every_objective_carries_a_layers_extras(objective):
    settings = [GATED, f"objective={objective}", few_sums(), "train.max_steps=1"]
    settings += ["rollout.max_tokens=4"] * objective.startswith("online")
    norms = [
        column(train(small(*settings, f"model.args={{weight: {weight}}}"))["folder"], "grad_norm")[0]
        for weight in (0, 99)
    ]
    assert norms[0] != norms[1] and column("runs/tiny", "layer/opening/1")[0] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("optimizer", ["muon", pytest.param("nora_nadamw", marks=pytest.mark.slow)])
def test_buffers_frozen_weights_and_stacks_of_matrices_are_trained_saved_and_counted_rightly(optimizer, capsys):
    Path("mine.py").write_text(EXPERTS)
    settings = ["model.mlp=mine.py:Experts", f"optim.name={optimizer}", "optim.matrix_lr=0.02"]
    train(small(*settings), "straight")
    assert "block matrices             8,192" in (plan := capsys.readouterr().out) and "lr 0.01, decay" in plan
    train(small(*settings, "train.stop_after_step=3"), "broken")
    train(small(*settings), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    assert column("runs/broken", "layer/place/1.0") == [15.5] * 6 and set(column("runs/broken", "layer/place/1.1")) == {
        1
    }
    loaded = open_model("runs/broken", trust_code=True).load()
    assert loaded.blocks[1].mlp.calls == 7 and loaded.blocks[1].mlp.table[9] == pytest.approx(9 / 99)
    standard = resolve(small())[0].model
    assert flops_per_token(standard) - flops_per_token(loaded.config) == 2 * (6 * 2 * 32 * 128 - 7)


@pytest.mark.full
def test_under_ddp_a_layer_may_leave_a_parameter_unused_and_change_a_buffer_in_forward():
    Path("mine.py").write_text(EXPERTS.replace("+= self.training", "+= self.training * (x[0, 0, 0] > 0)"))
    launch("ddp", "straight", "model.mlp=mine.py:Experts")
    for stop in (3, 9):
        launch("ddp", "broken", "model.mlp=mine.py:Experts", f"train.stop_after_step={stop}")
    assert_same_run("runs/straight", "runs/broken")


def test_muon_treats_each_matrix_of_a_stack_as_its_own():
    stack = torch.randn(3, 6, 4)
    models = [torch.nn.ModuleDict({"blocks": torch.nn.ParameterList(p.clone() for p in ps)}) for ps in ([stack], stack)]
    for model in models:
        for p in model.parameters():
            p.grad = p.detach().sin()
        Optimizer(model, OptimConfig(name="muon")).step()
    torch.testing.assert_close(models[0].blocks[0], torch.stack(list(models[1].blocks)))


def test_a_named_optimizer_is_the_same_as_ours_where_both_exist():
    train(small("optim.name=adamw"), "ours")
    train(small("optim.name=torch.optim:AdamW", "optim.betas=0.9,0.95"), "theirs")
    assert column("runs/theirs", "loss") == pytest.approx(column("runs/ours", "loss"), rel=1e-5)


def test_under_lora_the_reference_keeps_the_buffers_that_it_started_with():
    train(small(GATED), "base")
    settings = ["model.init_from=runs/base", "objective=dpo", few_sums(), "optim.lr=0"]
    train(small(*settings), "whole")
    train(small(*settings, "lora.rank=2"), "adapted")
    assert column("runs/adapted", "margin") == pytest.approx(column("runs/whole", "margin"), abs=1e-6)
    assert abs(column("runs/whole", "margin")[-1]) > 1e-5


def test_z_loss_without_its_term_is_pretraining():
    train(small(), "plain")
    train(small(IDEAS["z-loss"][0], "loss.args={weight: 0}"), "zero")
    assert_close_runs("runs/zero", "runs/plain")


def test_a_checkpoint_runs_code_from_outside_experiments_only_when_trusted():
    Path("experiments").mkdir()  # not the checkout's
    shutil.copy(ROOT / "experiments/gated_mlp.py", "experiments/mine.py")
    layer = "model.mlp=experiments/mine.py:GatedMLP"
    train(small(layer), "a")
    train(small("model.init_from=runs/a", layer, "lora.rank=2"), "adapted")
    with open("experiments/mine.py", "a") as file:
        file.write("open('ran', 'w').close()\n")
    for opening in (
        lambda: flatlm.load("runs/a"),
        lambda: flatlm.load("runs/adapted"),
        lambda: train(small("model.init_from=runs/a")),
        lambda: train(small("model.init_from=runs/a", "lora.rank=2"), "adapted", resume=True),
    ):
        with pytest.raises(UserError, match="--trust-code"):
            opening()
    assert not Path("ran").exists()
    assert flatlm.load("runs/adapted", trust_code=True).logits("ab").shape == (2, 257) and Path("ran").exists()


@pytest.mark.parametrize(
    "settings, message",
    [
        (["model.mlp=nowhere.py:A"], "model.mlp.*no file nowhere.py"),
        (["model.mlp=experiments/gated_mlp.py:Gated"], "Did you mean GatedMLP"),
        (["model.attention=torch.nn:Linear"], "subclass of Attention"),
        (["model.block=torch.nn:Linear"], "subclass of Block"),
        (["model.architecture=torch.nn:Linear"], "subclass of Transformer"),
        ([GATED, "model.args={traget: 1}"], "model.args .*traget.*target"),
        (["optim.name=torch.optim:Muon"], "optim.matrices_only"),
        (["optim.name=torch.optim:SGD", "optim.args={lr: 1}"], "Set optim.lr"),
        (["optim.name=nowhere:A"], "no module nowhere"),
        (["loss.args={weight: 1}"], "loss.args has weight.*NextToken"),
        (["objective=mine.py:Kl"], "needs_reference"),
        (["objective=mine.py:Bare"], r"loss must return.*\(sum, count\)"),
        (["objective=mine.py:Learned"], "scale would never be trained"),
        (["objective=mine.py:Odd"], "cannot hold a set"),
        (["loss.args={device: cpu}"], "loss.args has device"),
        ([IDEAS["z-loss"][0], "loss.args.weight=high"], "loss.args.weight is 'high'"),
        (["model.mlp=mine.py:Mean"], "a value for each token"),
        (["model.mlp=mine.py:Unnamed"], "name it size_loss"),
    ],
)
def test_a_mistake_at_a_seam_is_named(settings, message):
    Path("mine.py").write_text(
        "from loss import NextToken\nfrom model import MLP\n"
        "class Kl(NextToken):\n    def loss(self, batch): return self.reference(batch.ids)\n"
        "class Bare(NextToken):\n    def loss(self, batch): return super().loss(batch)[0]\n"
        "class Odd(NextToken):\n    def state_dict(self): return {'seen': {1}}\n"
        "import dataclasses, torch\n@dataclasses.dataclass\n"
        "class Learned(NextToken):\n    scale: object = torch.nn.Parameter(torch.ones(1))\n"
        "class Mean(MLP):\n    def forward(self, x): return x, {'size_loss': x.mean()}\n"
        "class Unnamed(MLP):\n    def forward(self, x): return x, {'size': x.mean(-1)}\n"
    )
    with pytest.raises(UserError, match=message):
        train(small(*settings))


LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text("$ab", max_size=2) | st.just("$tensor")
KEYS = st.integers() | st.text("ab") | st.just("$tuple")


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)))
def test_any_nest_of_state_survives_json(tree):
    tensors = {}
    text = json.dumps(checkpoint.to_json([tree, torch.arange(3)], tensors))
    readers = {key: (lambda value=value: value) for key, value in tensors.items()}
    found, tensor = checkpoint.from_json(json.loads(text), readers, torch.device("cpu"))
    assert found == tree and torch.equal(tensor, torch.arange(3))
