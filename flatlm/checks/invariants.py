"""The invariants that a language model must satisfy, as checked by check.py, --overfit_tiny and ablate.py.

Each check returns a description of what it measured, or raises CheckError. A check that trains uses the real loop.
"""

import contextlib
import json
import math
import tempfile
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from config import OWN_RATES, Config
from data import Data, Splitter
from flatlm import extensions
from flatlm.checks import coordinate_check
from flatlm.checks.fixture import LENGTH, NO_NOISE, NO_TEACHER, Fixture, Train, changed, shrink
from flatlm.common.console import say, silence
from flatlm.common.errors import DivergedError, RunError, UserError
from flatlm.dataset.examples import NEW_SEQUENCE, TRAINED
from flatlm.layers import fast, masks
from flatlm.layers.head import IGNORE
from flatlm.layers.kernels.attention import attention
from flatlm.layers.kv_cache import KVCache
from flatlm.models.building import builder_of, is_causal
from flatlm.models.sampling import Sampler
from flatlm.monitoring.metrics import read_metrics
from flatlm.setup.resolve_config import resolve
from flatlm.training.validation import refuse_next_token_uses
from loss import make_objective
from model import Transformer
from optim import rules_of
from pretrained import open_model

CHECKS: dict[str, tuple[str, Callable[[Fixture], str], str]] = {}
# These checks compare two calls of the model, so they also fail whenever the "repeat" check does.
NEED_DETERMINISM = {"shift", "causal", "leaks", "cache", "twins", "reload", "export"}
HIGH_LR = {"optim.lr": 0.03, "optim.ema_decay": 0}  # The weights move far enough for every layer to affect the logits.


class CheckError(Exception):
    """A check has failed. The message says what the check observed."""


class NotApplicableError(Exception):
    """A check does not apply to this config. The message says why."""


def check(name: str, claim: str, cause: str) -> Callable[[Any], Any]:
    """Register a check under its name for --only, with what must hold and the likely cause if it does not."""
    return lambda function: CHECKS.setdefault(name, (claim, function, cause))[1]


def same(found: Tensor, expected: Tensor, what: str, tolerance: float = 1e-4) -> str:
    """Raise CheckError, saying `what`, if the largest difference exceeds `tolerance`, relative to `expected`."""
    difference = float((found - expected).detach().abs().max() / expected.detach().abs().max().clamp(min=1e-9))
    if not difference <= tolerance:
        raise CheckError(f"{what} (relative difference {difference:.1e})")
    return f"within {difference:.0e}"


@check("shift", "targets are the next tokens", "the shift in data.py is missing, or is repeated in the loss")
def shifts(fixture: Fixture) -> str:
    """Check that a batch's targets are the next tokens, and that the loss scores each position on its own target."""
    config, tokenizer, _ = resolve(fixture.config)
    [(rows, index)] = Data(config, tokenizer).take(1)
    example = rows[index]
    [batch] = Splitter.for_run(config, tokenizer, 1).split([example], 1)
    flags = [TRAINED] * len(example.ids) if example.flags is None else example.flags.tolist()
    trained = [i for i in range(1, len(flags)) if flags[i] & (TRAINED | NEW_SEQUENCE) == TRAINED]
    pairs = [(example.ids[i - 1], example.ids[i]) for i in trained]
    scored = batch.targets != IGNORE
    if list(zip(batch.ids[scored].tolist(), batch.targets[scored].tolist(), strict=True)) != pairs:
        raise CheckError("a batch's targets are not the tokens that follow its inputs")
    small = fixture.small
    ids, targets = small.ids[:, :-1], small.ids[:, 1:]
    expected = -F.cross_entropy(small.model(ids).transpose(1, 2), targets, reduction="none")
    return same(small.model(ids, targets), expected, "the log-probs do not match the logits' cross-entropy")


