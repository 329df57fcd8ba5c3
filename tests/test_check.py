"""check.py passes on the code as it is, and each of its lines catches a bug planted in a copy."""

from pathlib import Path

import pytest
from helpers import SMALL, edited_copy, python

from checks import CHECKS, Subject, run_check, shrink
from config_io import load_config
from train import train

FORWARD = "        x = x + self.dropout(self.attention("
BUGS = {
    "shift": ("batches.py", "ids[:-1], ids[1:] if", "ids[:-1], ids[:-1] if"),
    "causal": ("ops.py", "is_causal=causal", "is_causal=False"),
    "leaks": ("model.py", "self.attend(q, k, v, where.visible)", "self.attend(q, k, v, None)"),
    "first-loss": ("model.py", "weight.normal_(std=std)", "weight.normal_()"),
    "gradients": ("model.py", "self.mlp(self.mlp_norm(x))", "self.mlp(self.attention_norm(x))"),
    "cache": ("model.py", "positions = queries.T", "positions = queries.T - cached"),
    "twins": ("ops.py", "ctx.saved_tensors[0], value=2)", "ctx.saved_tensors[0], value=1)"),
    "micro-batch": ("objectives.py", "weights, **options), {}", "weights, **options) / batch.count, {}"),
    "resume": (
        "model.py",
        FORWARD,
        f"        self.calls = getattr(self, 'calls', 0) + 1\n        x = x * min(1, self.calls / 9)\n{FORWARD}",
    ),
    "export": ("model.py", "return x + self.dropout(self.mlp(", "return x + 0.5 * self.dropout(self.mlp("),
    "overfit": (
        "engine.py",
        "            self.stepper.step()",
        "            self.model.zero_grad()\n            self.stepper.step()",
    ),
}


@pytest.mark.parametrize("overrides", ["seed=0", "model.attention=scored", "objective=online_grpo"])
def test_everything_passes(overrides, tmp_path, capsys):
    subject = Subject(shrink(load_config(None, [overrides])), train, tmp_path)
    assert all([run_check(name, subject) for name in CHECKS]), capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_a_planted_bug_is_caught(name):
    output = python(edited_copy("fork", *BUGS[name]) / "check.py", "--only", name, status=1)
    assert f"FAIL  {CHECKS[name][0]}" in output and "Likely cause" in output and "Error" not in output


@pytest.mark.slow
def test_overfit_tiny_fails_on_a_model_that_cheats():
    output = python(edited_copy("fork", *BUGS["causal"]) / "train.py", "--overfit_tiny", "--set", *SMALL, status=1)
    assert "FAIL  no position sees the future" in output and not Path("runs").exists()
