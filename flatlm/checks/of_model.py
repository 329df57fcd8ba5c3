"""Checks of the forward pass: causality, leaks, the KV cache, fast kernels and muP.

Each returns what it measured, or raises CheckError with what it saw.
"""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Data, Splitter
from flatlm.checks import coordinate_check
from flatlm.checks.subject import LENGTH, NO_NOISE, CheckError, NotApplicableError, Subject, same, shrink
from flatlm.dataset.examples import NEW_SEQUENCE, TRAINED
from flatlm.layers import fast, masks
from flatlm.layers.head import IGNORE
from flatlm.layers.kernels.attention import attention
from flatlm.layers.kv_cache import KVCache
from flatlm.setup.resolve_config import resolve


@torch.no_grad()
def repeatable(subject: Subject) -> str:
    model = subject.shaken_model({"model.dropout": 0.1, "model.attention_dropout": 0.1})
    same(model(subject.ids), model(subject.ids), "two calls differ", 0)
    return "bit for bit"


def causal(subject: Subject) -> str:
    logits = subject.model(subject.ids)
    for cut in (1, LENGTH // 2, LENGTH - 1):
        changed = torch.cat([subject.ids[:, :cut], 255 - subject.ids[:, cut:]], dim=1)
        result = same(subject.model(changed)[:, :cut], logits[:, :cut], "later tokens moved earlier logits")
    return result


@torch.no_grad()
def isolated(subject: Subject) -> str:
    model, ids, cut = subject.model, subject.ids, LENGTH // 3
    same(model(ids)[1:2], model(ids[1:2]), "other rows moved a row's logits")
    alone, mask = model(ids[:, cut:]), (torch.arange(LENGTH) >= cut).expand_as(ids)
    same(model(ids, cache=KVCache(LENGTH, mask))[:, cut:], alone, "padding moved logits")
    return same(model(ids, lengths=(cut, LENGTH - cut) * 3)[:, cut:], alone, "an earlier document moved logits")


def first_loss(subject: Subject) -> str:
    model, ids = subject.fresh_model(), subject.ids
    with torch.no_grad():
        loss, uniform = -float(model(ids[:, :-1], ids[:, 1:]).mean()), math.log(model.config.vocab_size or 0)
    result = f"{loss:.2f}, and ln(vocabulary) is {uniform:.2f}"
    if not abs(loss - uniform) < 0.5:
        raise CheckError(f"it is {result}")
    return result


@torch.no_grad()
def cached(subject: Subject) -> str:
    model, ids, cache = subject.model, subject.ids, KVCache(LENGTH)
    steps = [model(part, cache=cache) for part in ids.split([LENGTH - 8] + [1] * 8, dim=1)]
    return same(torch.cat(steps, dim=1), model(ids), "cached logits differ")


def written_out_attention(q: Tensor, k: Tensor, v: Tensor, visible: masks.Mask) -> Tensor:
    """The plain reference for our attention kernels. q, k and v are (batch, heads, time, width)."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + masks.as_bias(visible, q, k)
    return scores.softmax(-1).type_as(v) @ v


def twins(subject: Subject) -> str:
    """Compare our kernels with the plain references. The model is wide enough for every matmul's fast path."""
    q, k, v = torch.randn(3, 2, 2, 100, 8, requires_grad=True)
    for visible in (masks.Visible(), masks.Visible(9, masks.pack((30, 70, 100), 2, q.device))):
        same(attention(q, k, v, visible), written_out_attention(q, k, v, visible), "attention differs")
    wide = {"model.d_model": 256, "model.d_mlp": 2 * subject.config.model.d_hidden, "model.head_dim": None}
    model = subject.shaken_model(NO_NOISE | ({} if subject.config.model.transformers else wide))
    ids = subject.ids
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


def shifts(subject: Subject) -> str:
    """A batch's targets are the tokens that follow, and the loss scores each position against its own target."""
    config, tokenizer, _ = resolve(subject.config)
    [(rows, index)] = Data(config, tokenizer).take(1)
    example = rows[index]
    [batch] = Splitter.for_run(config, tokenizer, 1).split([example], 1)
    flags = [TRAINED] * len(example.ids) if example.flags is None else example.flags.tolist()
    pairs = [
        (example.ids[i - 1], example.ids[i])
        for i in range(1, len(flags))
        if flags[i] & (TRAINED | NEW_SEQUENCE) == TRAINED
    ]
    scored = batch.targets != IGNORE
    if list(zip(batch.ids[scored].tolist(), batch.targets[scored].tolist(), strict=True)) != pairs:
        raise CheckError("a batch's targets are not the tokens that follow its inputs")
    small = dataclasses.replace(subject, config=shrink(subject.config))
    ids, targets = small.ids[:, :-1], small.ids[:, 1:]
    expected = -F.cross_entropy(small.model(ids).transpose(1, 2), targets, reduction="none")
    return same(small.model(ids, targets), expected, "log-probs differ from those of the logits")


def transfers(subject: Subject) -> str:
    model = resolve(subject.config)[0].model
    if not (model.base_width or model.base_layers):
        raise NotApplicableError("it needs model.base_width or model.base_layers")
    found = {
        f"{name} with {by}": slope
        for by, base in (("width", model.base_width), ("depth", model.base_layers))
        for name, slope in (coordinate_check.slopes(model, subject.config.optim, by) if base else {}).items()
    }
    if steep := [
        f"{name} {slope:+.2f}" for name, slope in found.items() if not abs(slope) <= coordinate_check.TOLERANCE
    ]:
        raise CheckError(f"how far training moves a layer should have a slope near 0 on log axes: {', '.join(steep)}")
    return f"slopes within {max(map(abs, found.values())):.2f}"