@check("repeat", "evaluation is deterministic", "dropout or noise that ignores self.training, or changing state")
@torch.no_grad()
def repeatable(fixture: Fixture) -> str:
    model = fixture.perturbed_model({"model.dropout": 0.1, "model.attention_dropout": 0.1})
    same(model(fixture.ids), model(fixture.ids), "two identical calls gave different logits", 0)
    if not is_causal(model.config):
        (loss, sample), (loss_again, sample_again) = (validate_and_generate(model, fixture) for _ in range(2))
        same(loss, loss_again, "two calls of the objective's `validate` differ", 0)
        if sample != sample_again:
            raise CheckError("two calls of the objective's `generate` differ. Sample with its `choose` argument")
    return "bit for bit"


def validate_and_generate(model: Transformer, fixture: Fixture) -> tuple[Tensor, list[int]]:
    """Return one batch's validation loss and a completion, from the objective's own `validate` and `generate`."""
    config, tokenizer, _ = resolve(fixture.config)
    refuse_next_token_uses(config)
    splitter, cpu = Splitter.for_run(config, tokenizer, 4), torch.device("cpu")
    objective = make_objective(config, tokenizer, model, model, cpu, splitter=splitter)
    examples = [rows[index] for rows, index in Data(config, tokenizer).take(4)]
    nats, _ = objective.validate(splitter.split(examples, 4), 0)["loss"]
    sampler = Sampler(model, config.model, tokenizer, cpu, generate=objective.generate)
    return torch.as_tensor(nats), sampler.complete([fixture.ids[0, :4].tolist()], 8, [0])[0][0]


def skip_unless_causal(fixture: Fixture) -> None:
    if not is_causal(fixture.model.config):
        raise NotApplicableError("the model sets `causal = False`")


