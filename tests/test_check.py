"""check.py passes on the code as it is, and each of its lines catches a bug planted in a copy."""

from pathlib import Path

import pytest
from helpers import IS_WHOLE, ROOT, SMALL, edited_copy, python

from config_io import load_config
from flatlm.checks.fixture import Fixture, shrink
from flatlm.checks.invariants import CHECKS, outcome, run_check
from train import train

FORWARD = "        y, attention_extras = "
BUGS = {
    "shift": ("data.py", "ids[:-1], ids[1:]", "ids[:-1], ids[:-1]"),
    "repeat": ("model.py", "self.config.attention_dropout if self.training else 0.0", "0.1"),
    "causal": ("flatlm/layers/kernels/attention.py", "is_causal=causal", "is_causal=False"),
    "leaks": ("model.py", "self.attend(q, k, v, where.visible)", "self.attend(q, k, v, masks.Visible())"),
    "first-loss": ("model.py", "weight.normal_(std=std)", "weight.normal_()"),
    "gradients": ("model.py", "self.mlp(self.mlp_norm(x)", "self.mlp(self.attention_norm(x)"),
    "cache": ("flatlm/layers/masks.py", "positions = cache.advance(ids)", "positions = 0 * cache.advance(ids)"),
    "twins": (
        "flatlm/layers/kernels/cpu.py",
        "    if x.numel() and is_large_fp32(x, weight):\n",
        "    if x.numel() and is_large_fp32(x, weight):\n        x = 2 * x\n",
    ),
    "micro-batch": ("loss.py", "batch.count, **options), {}", "batch.count, **options) / batch.count, {}"),
    "resume": (
        "model.py",
        FORWARD,
        f"        self.calls = getattr(self, 'calls', 0) + 1\n        x = x * min(1, self.calls / 9)\n{FORWARD}",
    ),
    "reload": (
        "model.py",
        FORWARD,
        f"        self.gain = 2 if self.training else getattr(self, 'gain', 1)\n        x = x * self.gain\n{FORWARD}",
    ),
    "export": ("flatlm/hf/fork.py", "logits = self.model(", "logits = 2 * self.model("),
    "coordinates": ("model.py", "temperature * self.config.width_ratio", "temperature"),
    "overfit": ("train.py", "optimizer.step()", "optimizer.zero_grad(), optimizer.step()"),
}
HEAD = """import torch
from model import Linear, Transformer
from loss import NextToken

class TwoHeads(Transformer):
    def __init__(self, config, place=lambda block: block):
        super().__init__(config, place)
        self.second = Linear(config.d_model, 1, False, 0.02)

class UsesBoth(NextToken):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + self.model(batch.ids, on_hidden=lambda model, x: model.second(x).square().sum()), metrics
"""


@pytest.mark.parametrize(
    ("overrides", "skipped"),
    [
        (["seed=0"], {"coordinates"}),
        pytest.param(["model.window=512", "model.window_pattern=SSSL"], {"coordinates"}, marks=pytest.mark.full),
        pytest.param(["objective=online_grpo"], {"coordinates"}, marks=pytest.mark.full),
    ],
)
def test_everything_passes_and_only_what_does_not_apply_is_skipped(overrides, skipped, tmp_path):
    subject = Fixture(shrink(load_config(None, overrides)), train, tmp_path)
    lines = {name: outcome(name, subject) for name in CHECKS}
    skipped = skipped if IS_WHOLE else skipped | {"export"}
    assert {n: status for n, (status, _) in lines.items() if status != "ok"} == dict.fromkeys(skipped, "skip"), lines


@pytest.mark.parametrize(("objective", "status"), [("heads.py:UsesBoth", "ok"), ("pretrain", "FAIL")])
def test_gradients_are_those_of_the_configured_objective_and_architecture(objective, status, tmp_path):
    Path("heads.py").write_text(HEAD)
    config = load_config(
        None, ["model.architecture=heads.py:TwoHeads", f"objective={objective}", "model.zero_init=true"]
    )
    found, line = outcome("gradients", Fixture(shrink(config), train, tmp_path))
    assert found == status and ("reaches second.weight." in line) == (status == "FAIL")


