"""Models that say `causal = False`, and experiments/diffusion.py."""

import itertools
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, column, export, jsonl, random_model, sentences, small
from test_engines import launch

import flatlm
import generate
from data import stack
from flatlm import extensions
from flatlm.checks.invariants import CHECKS, Fixture, first_cheat, outcome, shrink
from flatlm.common import named
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Example
from flatlm.tokenizer import byte_tokenizer
from flatlm.training.validation import loss_key
from train import train

LAYERS = {"architecture": "experiments/diffusion.py:Denoiser", "attention": "experiments/diffusion.py:Bidirectional"}
OBJECTIVE = "experiments/diffusion.py:MaskedDiffusion"
MODEL = [f"model.{slot}={name}" for slot, name in LAYERS.items()]
DIFFUSION = [*MODEL, f"objective={OBJECTIVE}"]
CPU = torch.device("cpu")


def objective_for(model, **args):
    config = small(*DIFFUSION)
    config.model = random_model(**LAYERS).config
    return named.find(OBJECTIVE, "objective")(config, byte_tokenizer(), model, None, CPU, **args)


def text():
    return [f"data.path={jsonl('a.jsonl', sentences(120))}", "data.val_fraction=0.2", "eval.max_batches=null"]


def command(monkeypatch, module, *flags):
    monkeypatch.setattr(sys, "argv", ["", *flags])
    module.main()


def scores(monkeypatch, *flags):
    command(monkeypatch, extensions.load("eval", "eval.py"), *flags, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())


@pytest.mark.slow
@torch.no_grad()
def test_the_loss_is_on_average_the_likelihood_over_all_orders_and_bounds_the_mixture():
    model, ids = random_model(**LAYERS), torch.tensor([5, 9, 7])
    model.head.weight *= 5
    by_order = []
    for order in itertools.permutations(range(3)):
        known = torch.full((3,), -1)
        by_order.append(0.0)
        for position in order:
            by_order[-1] -= model(known[None])[0, position].log_softmax(-1)[ids[position]].item()
            known[position] = ids[position]
    batch, objective = stack([Example(np.array([5, 9, 7, 1]))], 3), objective_for(model)
    draws = np.array([objective.negative_elbo(batch, [seed]).item() for seed in range(500)])
    assert abs(draws.mean() - np.mean(by_order)) < 3 * draws.std() / 500**0.5 < 0.05 * draws.mean()
    assert np.mean(by_order) > -math.log(np.exp(-np.array(by_order)).mean())


@torch.no_grad()
def test_a_token_sees_its_whole_document_and_neither_another_nor_padding():
    model, ids = random_model(**LAYERS), torch.randint(256, (1, 12))
    apart = torch.cat([model(ids[:, :5]), model(ids[:, 5:])], 1)
    torch.testing.assert_close(model(ids, lengths=(5, 7)), apart)
    assert not torch.allclose(model(ids)[:, 0], apart[:, 0], atol=1e-3)
    objective, examples = objective_for(model), [Example(np.arange(9)), Example(np.arange(20, 24))]
    alone = sum(objective.negative_elbo(stack([example], len(example.ids) - 1), [1]) for example in examples)
    torch.testing.assert_close(objective.negative_elbo(stack(examples, 12), [1]), alone)


