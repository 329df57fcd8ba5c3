"""Checks that run the real training loop, with the configured objective and optimizer, for a few steps.

Each returns what it measured, or raises CheckError with what it saw.
"""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from config import OWN_RATES
from flatlm import extensions
from flatlm.checks.subject import NO_NOISE, CheckError, NotApplicableError, Subject, changed, quiet, same
from flatlm.common.errors import DivergedError, RunError
from flatlm.monitoring.metrics import read_metrics
from model import Transformer
from optim import rules_of
from pretrained import open_model


def gradients(subject: Subject) -> str:
    """In any of several steps, since a weight that starts at zero hides the layers behind it until it has moved."""
    run = subject.run("gradients", {"log.grad_norms": True, "train.max_steps": 6, "schedule.name": "constant"})
    rows = read_metrics(run)
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name.startswith("grad_norm/")]
    if idle := [name for name in names if not any(0 < row.get(name, 0) < math.inf for row in rows)]:
        raise CheckError(f"no usable gradient reaches {', '.join(name.partition('/')[2] for name in idle)}")
    return f"{len(names)} tensors"


def logged(folder: Path) -> Tensor:
    return torch.tensor(
        [[row.get("loss", 0), row.get("grad_norm", 0)] for row in read_metrics(folder)], dtype=torch.float64
    )


@torch.no_grad()
def draws_at_random(subject: Subject) -> bool:
    """In training, with dropout off."""
    model, ids = subject.fresh_model().train(), subject.ids
    before = torch.get_rng_state()
    model(ids)
    return not torch.equal(before, torch.get_rng_state())


def micro_batches(subject: Subject) -> str:
    if draws_at_random(subject):
        raise NotApplicableError("the model makes random draws of its own, which differ with the split of a batch")
    runs = [subject.run(f"micro-{n}", NO_NOISE | {"train.micro_batch_size": n, "train.max_steps": 2}) for n in (1, 4)]
    return same(logged(runs[0]), logged(runs[1]), "losses and gradient norms differ", 1e-3)


def resumes(subject: Subject) -> str:
    noisy = {"model.dropout": 0.1}
    subject.run("resumed", noisy | {"train.stop_after_step": 2})
    runs = [subject.run(name, noisy) for name in ("resumed", "straight")]
    same(logged(runs[0]), logged(runs[1]), "losses differ", 0)
    resumed, straight = (load_file(run / "checkpoint-0000004" / "model.safetensors") for run in runs)
    for name in straight:
        same(resumed[name], straight[name], f"the values of {name} differ", 0)
    return "bit for bit"


@torch.no_grad()
def reloads(subject: Subject) -> str:
    """The trained model is caught as it runs, and compared with the one that its run folder gives."""
    trained = []

    def catch(module: torch.nn.Module, inputs: Any) -> None:
        if isinstance(module, Transformer) and any(p.requires_grad for p in module.parameters()):
            trained.append(module)

    with torch.enable_grad(), torch.nn.modules.module.register_module_forward_pre_hook(catch):
        run = subject.run("to-reload", {"optim.lr": 0.03, "optim.ema_decay": 0})
    reloaded = open_model(str(run), trust_code=True).load()
    return same(reloaded(subject.ids), trained[-1].eval()(subject.ids), "the reloaded logits differ", 1e-5)


def exports(subject: Subject) -> str:
    if not extensions.has("hf"):
        raise NotApplicableError("this copy leaves out flatlm/hf")
    out, export = subject.folder / "exported", extensions.load("export", "this check").export
    try:  # at a high rate, so that the weights move far enough for every layer to count
        run = subject.run("to-export", {"optim.lr": 0.03, "optim.ema_decay": 0})
        difference = export(str(run), out, trust_code=True)
    except RunError as error:
        raise CheckError(error) from None
    return f"within {difference:.0e}, as {json.loads((out / 'config.json').read_bytes())['architectures'][0]}"


def overfits(subject: Subject) -> str:
    """One batch of 4 through the real loop, for up to 300 steps at 3e-3."""
    if "named" in rules_of(subject.config.optim):  # its rates may be on another scale, as Adafactor's and SGD's are
        for rate in (3e-2, 3e-1):
            with contextlib.suppress(CheckError, DivergedError):
                return overfits_at(rate, subject)
    return overfits_at(3e-3, subject)


def overfits_at(rate: float, subject: Subject) -> str:
    changes = {
        "train": {"overfit": True, "batch_size": 4, "max_steps": 300, "compile": False},
        "optim": {"lr": rate, "ema_decay": 0} | dict.fromkeys(OWN_RATES),
        "schedule": {"name": "constant", "warmup_steps": 0},
        "loss.label_smoothing": 0,
        "rollout.temperature": 2,  # With these four, completions differ.
        "rollout.top_k": 0,
        "rollout.top_p": 1,
        "rollout.skip_cut_off": False,
    }
    summary = subject.train(changed(subject.config, quiet(subject.folder), NO_NOISE, changes), f"overfit-{rate}")
    first, last = (summary[name] if summary[name] is not None else math.nan for name in ("first_loss", "final_loss"))
    result = f"first loss {first:.4f}, last loss {last:.4f}, after {summary['steps']} steps"
    if summary["status"] != "overfitted":
        raise CheckError(result)
    return result
