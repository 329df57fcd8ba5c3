"""The fast twin of model.log_probs: the head and the loss, with the logits existing only a chunk at a time.

With a large vocabulary the head is over half of a small model's arithmetic, and its logits would be most of the memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flatlm.common import choices, hardware
from flatlm.layers import cpu, fast

IGNORE = -100  # a target that is not scored
_TILE = 1024  # rows of the head whose logits fit a CPU's cache


@functools.cache
def logits_at_once(device: torch.device) -> int:
    """Enough for a fast matmul. At about 12 bytes each, they take at most a tenth of a GPU's memory."""
    return 2**26 if device.type == "cpu" else min(2**28, hardware.total_memory(device) // 120)


def log_probs(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    smoothing: float,
    entropy: bool,
    compiled: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability (0 if ignored) or, given weights, their weighted sum; and entropies if asked."""
    scored = targets != IGNORE
    rows = _rows_to_score(scored)
    inputs = (hidden.flatten(0, 1).index_select(0, rows), head, targets.flatten()[rows].clamp(min=0))
    blank = torch.zeros(targets.numel(), device=hidden.device)
    smoothed: Tensor | float = 0.0
    if smoothing:  # the mean log-prob lies as far from the target's as the mean logit does, and that needs no softmax
        towards_mean = head.mean(0, dtype=torch.float32) - F.embedding(targets.clamp(min=0), head)
        smoothed = smoothing * (hidden * towards_mean).sum(-1) * scored
    if weights is not None and torch.is_grad_enabled() and not (entropy or weights.requires_grad):
        total = _WeightedSum.apply(*inputs, (weights * scored).flatten()[rows], compiled)
        return total + (smoothed * weights).sum(), blank.view_as(targets)
    picked, entropies = (
        blank.index_copy(0, rows, values).view_as(targets) * scored
        for values in _PerToken.apply(*inputs, entropy, compiled and torch.is_grad_enabled())
    )
    picked = picked + smoothed
    return picked if weights is None else (picked * weights).sum(), entropies


def scores(
    score: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor | None
) -> Tensor:
    """Like log_probs, for any function from logits (n, vocabulary) and targets (n,) to n values.

    Autograd does the work here, a chunk at a time. For a weighted sum it does so at once, while the chunk's logits
    exist. Otherwise the backward pass makes them again.
    """
    scored = targets != IGNORE
    rows = _rows_to_score(scored)
    inputs = hidden.flatten(0, 1)[rows]
    wanted = targets.flatten()[rows].clamp(min=0)

    def score_chunk(x: Tensor, chunk_targets: Tensor) -> Tensor:
        return score(cpu.linear(x, head).float(), chunk_targets)

    height = max(256, logits_at_once(hidden.device) // len(head) // 6)  # autograd keeps several copies
    if weights is not None and torch.is_grad_enabled() and not weights.requires_grad and len(rows):
        if not score(hidden.new_zeros(1, len(head), dtype=torch.float32), wanted[:1]).requires_grad:  # of its own
            return _WeightedScores.apply(inputs, head, wanted, (weights * scored).flatten()[rows], score, height)
    chunks = zip(inputs.split(height), wanted.split(height), strict=True)
    values = torch.cat([checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks])
    values = values.new_zeros(targets.numel()).index_copy(0, rows, values).view_as(targets) * scored
    return values if weights is None else (values * weights).sum()


def _rows_to_score(scored: Tensor) -> Tensor:
    """Prompts and padding need no logits. Finding them would make the host wait for a GPU, so there they are masked."""
    return scored.flatten().nonzero()[:, 0] if scored.is_cpu else torch.arange(scored.numel(), device=scored.device)


def _compute_dtype(head: Tensor) -> torch.dtype:
    device = head.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype


def entropy_of(logp: Tensor, wanted: bool) -> Tensor | float:
    return -logp.detach().exp().mul_(logp.detach()).sum(-1) if wanted else 0.0


class _Softmax(NamedTuple):
    odds: Tensor  # (rows, vocab): each row's probabilities, times its total. Only gradients need them
    total: Tensor  # (rows,), like the next two
    picked: Tensor  # the target's log-probability
    entropy: Tensor | float


def _normalise(logits: Tensor, targets: Tensor, entropy: bool, with_odds: bool) -> _Softmax:
    """Compiled, this reads the logits as they are. Eager, it goes through two copies of them in fp32."""
    logp = logits.log_softmax(-1, dtype=torch.float32)
    picked = logp.gather(1, targets[:, None])[:, 0]
    entropies = entropy_of(logp, entropy)
    odds = logits.copy_(logp.exp_()) if with_odds else logits[:0]
    return _Softmax(odds, torch.ones_like(picked), picked, entropies)


def _softmax(
    x: Tensor, head: Tensor, targets: Tensor, entropy: bool, with_odds: bool, padding: int = 0, compiled: bool = False
) -> _Softmax:
    logits = x.type_as(head) @ head.T
    logits[:, len(head) - padding :] = torch.finfo(logits.dtype).min
    return (fast.compiled(_normalise) if compiled else _normalise)(logits, targets, entropy, with_odds)


def _softmax_in_tiles(x: Tensor, head: Tensor, targets: Tensor, entropy: bool, with_odds: bool) -> _Softmax:
    """For a CPU: each tile of logits is exponentiated and summed while it is still in the cache.

    That leaves no pass in which to find the largest logit, so the target's is subtracted instead. The total is then
    at least 1. It could overflow for a hopelessly unlikely target, so from a loss of 40 `_softmax` takes over.
    """
    in_bits = (x.float() / math.log(2)).type_as(head)  # exp2 is faster than exp
    shift = -(in_bits * head[targets]).sum(1)
    odds, total, moment = head.new_empty(len(head), len(x)), torch.zeros(len(x)), torch.zeros(len(x))
    for start in range(0, len(head), _TILE):
        logits = cpu.linear(head[start : start + _TILE], in_bits, shift)  # (tile, rows): one piece of memory in `odds`
        tile = torch.exp2(logits, out=odds[start : start + _TILE])
        total += tile.sum(0, dtype=torch.float32)
        if entropy:
            moment += (logits.float() * tile).sum(0)
    log_odds, log_total = odds.gather(0, targets[None])[0].float().log(), total.log()  # log_odds is 0 but for rounding
    if (log_odds.abs() + log_total.abs() < 40).all():
        entropies = log_total - math.log(2) * moment / total if entropy else 0.0
        return _Softmax(odds.T, total, log_odds - log_total, entropies)
    del odds, tile
    return _softmax(x, head, targets, entropy, with_odds)


def _add_product(total: Tensor, odds: Tensor, x: Tensor) -> None:
    """total += odds.T @ x, with the product in the precision of the odds."""
    if odds.dtype == torch.float16:  # a sum over many rows could overflow, and no loss scale reaches in here
        unit = x.abs().max().clamp(min=1e-30) * max(1, len(x) / 2**15)
        total.addcmul_(odds.T @ (x / unit).half(), unit)
    elif odds.dtype == torch.bfloat16 or (cpu.ONEDNN and odds.is_cpu):
        total += cpu.linear(odds.T, x.type_as(odds).T)
    else:
        total.addmm_(odds.T, x)


class _Head(NamedTuple):
    picked: Tensor
    entropies: Tensor
    d_hidden: Tensor
    d_head: Tensor


def _chunked_head(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    dtype: torch.dtype,
    weights: Tensor | None = None,
    train_head: bool = False,
    entropy: bool = False,
    compiled: bool = False,
) -> _Head:
    """Log-probs and entropies and, given weights, the gradients of the weighted sum for `hidden` and `head`."""
    count, device = len(hidden), hidden.device
    chunks = math.ceil(count / max(256, logits_at_once(device) // len(head))) or 1
    height = 64 * math.ceil(count / chunks / 64) or 1  # even chunks, of a height that matmul kernels like
    vocab = len(head)
    padding = choices.head_rows(hardware.features(device), vocab) - vocab
    softmax: Callable[..., _Softmax] = functools.partial(_softmax, padding=padding, compiled=compiled)
    if hidden.is_cpu and not padding and dtype != torch.float16:  # its odds outgrow fp16
        softmax = _softmax_in_tiles
    picked, entropies = torch.zeros(count, device=device), torch.zeros(count, device=device)
    d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    d_head = torch.zeros((vocab + padding, head.shape[1]) if train_head else 0, device=device)
    with torch.autocast(device.type, enabled=False):
        head = F.pad(head.to(dtype), (0, 0, 0, padding)) if padding else head.to(dtype)
        # oneDNN copies a first factor that is transposed. The head is the smaller one, and tall chunks repay that.
        onednn = cpu.ONEDNN and cpu.is_large_fp32(hidden, head) and height >= head.shape[1]
        for rows in (slice(start, start + height) for start in range(0, count, height)):
            odds, total, picked[rows], entropies[rows] = softmax(
                hidden[rows], head, targets[rows], entropy, with_odds=weights is not None
            )
            if weights is not None:
                # The logits' gradient is p, or p - 1 at the target: expm1 keeps that precise when p is near 1.
                odds.scatter_(1, targets[rows, None], (picked[rows].expm1() * total).to(dtype)[:, None])
                scale = (-weights[rows].float() / total)[:, None]  # applied to the narrow factors, not to the odds
                d_hidden[rows] = (cpu.onednn(head.T, odds).T if onednn else odds @ head) * scale
                if train_head:
                    _add_product(d_head, odds, hidden[rows].float() * scale)
            del odds  # before the next chunk's are made
    return _Head(picked, entropies, d_hidden, d_head[:vocab])


class _WeightedSum(torch.autograd.Function):
    """Makes the gradients in the forward pass, while the logits exist. Backward only scales them, in fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, compiled: bool) -> Tensor:
        train_head = ctx.needs_input_grad[1]
        result = _chunked_head(hidden, head, targets, _compute_dtype(head), weights, train_head, compiled=compiled)
        ctx.save_for_backward(result.d_hidden, result.d_head)
        return (result.picked * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        others = [None] * (len(ctx.needs_input_grad) - 2)
        return d_hidden * grad, d_head * grad if ctx.needs_input_grad[1] else None, *others


class _WeightedScores(_WeightedSum):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, *given: Any) -> Tensor:  # type: ignore[override]
        targets, weights, score, height = given
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_head = torch.zeros(head.shape if ctx.needs_input_grad[1] else 0, device=head.device)
        head = head.to(_compute_dtype(head))
        total = torch.zeros((), device=head.device)
        for rows in (slice(start, start + height) for start in range(0, len(hidden), height)):
            logits = cpu.linear(hidden[rows], head).float().requires_grad_()
            with torch.enable_grad():
                values = score(logits, targets[rows])
                [d_logits] = torch.autograd.grad(values.sum(), logits)
            total += (values * weights[rows]).sum()
            d_logits, scale = d_logits.type_as(head), weights[rows, None].float()
            d_hidden[rows] = (d_logits @ head) * scale
            if ctx.needs_input_grad[1]:
                _add_product(d_head, d_logits, hidden[rows].float() * scale)
            del logits, values, d_logits  # before the next chunk's are made
        ctx.save_for_backward(d_hidden, d_head)
        return total


class _PerToken(torch.autograd.Function):
    """Keeps no logits: backward computes them again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, entropy: bool, compiled: bool) -> Any:
        ctx.save_for_backward(hidden, head, targets)
        ctx.dtype, ctx.compiled = _compute_dtype(head), compiled
        result = _chunked_head(hidden, head, targets, ctx.dtype, entropy=entropy, compiled=compiled)
        ctx.mark_non_differentiable(result.entropies)
        return result.picked, result.entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, head, targets), train_head = ctx.saved_tensors, ctx.needs_input_grad[1]
        result = _chunked_head(hidden, head, targets, ctx.dtype, grad, train_head, compiled=ctx.compiled)
        return result.d_hidden, result.d_head if train_head else None, None, None, None