IDEAS = """import torch
import torch.nn.functional as F
from model import Attention, Transformer
from loss import NextToken

class WrongSign(NextToken):
    def loss(self, batch):
        return self.model(batch.ids, batch.targets).sum(), {}

class Unshifted(NextToken):
    def loss(self, batch):
        return -self.model(batch.ids, batch.ids).sum(), {}

class HasAFloor(NextToken):
    def loss(self, batch):
        return F.cross_entropy(self.model(batch.ids).mT, batch.targets, reduction="sum", label_smoothing=0.1), {}

class StochasticDepth(Transformer):
    def run_blocks(self, x, run):
        return run(0, x) if self.training and torch.rand(()) < 0.3 else super().run_blocks(x, run)

class UnusedKeys(Attention):
    def attend(self, q, k, v, visible):
        return super().attend(q, q, v, visible)
"""


@pytest.mark.parametrize(
    ("setting", "check", "status"),
    [
        pytest.param("objective=ideas.py:WrongSign", "overfit", "FAIL", marks=pytest.mark.full),
        pytest.param("objective=ideas.py:Unshifted", "overfit", "FAIL", marks=pytest.mark.full),
        pytest.param("objective=ideas.py:HasAFloor", "overfit", "ok", marks=pytest.mark.full),
        ("model.architecture=ideas.py:StochasticDepth", "micro-batch", "skip"),
        ("model.attention=ideas.py:UnusedKeys", "twins", "ok"),
    ],
)
def test_a_users_idea_is_judged_by_what_it_does(setting, check, status, tmp_path):
    Path("ideas.py").write_text(IDEAS)
    found, line = outcome(check, Fixture(shrink(load_config(None, [setting, "optim.name=adamw"])), train, tmp_path))
    assert found == status and f"[{check}]" in line, line


@pytest.mark.full
def test_every_recipe_from_scratch_still_trains_when_shrunken(tmp_path):
    recipes = {path.stem: load_config(path) for path in (ROOT / "configs").glob("*.yaml")}
    from_scratch = {name: config for name, config in recipes.items() if not config.model.init_from}
    assert "shakespeare-record" in from_scratch
    for name, config in from_scratch.items():
        assert run_check("resume", Fixture(shrink(config), train, tmp_path / name)), name


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKS if IS_WHOLE or name != "export"])
def test_a_planted_bug_is_caught(name):
    setting = {"coordinates": "model.base_width=64", "export": "model.norm=layernorm"}.get(name, "seed=0")
    fork = edited_copy("fork", *BUGS[name])
    (file := fork / "flatlm/checks/coordinate_check.py").write_text(f"{file.read_text()}SEEDS = 1")  # for speed
    output = python(fork / "check.py", "--only", name, "--set", setting, "optim.name=adamw", status=1)
    assert f"FAIL  {CHECKS[name][0]}" in output and "Likely cause" in output and "Error" not in output
    assert "0 ok or skipped, 1 failed" in output


@pytest.mark.full
def test_overfit_tiny_fails_on_a_model_that_cheats():
    output = python(edited_copy("fork", *BUGS["causal"]) / "train.py", "--overfit_tiny", "--set", *SMALL, status=1)
    assert "FAIL  no position sees the future" in output and not Path("runs").exists()


@pytest.mark.slow
def test_dropout_left_on_is_not_blamed_on_the_mask_and_an_exception_is_shown_once():
    output = python(edited_copy("noisy", *BUGS["repeat"]) / "check.py", "--only", "causal", status=1)
    assert "self.training" in output and "causal mask" not in output
    fork = edited_copy("broken", "model.py", FORWARD, f"        x.nothing\n{FORWARD}")
    output = python(fork / "check.py", "--only", "causal", "cache", "twins", status=1)
    assert output.count("ERROR") == 3 and output.count("    x.nothing") == 1 and "Likely cause" not in output