@check("causal", "no position sees the future", "attention lost its causal mask, or a layer mixes across time")
def causal(fixture: Fixture) -> str:
    skip_unless_causal(fixture)
    logits = fixture.model(fixture.ids)
    for cut in (1, LENGTH // 2, LENGTH - 1):
        other = torch.cat([fixture.ids[:, :cut], 255 - fixture.ids[:, cut:]], dim=1)
        result = same(fixture.model(other)[:, :cut], logits[:, :cut], "later tokens changed earlier logits")
    return result


@check("leaks", "sequences, padding and documents do not leak", "a layer does not reset where `where.positions` is 0")
@torch.no_grad()
def isolated(fixture: Fixture) -> str:
    model, ids, cut = fixture.model, fixture.ids, LENGTH // 3
    same(model(ids)[1:2], model(ids[1:2]), "other sequences in the batch changed a sequence's logits")
    alone, mask = model(ids[:, cut:]), (torch.arange(LENGTH) >= cut).expand_as(ids)
    if is_causal(model.config):  # A non-causal model never gets a KV cache, or the padding that comes with one.
        same(model(ids, cache=KVCache(LENGTH, mask))[:, cut:], alone, "padding changed the logits")
    result = same(model(ids, lengths=(cut, LENGTH - cut) * 3)[:, cut:], alone, "a document changed later ones")
    for gates in (None, -4, 4):
        keeps_documents_apart(with_gates_at(gates, fixture) if gates else model)
    return result


def with_gates_at(value: float, fixture: Fixture) -> Transformer:
    """Return a model whose parameters are near `value`, except for its norms, linear weights and embeddings.

    A recurrent state that decays fast hides a leak. Depending on the layer, a learned decay is slow when these
    parameters are very low or very high, so the caller tries both.
    """
    model = fixture.perturbed_model(NO_NOISE)
    for path, layer in model.named_modules():
        for name, p in layer.named_parameters(recurse=False):
            if not ("norm" in path or (name == "weight" and isinstance(layer, nn.Linear | nn.Embedding))):
                p.normal_(value, 0.2)
    return model


def keeps_documents_apart(model: Transformer) -> None:
    """Change every second document of a packed sequence, and check that the logits of the rest stay the same.

    The sequence is long enough for a layer that works in chunks. Documents start both inside a chunk and at its edge.
    """
    lengths = (40, 24, 37, 27, 45, 48, 2, 43, 34)
    ids = torch.randint(256, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    is_odd = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) % 2 == 1
    logits = model(ids, lengths=lengths)
    for kept in (is_odd, ~is_odd) if logits.isfinite().all() else ():  # Extreme gates may make a layer overflow.
        other = model(torch.where(kept, ids, 255 - ids), lengths=lengths)
        same(other[:, kept], logits[:, kept], "in a long sequence with slow decay, documents affected each other")


@check("first-loss", "the first loss is near ln(vocabulary)", "initial weights too large, or no final norm")
def first_loss(fixture: Fixture) -> str:
    model, ids = fixture.fresh_model(), fixture.ids
    with torch.no_grad():
        loss, uniform = -float(model(ids[:, :-1], ids[:, 1:]).mean()), math.log(model.config.vocab_size or 0)
    result = f"{loss:.2f}, and ln(vocabulary) is {uniform:.2f}"
    if not abs(loss - uniform) < 0.5:
        raise CheckError(f"the first loss is {result}")
    return result


@check("gradients", "every parameter has a gradient", "it is unused or detached. If so by design, use model.freeze")
def gradients(fixture: Fixture) -> str:
    """Check over several steps, since a zero-initialised weight blocks earlier layers' gradients until it has moved."""
    run = fixture.run("gradients", {"log.grad_norms": True, "train.max_steps": 6, "schedule.name": "constant"})
    lines = read_metrics(run)
    names = [name for name in dict.fromkeys(name for line in lines for name in line) if name.startswith("grad_norm/")]
    if idle := [name for name in names if not any(0 < line.get(name, 0) < math.inf for line in lines)]:
        raise CheckError(f"no finite, non-zero gradient reaches {', '.join(name.partition('/')[2] for name in idle)}")
    return f"{len(names)} tensors"


@check("cache", "generation with the KV cache matches", "positions restart, or a layer's cache.state is wrong")
@torch.no_grad()
def cached(fixture: Fixture) -> str:
    skip_unless_causal(fixture)
    model, ids, cache = fixture.model, fixture.ids, KVCache(LENGTH)
    steps = [model(part, cache=cache) for part in ids.split([LENGTH - 12, 1, 1, 1, 5, 1, 1, 1, 1], dim=1)]
    return same(torch.cat(steps, dim=1), model(ids), "logits differ with and without the KV cache")


def written_out_attention(q: Tensor, k: Tensor, v: Tensor, visible: masks.Mask) -> Tensor:
    """Compute the plain reference for our attention kernels. q, k and v are (batch, heads, time, width)."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + masks.as_bias(visible, q, k)
    return scores.softmax(-1).type_as(v) @ v


@check("twins", "our kernels match torch's operators", "an edit to flatlm/layers/kernels or to head.py")
def twins(fixture: Fixture) -> str:
    """Compare our kernels with the plain references. The model is wide enough for every matmul's fast path."""
    q, k, v = torch.randn(3, 2, 2, 100, 8, requires_grad=True)
    for visible in (masks.Visible(), masks.Visible(9, masks.pack((30, 70, 100), 2, q.device))):
        same(attention(q, k, v, visible), written_out_attention(q, k, v, visible), "attention differs")
    wide = {"model.d_model": 256, "model.d_mlp": 2 * fixture.config.model.d_hidden, "model.head_dim": None}
    model = fixture.perturbed_model(NO_NOISE | (wide if builder_of(fixture.config.model).is_resizable else {}))
    ids = fixture.ids
    targets = ids.roll(-1, dims=1).masked_fill(ids < 50, IGNORE)
    weights, results = torch.linspace(-1, 2, ids.numel()).view_as(ids), []
    for is_plain in (False, True):
        with fast.plain(is_plain):
            model.zero_grad()
            total = model(ids, targets, weights, smoothing=0.1)
            logp = model(ids, targets, lengths=(5, LENGTH - 5) * 3)
            (total + logp.sin().sum()).backward()
            gradient = torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in model.parameters()])
            with torch.no_grad():  # as in generation
                results.append([model(ids[:1]), total, logp, gradient])
    names = ("logits differ", "losses differ", "log-probs differ", "gradients differ")
    return [same(quick, plain, what) for quick, plain, what in zip(*results, names, strict=True)][-1]


