import json
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    IS_WHOLE,
    ROOT,
    SHORT,
    SMALL,
    assert_same_run,
    column,
    first_step,
    jsonl,
    last_tensors,
    open_data,
    python,
    sentences,
    shared,
    small,
)

import model
from config_io import load_config
from flatlm.common.errors import RunError, UserError
from flatlm.models.building import make_model, outline
from flatlm.setup.resolve_config import resolve
from loss import NextToken
from pretrained import open_model
from train import train


def test_the_loop_matches_a_plain_pytorch_loop():
    settings = [f"data.path={jsonl('a.jsonl', sentences(60, longest=8))}", "data.layout=documents", "optim.name=adamw"]
    settings += ["schedule.name=constant", "schedule.warmup_steps=3", "optim.grad_clip=0.5", "train.micro_batch_size=3"]
    train(small(*settings), "a")
    (data, _), config = open_data(*settings), resolve(small(*settings))[0]
    torch.manual_seed(0)
    net = make_model(config)
    groups = [
        {"params": [p for p in net.parameters() if (p.ndim == 2) == flag], "weight_decay": 0.1 * flag}
        for flag in (1, 0)
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups, betas=(0.9, 0.95)), [], []
    for t in range(6):
        for group in optimizer.param_groups:
            group["lr"] = config.optim.lr * min(1, (t + 1) / 3)
        rows = [torch.tensor(rows[i].ids.astype("int64")) for rows, i in data.take(4)]
        loss = F.cross_entropy(
            torch.cat([net(row[None, :-1])[0] for row in rows]), torch.cat([row[1:] for row in rows])
        )
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 0.5
    assert column("runs/a", "loss") == pytest.approx(losses, rel=1e-4)
    assert column("runs/a", "grad_norm") == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("ema", [0, 0.9])
def test_the_best_checkpoint_earns_its_score_on_every_token(ema):
    Path("val.txt").write_text(text := "é" + " ".join(sentences(3, 5)), encoding="utf-8")
    summary = train(
        small("data.val_path=val.txt", "eval.max_batches=null", "eval.interval=2", f"optim.ema_decay={ema}"), "a"
    )
    net, ids = open_model("runs/a").load(), torch.tensor(list(text.encode()))
    logits = torch.cat([net(window[None])[0] for window in ids[:-1].split(32)])
    loss = F.cross_entropy(logits, ids[1:]).item()
    assert summary["best_val_loss"] == pytest.approx(loss, rel=1e-5) == min(column("runs/a", "val_loss"))
    assert summary["best_val_bits_per_byte"] == pytest.approx(loss / math.log(2), rel=1e-5)
    assert torch.equal(last_tensors("runs/a")["norm.weight"], open_model("runs/a", "raw").read("norm.weight"))


def test_validating_and_sampling_do_not_disturb_training():
    noisy = ["model.dropout=0.2", "optim.ema_decay=0.9"]
    train(small(*noisy, "eval.interval=1"), "often")
    train(small(*noisy, "log.sample_interval=0"), "never")
    assert column("runs/often", "loss") == column("runs/never", "loss")


def test_the_run_folder_is_complete_repeats_and_is_never_overwritten():
    for _ in range(2):
        train(small("log.plot=true", "log.interval=4", "model.attention=scored"))
    files = {"config.yaml", "metrics.csv", "summary.json", "loss.png", "scalars.png", "samples.txt", "train.log"}
    assert files | {"checkpoint-best", "checkpoint-0000006"} <= {path.name for path in Path("runs/tiny-2").iterdir()}
    summary = json.loads(Path("runs/tiny/summary.json").read_text())
    assert (summary["steps"], summary["tokens"], summary["world_size"]) == (6, 6 * 4 * 32, 1)
    assert column("runs/tiny", "step") == [4, 6] and column("runs/tiny", "scalar/blocks.1.attention.fatigue")
    train(load_config("runs/tiny/config.yaml"), "again")
    assert_same_run("runs/tiny", "runs/again")
    with pytest.raises(UserError, match="--resume"):
        train(small(), "again")


