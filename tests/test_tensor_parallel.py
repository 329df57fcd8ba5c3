"""Blocks that are split among real processes, against one process."""

import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SHORT, SMALL, column, jsonl, last_tensors, python, sentences, small
from safetensors.torch import load_file
from test_engines import HARD, assert_close_runs, launcher

from flatlm.common.errors import UserError
from flatlm.distributed import split_probe
from pretrained import open_model
from train import train

GROUPED = ["model.n_heads=4", "model.n_kv_heads=2", "model.activation=swiglu"]
LAYOUTS = {"alone": ("ddp", 2), "fsdp2": ("tensor_parallel", 4)}


def launch(layout, name, *settings, env=None):
    file, processes = LAYOUTS[layout]
    shape = SMALL[-1:] if any("init_from" in setting for setting in settings) else SMALL
    settings = [*shape, *SHORT, "train.timeout_minutes=2", "train.tensor_parallel=2", *settings]
    command = [*launcher(file, "--num_processes", processes), ROOT / "tests" / "worker.py"]
    return python(*command, "--run-name", name, "--resume", "--set", *settings, env=env)


@pytest.mark.in_ci("alone")
@pytest.mark.slow
@pytest.mark.parametrize(
    "layout, more",
    [
        ("alone", "optim.name=adamw model.bias=true"),
        ("fsdp2", "optim.name=muon model.d_mlp=102"),  # whose halves FSDP2 cannot share out evenly
    ],
)
def test_it_trains_as_one_process_does_and_shares_its_checkpoints(layout, more):
    jsonl("rows.jsonl", sentences(130, longest=9))
    settings = [*HARD, *GROUPED, *more.split()]
    train(small(*settings), "one")
    assert min(column("runs/one", "grad_norm")) > 0.3
    train(small(*settings, "train.stop_after_step=1"), "a")
    output = launch(layout, "a", *settings, env={"FAULTS": "signal@17", "REPORT": "1"})
    assert "interrupted at step 17" in output and "tensor parallelism by 2" in output
    train(small(*settings), "a", resume=True)
    assert_close_runs("runs/a", "runs/one")
    for which in ("raw", "average"):
        weights = (open_model(f"runs/{name}", which).load().state_dict() for name in ("a", "one"))
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)

    tensors = last_tensors("runs/one")
    matrices = sum(t.numel() for name, t in tensors.items() if name.startswith("blocks.") and t.ndim == 2)
    expected = (sum(t.numel() for t in tensors.values()) - matrices / 2) / (2 if layout == "fsdp2" else 1)
    weights, state, _ = map(int, Path("rank1.txt").read_text().split())
    assert weights == pytest.approx(expected, rel=0.03)
    assert "muon" in more or state == 3 * weights


@pytest.mark.full
def test_with_dropout_and_in_fp16_a_group_stays_identical_and_follows_one_process():
    settings = ["model.dropout=0.2", "optim.name=adamw", "optim.lr=1e-3"]
    train(small(*settings), "one")
    launch("alone", "a", *settings, "train.precision=fp16", env={"REPORT": "1"})
    whole = [load_file(f"rank{rank}.safetensors") for rank in (0, 1)]
    assert "blocks.0.attention.key_norm.weight" in whole[0]
    torch.testing.assert_close(*whole, atol=0, rtol=0)
    assert column("runs/a", "grad_norm") == pytest.approx(column("runs/one", "grad_norm"), rel=0.01)


@pytest.mark.full
def test_the_plan_knows_that_the_blocks_are_split():
    def planned(size):
        settings = ["model.depth=24", "optim.name=adamw", "train.batch_size=1", f"train.tensor_parallel={size}"]
        output = python(*launcher("ddp"), ROOT / "train.py", "--dry-run", "--set", *settings)
        return float(re.search(r"about ([\d.]+) GB", output)[1])

    assert planned(2) / planned(1) == pytest.approx(0.52, abs=0.02)


@pytest.mark.parametrize(
    "settings, message",
    [
        ("model.n_heads=4 model.n_kv_heads=2", r"key-value heads \(2\).*: 1, 2$"),
        ("model.n_heads=4 model.d_mlp=99", r"\(99\).*: 1$"),
        ("optim.name=torch.optim:Adafactor", "cannot split the state of"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_sizes_that_work(settings, message):
    with pytest.raises(UserError, match=message):
        split_probe.check_sizes(small(*settings.split(), "train.tensor_parallel=4"))


def test_too_few_processes_and_deepspeed_are_refused(monkeypatch):
    with pytest.raises(UserError, match="must divide the number of processes, 1"):
        train(small("train.tensor_parallel=2"))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(UserError, match="can only be 1"):
        train(small("train.tensor_parallel=2", "optim.name=adamw"))