def logged(folder: Path) -> Tensor:
    lines = read_metrics(folder)
    return torch.tensor([[line.get("loss", 0), line.get("grad_norm", 0)] for line in lines], dtype=torch.float64)


@check("micro-batch", "the micro-batch size does not matter", "the loss is a mean, but the loop expects a sum")
def micro_batches(fixture: Fixture) -> str:
    model, before = fixture.fresh_model().train(), torch.get_rng_state()
    model(fixture.ids)
    if not torch.equal(before, torch.get_rng_state()):
        raise NotApplicableError("the model draws random numbers, which depend on the micro-batch size")
    runs = [fixture.run(f"micro-{n}", NO_NOISE | {"train.micro_batch_size": n, "train.max_steps": 2}) for n in (1, 4)]
    return same(logged(runs[0]), logged(runs[1]), "losses and gradient norms differ", 1e-3)


@check("resume", "resume is exact", "state that is neither in a buffer nor in train.py's `state`, or an unseeded draw")
def resumes(fixture: Fixture) -> str:
    noisy = {"model.dropout": 0.1}
    fixture.run("resumed", noisy | {"train.stop_after_step": 2})
    runs = [fixture.run(name, noisy) for name in ("resumed", "straight")]
    same(logged(runs[0]), logged(runs[1]), "losses differ", 0)
    resumed, straight = (load_file(run / "checkpoint-0000004" / "model.safetensors") for run in runs)
    for name in straight:
        same(resumed[name], straight[name], f"the values of {name} differ", 0)
    return "bit for bit"


@check("reload", "a saved model reloads", "state that is neither a parameter nor a persistent buffer")
@torch.no_grad()
def reloads(fixture: Fixture) -> str:
    """Catch the model with a hook as it trains, and compare it with the model that is loaded from its run folder."""
    trained = []

    def catch(module: torch.nn.Module, inputs: Any) -> None:
        if isinstance(module, Transformer) and any(p.requires_grad for p in module.parameters()):
            trained.append(module)

    with torch.enable_grad(), torch.nn.modules.module.register_module_forward_pre_hook(catch):
        run = fixture.run("to-reload", HIGH_LR)
    reloaded = open_model(str(run), trust_code=True).load()
    return same(reloaded(fixture.ids), trained[-1].eval()(fixture.ids), "the reloaded logits differ", 1e-5)


@check("export", "export matches Transformers", "a bug in flatlm/hf, or state outside weights and cache.state")
def exports(fixture: Fixture) -> str:
    skip_unless_causal(fixture)
    if not extensions.has("hf"):
        raise NotApplicableError("this copy of flatlm does not include flatlm/hf")
    out, export = fixture.folder / "exported", extensions.load("export", "this check").export
    try:
        difference = export(str(fixture.run("to-export", HIGH_LR)), out, trust_code=True)
    except RunError as error:
        raise CheckError(error) from None
    return f"within {difference:.0e}, as {json.loads((out / 'config.json').read_bytes())['architectures'][0]}"


@check("overfit", "one batch overfits", "the weights do not move, or the loss has the wrong sign or targets")
def overfits(fixture: Fixture) -> str:
    """Train on one batch of 4 examples with the real loop, for up to 300 steps at a learning rate of 3e-3."""
    # A custom optimizer, such as Adafactor or SGD, may need a much higher learning rate.
    if "named" in rules_of(fixture.config.optim):
        for lr in (3e-2, 3e-1):
            with contextlib.suppress(CheckError, DivergedError):
                return overfits_at(lr, fixture)
    return overfits_at(3e-3, fixture)