def test_budgets_and_intervals_in_tokens_epochs_and_minutes():
    Path("a.txt").write_text("x" * (32 * 10 + 1))
    Path("b.txt").write_text("other text")
    data = ["data.path=a.txt", "data.val_path=b.txt"]
    assert train(small(*data, "train.max_tokens=300"))["steps"] == 3
    with pytest.raises(UserError, match="warm-up"):
        train(small(*data, "train.max_tokens=300", "schedule.warmup_steps=9"))
    train(small(*data, "train.epochs=3", "eval.interval_epochs=1", "checkpoint.interval_epochs=2"), "a")
    assert len(column("runs/a", "val_loss")) == 3 and column("runs/a", "epoch")[-1] == pytest.approx(3.2)
    assert sorted(p.name[-1] for p in Path("runs/a").glob("checkpoint-0*")) == ["5", "8"]
    summary = train(small("train.max_minutes=1e-9"))
    assert (summary["status"], summary["steps"]) == ("out of time", 1) and summary["final_val_loss"]


def spoil(monkeypatch, factors):
    """Multiply the loss of the given forward passes."""
    real, calls = NextToken.loss, iter(range(1, 999))
    monkeypatch.setattr(NextToken, "loss", lambda self, b: (real(self, b)[0] * factors.get(next(calls), 1), {}))


def test_a_bad_step_is_skipped_and_a_spike_warns(monkeypatch, capsys):
    spoil(monkeypatch, {3: math.nan, 13: 1000})
    summary = train(small("train.max_steps=14", "checkpoint.interval=1", "checkpoint.keep=99"), "a")
    assert summary["skipped_steps"] == 1 and math.isfinite(summary["final_val_loss"])
    said = capsys.readouterr().err
    assert "step 3 skipped" in said and "optim.lr" in said and "step 13: gradient norm" in said


def test_divergence_stops_the_run_and_keeps_the_good_checkpoint(monkeypatch):
    spoil(monkeypatch, dict.fromkeys(range(3, 99), math.inf))
    with pytest.raises(RunError, match="diverged"):
        train(small("train.max_steps=20", "checkpoint.interval=1", "checkpoint.keep=1"), "a")
    assert [p.name for p in Path("runs/a").glob("checkpoint-*")] == ["checkpoint-0000002"]
    assert all(tensor.isfinite().all() for tensor in last_tensors("runs/a").values())


def test_out_of_memory_names_the_keys(monkeypatch):
    monkeypatch.setattr(NextToken, "loss", lambda self, batch: torch.empty(2**50))
    with pytest.raises(RunError, match="train.micro_batch_size"):
        train(small())


def test_gradient_norms_name_an_unused_parameter(monkeypatch, capsys):
    monkeypatch.setattr(model.MLP, "forward", lambda self, x: x)
    train(small("log.grad_norms=true", "log.metrics=grad_norm/*"), "a")
    assert "no gradient for blocks.0.mlp.up.weight" in capsys.readouterr().err
    assert column("runs/a", "grad_norm/head.weight")[0] > 0 and not column("runs/a", "val_perplexity")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_resumes(precision):
    train(small("optim.lr=1e-3"), "full")
    train(small("optim.lr=1e-3", f"train.precision={precision}"), "half")
    for stop in (3, 9):
        train(small("optim.lr=1e-3", f"train.precision={precision}", f"train.stop_after_step={stop}"), "b", resume=True)
    assert (
        column("runs/full", "loss")
        != column("runs/half", "loss")
        == pytest.approx(column("runs/full", "loss"), rel=0.01)
    )
    assert column("runs/half", "grad_norm") == pytest.approx(column("runs/full", "grad_norm"), rel=0.05)
    assert_same_run("runs/half", "runs/b")


