"""The output head fused with cross-entropy, so that only one chunk of logits is in memory at a time.

With a large vocabulary, the head does over half of a small model's FLOPs, and full logits would take most of the
memory. Logits are computed only for tokens that have a target, and they stay in the dtype of the matmul.

In the public functions, `hidden` is (batch, time, d_model), `head` is the weight, (vocab, d_model), and `targets` and
`weights` are (batch, time). The kernels below them work on a flat list of the tokens that have a target.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flatlm.common import hardware
from flatlm.layers import compiling, fast
from flatlm.layers.kernels import cpu

IGNORE = -100  # a target that is not scored


class Scoring(NamedTuple):
    """Options for scoring targets. An objective sets the first four, as keywords of its call to the model."""

    smoothing: float = 0.0  # label smoothing
    entropy: bool = False  # also return each prediction's entropy
    # Any function from logits, (n, vocab), and targets, (n,), to n values, which replace the log-probabilities.
    score: Callable[[Tensor, Tensor], Tensor] | None = None
    # An upper bound on the number of targets that are not IGNORE. It lets a GPU skip the rest without a host sync.
    count: int | None = None  # type: ignore[assignment]
    cap: float | None = None  # the logits' soft cap
    compiled: bool = False


def logits_at_once(device: torch.device) -> int:
    """Return the number of logits in a chunk. At up to 12 bytes each, they take at most a tenth of a GPU's memory."""
    return 2**26 if device.type == "cpu" else min(2**28, hardware.features(device).memory // 120)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def log_probs_of(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, entropy: bool
) -> tuple[Tensor, Any]:
    """Return the same as `log_probs`, but from full logits, (batch, time, vocab)."""
    logp = -F.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=smoothing)
    entropies = torch.special.entr(logits.detach().softmax(-1)).sum(-1) * (targets != IGNORE) if entropy else None
    return logp if weights is None else (logp * weights).sum(), entropies


def log_probs(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor | None, how: Scoring
) -> tuple[Tensor, Any]:
    """Return the targets' log-probs, (batch, time), or their weighted sum if `weights` is given.

    An ignored target gets 0. The second result holds the entropies, (batch, time), if `how.entropy` is set. A weighted
    sum is differentiated in the forward pass, while a chunk's logits exist. Otherwise backward recomputes the logits.
    """
    assert not (how.score and (how.smoothing or how.entropy)), "`score` excludes `smoothing` and `entropy`"
    if not (fast.enabled or how.score):
        logits = soft_cap(F.linear(hidden, head).float(), how.cap)
        return log_probs_of(logits, targets, weights, how.smoothing, how.entropy)
    how = how._replace(compiled=how.compiled and torch.is_grad_enabled() and not _is_on_host(hidden))
    scored = targets != IGNORE
    indices = _scored_indices(scored, how.count)
    x, wanted = _gather(hidden, indices), _gather(targets, indices).clamp(min=0)
    smoothed = _smoothing_term(hidden, head, targets, how) * scored if how.smoothing else None
    if weights is not None and torch.is_grad_enabled() and not (weights.requires_grad or how.entropy):
        if how.score is None or _trains_only_logits(how.score, wanted, len(head)):
            total = _WeightedSum.apply(x, head, wanted, _gather(weights * scored, indices), how)
            return total if smoothed is None else total + (smoothed * weights).sum(), None
    if how.score:  # Activation checkpointing reruns the function with the same autocast and random state.
        size = _chunk_size(x, head, how)
        chunks = zip(x.split(size), wanted.split(size), strict=True)
        logp = torch.cat([checkpoint(_scores, *chunk, head, how, use_reentrant=False) for chunk in chunks])
    else:
        logp, entropies = _PerToken.apply(x, head, wanted, how)
    logp = _scatter(logp, indices, scored)
    if smoothed is not None:
        logp = logp + smoothed
    result = logp if weights is None else (logp * weights).sum()
    return result, _scatter(entropies, indices, scored) if how.entropy else None


def _smoothing_term(hidden: Tensor, head: Tensor, targets: Tensor, how: Scoring) -> Tensor:
    """Return what label smoothing adds to each log-prob: smoothing * (mean logit - target logit), with no softmax."""
    if how.cap is None:  # Without a soft cap, the mean logit is the hidden state times the head's mean row.
        towards_mean = head.mean(0, dtype=torch.float32) - F.embedding(targets.clamp(min=0), head)
        return how.smoothing * (hidden * towards_mean).sum(-1)

    def distance(logits: Tensor, wanted: Tensor) -> Tensor:
        return logits.mean(1) - logits.gather(1, wanted[:, None])[:, 0]

    scoring = Scoring(score=distance, count=how.count, cap=how.cap)
    return how.smoothing * log_probs(hidden, head, targets, None, scoring)[0]