def test_the_sampler_keeps_the_most_confident_prediction_first():
    seen, sharpness = [], torch.tensor([0.0, 1, 3, 2])

    def model(ids):
        seen.append(ids[0].tolist())
        return (torch.eye(4, 257) * sharpness[:, None])[None]

    assert objective_for(model).generate([9], 3, lambda logits: logits.argmax(-1)) == [1, 2, 3]
    assert seen == [[9, -1, -1, -1], [9, -1, 2, -1], [9, -1, 2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["data.document_attention=true", "data.layout=documents"])
def test_it_resumes_exactly_whatever_the_micro_batch_and_eval_py_agrees(layout, monkeypatch, capsys):
    settings = [*DIFFUSION, *text(), layout, "train.max_steps=4", "eval.interval=2"]
    summary = train(small(*settings), "whole")
    train(small(*settings, "train.stop_after_step=3"), "resumed")
    train(small(*settings), "resumed", resume=True)
    assert_same_run("runs/whole", "runs/resumed")
    train(small(*settings, "train.micro_batch_size=1"), "split")
    for name in ("loss", "grad_norm", "val_loss"):
        assert column("runs/split", name) == pytest.approx(column("runs/whole", name), rel=1e-4)
    found = scores(monkeypatch, "runs/whole")
    assert "upper bounds" in capsys.readouterr().err
    assert [found["loss"], found["bits_per_byte"]] == pytest.approx(
        [summary["best_val_loss"], summary["best_val_bits_per_byte"]], rel=1e-6
    )


@pytest.mark.slow
def test_every_command_generates_by_the_objective_or_refuses(monkeypatch, capsys):
    train(small(*DIFFUSION, *text(), "log.sample_prompt=the", "log.sample_tokens=40", "eval.interval=0"), "a")
    lm = flatlm.load("runs/a")
    expected = lm.generate("the", 40)
    assert "the" in Path("runs/a/samples.txt").read_text(encoding="utf-8")
    ids = objective_for(lm.model).generate(list(b"the"), 40, lambda logits: logits.argmax(-1))
    assert lm.generate("the", 40, temperature=0) == lm.generate("the", 40, top_k=1) == lm.tokenizer.decode(ids)
    assert lm.generate("the", 40, seed=1) != expected
    capsys.readouterr()
    generate.show("the" + expected)
    shown = capsys.readouterr().out
    command(monkeypatch, generate, "runs/a", "--prompt", "the", "--max-tokens", "40")
    assert capsys.readouterr().out == shown
    command(monkeypatch, generate, "runs/a", "--prompt", "the", "--max-tokens", "40", "--set", "loss.args.per_pass=8")
    assert capsys.readouterr().out != shown

    chats = jsonl("chats.jsonl", [{"question": "a", "answer": "b"}] * 30)
    for use in [
        lambda: lm.chat("Hi"),
        lambda: command(monkeypatch, generate, "runs/a", "--chat", "--prompt", "Hi"),
        lambda: command(monkeypatch, generate, "runs/a", "--data", chats, "--out", "out.jsonl"),
        lambda: scores(monkeypatch, "runs/a", "--by-position"),
        lambda: scores(monkeypatch, "runs/a", "--data", chats),
        lambda: scores(monkeypatch, "runs/a", "--data", chats, "--rewards", "exact_match"),
        lambda: export("runs/a", Path("out")),
        lambda: extensions.load("flatlm.lab.data_report", "--step").step_documents(small(*text()), 1, "runs/a"),
        lambda: train(small("objective=distill", "loss.teacher=runs/a")),
        *(
            lambda name=name: train(small("model.init_from=runs/a", f"objective={name}", "rollout.max_tokens=4"))
            for name in ("pretrain", "sft", "dpo", "online_grpo", "experiments/z_loss.py:ZLoss")
        ),
    ]:
        with pytest.raises(UserError, match="causal = False"):
            use()


@pytest.mark.slow
def test_an_objective_outside_experiments_runs_only_if_it_is_trusted(monkeypatch):
    shutil.copy(ROOT / "experiments/diffusion.py", "mine.py")
    summary = train(small(*MODEL, *text(), "objective=mine.py:MaskedDiffusion", "train.max_steps=1"), "a")
    Path("mine.py").write_text(Path("mine.py").read_text() + "\nopen('ran', 'w').close()\n")
    for use in (lambda: flatlm.load("runs/a"), lambda: command(monkeypatch, generate, "runs/a")):
        with pytest.raises(UserError, match="--trust-code"):
            use()
    with pytest.raises(UserError, match="--trust-code"):
        scores(monkeypatch, "runs/a")
    assert not Path("ran").exists()
    assert scores(monkeypatch, "runs/a", "--trust-code")["loss"] == pytest.approx(summary["final_val_loss"])


SUBCLASSES = """
from loss import NextToken
class Trains(NextToken):
    def loss(self, batch):
        return 2 * super().loss(batch)[0], {}
class Validates(NextToken):
    def validate(self, batches, number):
        nats, count = super().validate(batches, number)["loss"]
        return {"loss": (nats / (2 + number), count)}
class Declares(Validates):
    comparison_key = staticmethod(NextToken.comparison_key)
"""


def test_a_class_that_changes_the_validation_has_a_loss_of_its_own_unless_it_says_otherwise():
    Path("mine.py").write_text(SUBCLASSES)
    names = ["mine.py:Trains", "mine.py:Validates", "mine.py:Declares", OBJECTIVE]
    assert [loss_key(small(f"objective={name}")) == loss_key(small()) for name in names] == [True, False, True, False]


@pytest.mark.slow
def test_eval_py_needs_trust_only_for_an_objective_with_a_loss_of_its_own(monkeypatch):
    Path("mine.py").write_text(SUBCLASSES)
    for name, flags in [("Trains", []), ("Validates", ["--trust-code"])]:
        summary = train(small(f"objective=mine.py:{name}", *text(), "train.max_steps=1"), name)
        assert scores(monkeypatch, f"runs/{name}", *flags)["loss"] == pytest.approx(summary["final_val_loss"])
    with pytest.raises(UserError, match="--trust-code"):
        scores(monkeypatch, "runs/Validates")


@pytest.mark.slow
def test_check_py_passes_it_and_still_fails_a_model_that_does_not_declare_itself():
    subject = Fixture(shrink(small(*DIFFUSION)), train, Path())
    outcomes = {name: outcome(name, subject) for name in CHECKS}
    unpassed = {name: status for name, (status, _) in outcomes.items() if status != "ok"}
    assert unpassed == dict.fromkeys(["causal", "cache", "export", "coordinates"], "skip"), outcomes
    assert "[causal]" in first_cheat(small(MODEL[1]), train)
    unfixed = (
        (ROOT / "experiments/diffusion.py").read_text().replace("self.device), [])", "self.device), [next(CALLS)])")
    )
    Path("mine.py").write_text(unfixed + "CALLS = iter(range(99))")
    assert "`validate`" in first_cheat(small(*MODEL, "objective=mine.py:MaskedDiffusion"), train, ["repeat"])


@pytest.mark.slow
@pytest.mark.in_ci("fsdp2")
@pytest.mark.parametrize(("engine", "parts"), [("fsdp2", 1), ("ddp", 2)])
def test_two_processes_give_the_same_losses_sample_and_flops(engine, parts):
    settings = [*DIFFUSION, *text(), "data.document_attention=true", "train.max_steps=3", "eval.max_batches=2"]
    settings += ["optim.name=adamw", "optim.lr=0.001"]
    alone = train(small(*settings), "one")
    launch(engine, "two", *settings, f"train.context_parallel={parts}")
    for name in ("loss", "val_loss"):
        assert column("runs/two", name) == pytest.approx(column("runs/one", name), rel=1e-4)
    assert Path("runs/two/samples.txt").read_bytes() == Path("runs/one/samples.txt").read_bytes()
    flops = json.loads(Path("runs/two/summary.json").read_text())["flops_per_token"]
    assert flops == pytest.approx(alone["flops_per_token"])