def test_fp16_overflow_lowers_the_scale_and_is_no_divergence(monkeypatch, capsys):
    spoil(monkeypatch, dict.fromkeys(range(99), 1e4))
    summary = train(small("train.precision=fp16", "train.max_steps=30", "train.max_skipped_steps=2"))
    assert 2 < summary["skipped_steps"] < 25 and "fp16 overflowed" in capsys.readouterr().out


@pytest.mark.parametrize("steps, first, last", [(6, 3, 5), (3, 3, 3), (2, 2, 2)])
def test_the_profiler_covers_training_steps_alone_however_short_the_run(steps, first, last):
    train(small("train.profile=true", f"train.max_steps={steps}"), "a")
    table = Path("runs/a/profile.txt").read_text()
    assert table.startswith(f"Steps {first} to {last}\n") and "aten::" in table
    names = [event["name"] for event in json.loads(Path("runs/a/profile.json").read_bytes())["traceEvents"]]
    assert names.count("aten::embedding") == names.count("aten::embedding_backward") == last - first + 1


@pytest.mark.slow
def test_compiled_training_follows_eager():
    for name in ("true", "false"):
        python("train.py", "--run-name", name, "--set", *SMALL, *SHORT, f"train.compile={name}")
    assert column("runs/true", "loss") == pytest.approx(column("runs/false", "loss"), rel=1e-4)


@pytest.mark.full
def test_overfit_tiny_passes_and_leaves_nothing():
    assert "first loss" in python("train.py", "--overfit_tiny") and not list(Path().iterdir())


@pytest.mark.full
def test_accelerate_launch_uses_every_core_and_generate_continues(monkeypatch):
    from flatlm.common import hardware

    monkeypatch.delenv("OMP_NUM_THREADS")
    output = python("-m", "accelerate.commands.launch", ROOT / "train.py", "--set", *SMALL, *SHORT)
    assert f"threads {hardware.cores()}," in output and "next: python generate.py runs/tiny" in output
    texts = [
        python("generate.py", "runs/tiny", "--prompt", "The ", "--max-tokens", 40, "--seed", seed) for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("The ")


@pytest.mark.in_ci("124m", "3b", "moe", "sft", "reward")
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_every_shipped_config_has_a_plan_that_names_its_class_in_transformers(name, capsys):
    has_demo = "\ndemo:" in (ROOT / "configs" / f"{name}.yaml").read_text()
    train(load_config(name, [] if has_demo else ["data.path=builtin:python"], demo=has_demo), dry_run=True)
    plan, warnings = capsys.readouterr()
    assert bool(re.search("ForCausalLM|GPT2LMHeadModel|ForSequenceClassification", plan)) == IS_WHOLE
    assert "no effect" not in warnings
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_25m_config_refuses_another_size_or_tokenizer():
    assert sum(p.numel() for p in outline(resolve(load_config("25m", demo=True))[0].model).parameters()) == 25_000_000
    for override, message in [("model.n_layers=5", "25,000,000"), ("data.tokenizer=byte", "257 tokens")]:
        with pytest.raises(UserError, match=message):
            resolve(load_config("25m", [override], demo=True))


def test_the_character_model_has_its_published_size():
    config = resolve(load_config("3m-char", [f"data.path={shared('tinyshakespeare.txt')}"]))[0]
    assert sum(p.numel() for p in outline(config.model).parameters()) == 3_192_832


def test_short_windows_are_the_same_tokens_in_more_rows_and_resume_across_their_end():
    short = ["schedule.short_steps=3", "schedule.short_len=8"]
    train(small(*short), "straight")
    train(small(*short, "train.stop_after_step=2"), "broken")
    train(small(*short), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    train(small("optim.lr=0"), "long")
    assert first_step(small(*short))[2][0].ids.shape == (16, 8)
    train(small(*short, "optim.lr=0"), "cut")
    cut, long = column("runs/cut", "loss"), column("runs/long", "loss")
    assert cut[3:] == long[3:] and cut[:3] != long[:3] == pytest.approx(cut[:3], abs=0.05)