def overfits_at(lr: float, fixture: Fixture) -> str:
    changes = {
        "train": {"overfit": True, "batch_size": 4, "max_steps": 300, "compile": False},
        "optim": {"lr": lr, "ema_decay": 0} | dict.fromkeys(OWN_RATES),
        "schedule": {"name": "constant", "warmup_steps": 0},
        "loss.label_smoothing": 0,
        "rollout": {"temperature": 2, "top_k": 0, "top_p": 1, "skip_cut_off": False},  # so that completions differ
    }
    summary = json.loads((fixture.run(f"overfit-{lr}", NO_NOISE | changes) / "summary.json").read_bytes())
    first, last = (summary[name] if summary[name] is not None else math.nan for name in ("first_loss", "final_loss"))
    result = f"first loss {first:.4f}, last loss {last:.4f}, after {summary['steps']} steps"
    if summary["status"] != "overfitted":
        raise CheckError(result)
    return result


@check("coordinates", "muP's learning rates transfer", "a scale or learning rate breaks muP: see docs/experiments.md")
def transfers(fixture: Fixture) -> str:
    model = resolve(fixture.config)[0].model
    if not (model.base_width or model.base_layers):
        raise NotApplicableError("muP is off, since neither model.base_width nor model.base_layers is set")
    found: dict[str, float] = {}
    for by in ["width"] * bool(model.base_width) + ["depth"] * bool(model.base_layers):
        slopes = coordinate_check.slopes(model, fixture.config.optim, by)
        found |= {f"{name} with {by}": slope for name, slope in slopes.items()}
    if steep := [f"{name} {x:+.2f}" for name, x in found.items() if not abs(x) <= coordinate_check.TOLERANCE]:
        raise CheckError(f"updates depend on model size. These log-log slopes should be near 0: {', '.join(steep)}")
    return f"slopes within {max(map(abs, found.values())):.2f}"


def outcome(name: str, fixture: Fixture) -> tuple[str, str]:
    """Run a check, and return its status (`ok`, `skip` or `FAIL`) and the rest of the line to print."""
    claim, check, cause = CHECKS[name]
    claim = f"{claim} [{name}]"
    with silence():
        try:
            return "ok", f"{claim}: {check(fixture)}"
        except NotApplicableError as reason:
            return "skip", f"{claim}: {reason}"
        except CheckError as error:
            if name in NEED_DETERMINISM and outcome("repeat", fixture.small)[0] == "FAIL":
                cause = f"the model is not deterministic, because of {CHECKS['repeat'][2]}"
            return "FAIL", f"{claim}: {error}. Likely cause: {cause}"


def run_check(name: str, fixture: Fixture) -> bool:
    """Run a check and print its result. Return True if it passed or was skipped."""
    try:
        status, text = outcome(name, fixture)
    except UserError:
        raise
    except Exception as error:  # an edit that crashes one check should not hide the others
        raised = f"{type(error).__name__}: {error}"
        say(f"ERROR {CHECKS[name][0]} [{name}]: {raised}")
        if raised not in fixture.tracebacks:
            fixture.tracebacks.add(raised)
            say(traceback.format_exc())
        return False
    say(f"{status:5} {text}")
    return status != "FAIL"


def first_cheat(config: Config, train: Train, names: Iterable[str] = ("causal", "leaks", "shift")) -> str | None:
    """Run the checks whose failure would make the loss too low, without training. Return the first failure's line."""
    small = shrink(config)
    with tempfile.TemporaryDirectory(prefix="flatlm-") as folder:
        fixture = Fixture(changed(small, NO_TEACHER) if small.loss.teacher else small, train, Path(folder))
        outcomes = (outcome(name, fixture) for name in names)
        return next((text for status, text in outcomes if status == "FAIL"), None)


def overfit_gate(config: Config, train: Train) -> bool:
    """Run --overfit_tiny. It uses the config's own model and data, except in the checks that do not depend on size."""
    with tempfile.TemporaryDirectory(prefix="flatlm-") as folder:
        whole = Fixture(config, train, Path(folder))
        fixtures = {"shift": whole, "causal": whole.small, "micro-batch": whole.small, "overfit": whole}
        return all([run_check(name, fixture) for name, fixture in fixtures.items()])