def _trains_only_logits(score: Callable[[Tensor, Tensor], Tensor], targets: Tensor, vocab: int) -> bool:
    """Try `score` on one token, and return True if it uses no trainable parameter. _WeightedSum would miss one."""
    return len(targets) > 0 and not score(torch.zeros(1, vocab, device=targets.device), targets[:1]).requires_grad


def _scores(x: Tensor, targets: Tensor, head: Tensor, how: Any) -> Tensor:
    return how.score(soft_cap(cpu.linear(x, head).float(), how.cap), targets)


def _is_on_host(tensor: Tensor) -> bool:
    """Return True if Python can read the tensor's values without a host sync or a graph break."""
    return hardware.features(tensor.device).kind == "cpu" and not torch.compiler.is_compiling()


def _scored_indices(scored: Tensor, count: int | None) -> Tensor | None:
    """Return the flat indices of the tokens that need logits, which excludes prompts and padding, or None for all.

    On a GPU the result has `count` entries, so it may include tokens without a target. The caller masks those.
    """
    flat = scored.flatten()
    if _is_on_host(flat):
        indices = np.flatnonzero(flat.numpy())
        return torch.from_numpy(indices) if len(indices) < len(flat) else None
    if count is None or count >= len(flat):
        return None
    # This is the only assertion that avoids a host sync, and it has no public API.
    torch._assert_async(flat.sum() <= count, "the model was given more targets than its `count` option allows")
    return flat.byte().argsort(descending=True, stable=True)[:count]


def _gather(by_token: Tensor, indices: Tensor | None) -> Tensor:
    return by_token.flatten(0, 1) if indices is None else by_token.flatten(0, 1).index_select(0, indices)


def _scatter(values: Tensor, indices: Tensor | None, scored: Tensor) -> Tensor:
    if indices is not None:
        values = values.new_zeros(scored.numel()).index_copy(0, indices, values)
    return values.view_as(scored) * scored


def _chunk_size(x: Tensor, head: Tensor, how: Scoring) -> int:
    """Return the tokens in a chunk. Chunks are about equal, and a multiple of 64 for fast matmuls."""
    copies = 6 if how.score else 1  # Autograd keeps several copies of the logits.
    chunks = math.ceil(len(x) / max(256, logits_at_once(x.device) // len(head) // copies)) or 1
    return 64 * math.ceil(len(x) / chunks / 64) or 1


class _Chunk(NamedTuple):
    logp: Tensor  # (tokens,)
    entropies: Tensor | float  # (tokens,), or 0 if they were not asked for
    d_logits: Tensor  # (tokens, vocab): the gradient of each log-prob for its logits, up to `factor`
    factor: Tensor | float  # (tokens,): left out of d_logits, since the smaller tensors are cheaper to multiply


def _normalise(logits: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor, Tensor | float]:
    """Overwrite `logits` with exp(logits - max), and return the totals, the targets' log-probs and the entropies.

    Only the sums are in fp32. The likeliest tokens stay precise in half precision, since their logits are shifted to
    near 0.
    """
    top = logits.amax(1, keepdim=True)
    above_top = (logits.gather(1, targets[:, None]).float() - top.float())[:, 0]
    logits.sub_(top)
    moment = logits.exp().mul_(logits).sum(1, dtype=torch.float32) if entropy else None
    in_bits = logits.is_cpu and logits.dtype == torch.float32  # There, exp2 is four times as fast as exp.
    total = (logits.mul_(1 / math.log(2)).exp2_() if in_bits else logits.exp_()).sum(1, dtype=torch.float32)
    return total, above_top - total.log(), 0.0 if moment is None else total.log() - moment / total


def _softmax(x: Tensor, head: Tensor, targets: Tensor, how: Scoring, vocab: int, with_gradient: bool) -> _Chunk:
    """Compute a chunk's log-probs in one buffer, which holds the logits, their exponentials, and then the gradient."""
    with torch.autocast(x.device.type, enabled=False):  # CUDA's autocast would copy the logits to fp32.
        if how.cap is None:
            tanh, logits = None, cpu.linear(x.type_as(head), head)
        else:
            tanh = cpu.linear((x / how.cap).type_as(head), head).tanh_()  # The cap's derivative needs this.
            logits = tanh * how.cap
        if vocab < len(head):
            logits[:, vocab:] = -1e4
        normalise = compiling.for_any_rows(_normalise) if how.compiled else _normalise
        total, logp, entropies = normalise(logits, targets, how.entropy)
    if logits.dtype == torch.float16:  # Normalise now, because a total can be as large as the vocabulary, and overflow.
        logits, total = logits.div_(total[:, None]), torch.ones_like(total)
    if with_gradient:  # Cross-entropy's gradient is p, or p - 1 at the target. expm1 keeps p - 1 precise near p = 1.
        logits.scatter_(1, targets[:, None], (logp.expm1() * total).type_as(logits)[:, None])
        if tanh is not None:
            logits.addcmul_(logits, tanh.mul_(tanh), value=-1)
    return _Chunk(logp, entropies, logits, -1 / total)


def _differentiated_scores(x: Tensor, head: Tensor, targets: Tensor, how: Any) -> _Chunk:
    logits = cpu.linear(x, head).float().requires_grad_()
    with torch.enable_grad():
        values = how.score(soft_cap(logits, how.cap), targets)
        [d_logits] = torch.autograd.grad(values.sum(), logits)
    return _Chunk(values.detach(), 0.0, d_logits.type_as(head), 1.0)


def _add_product(total: Tensor, d_logits: Tensor, x: Tensor) -> None:
    """Compute total += d_logits.T @ x, with the matmul in the dtype of `d_logits`."""
    # Rescale x: a sum over many tokens could overflow fp16, and the loss scaler does not cover this matmul.
    if d_logits.dtype == torch.float16:
        unit = x.abs().max().clamp(min=1e-30) * max(1, len(x) / 2**15)
        total.addcmul_(d_logits.T @ (x / unit).half(), unit)
    else:
        a, b = d_logits.T, x.type_as(d_logits).T
        total += cpu.linear(a, b) if total.is_contiguous() else cpu.linear(b, a).T


def _chunked_head(
    x: Tensor, head: Tensor, targets: Tensor, how: Scoring, weights: Tensor | None = None, train_head: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return log-probs and entropies, each (tokens,), for x of shape (tokens, d_model). Matmuls take the head's dtype.

    Given `weights`, also return the weighted sum's gradient for x and, if `train_head` is set, for `head`.
    """
    x, head, (vocab, width), size = x.detach(), head.detach(), head.shape, _chunk_size(x, head, how)
    if vocab % 64 and hardware.features(x.device).kind != "cpu" and not how.score:
        head = F.pad(head, (0, 0, 0, -vocab % 64))  # Fast GPU matmuls need aligned sizes, unlike 50,257.
    logp, entropies = torch.zeros(len(x), device=x.device), torch.zeros(len(x), device=x.device)
    d_x = torch.empty(x.shape if weights is not None else 0, device=x.device)
    # oneDNN copies a transposed first operand. If the logits outgrow the head, transposing its gradient costs less.
    strides = (1, len(head)) if x.is_cpu and size > width else (width, 1)
    d_head = torch.empty_strided(head.shape, strides, device=x.device).zero_() if train_head else None
    for rows in (slice(start, start + size) for start in range(0, len(x), size)):
        if how.score:
            chunk = _differentiated_scores(x[rows], head, targets[rows], how)
        else:
            chunk = _softmax(x[rows], head, targets[rows], how, vocab, with_gradient=weights is not None)
        logp[rows], entropies[rows] = chunk.logp, chunk.entropies
        if weights is not None:
            scale = (weights[rows].float() * chunk.factor)[:, None]
            d_x[rows] = cpu.linear(chunk.d_logits, head.T) * scale
            if d_head is not None:
                _add_product(d_head, chunk.d_logits, x[rows].float() * scale)
        del chunk  # Free its logits before the next chunk allocates its own.
    return logp, entropies, d_x, None if d_head is None else d_head[:vocab].contiguous()


class _WeightedSum(torch.autograd.Function):
    """The weighted sum of log-probs. Forward computes the gradients while the logits exist; backward scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, weights: Tensor, how: Scoring) -> Tensor:
        head = head.to(cpu.compute_dtype(head))
        logp, _, d_x, d_head = _chunked_head(x, head, targets, how, weights, train_head=ctx.needs_input_grad[1])
        ctx.save_for_backward(d_x, d_head)
        return (logp * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_head = ctx.saved_tensors
        return d_x * grad, None if d_head is None else d_head * grad, None, None, None


class _PerToken(torch.autograd.Function):
    """Per-token log-probs and entropies. No logits are saved, so the backward pass recomputes them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, how: Scoring) -> Any:
        ctx.save_for_backward(x, head, targets)
        ctx.dtype, ctx.how = cpu.compute_dtype(head), how._replace(entropy=False)
        logp, entropies, *_ = _chunked_head(x, head.to(ctx.dtype), targets, how)
        ctx.mark_non_differentiable(entropies)
        return logp, entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (x, head, targets), train_head = ctx.saved_tensors, ctx.needs_input_grad[1]
        d_x, d_head = _chunked_head(x, head.to(ctx.dtype), targets, ctx.how, grad, train_head)[2:]
        return d_x, d_head, None, None
