"""Fast paths, each beside the plain twin that defines it. `with plain():` runs the twins; check.py compares the two.

The one that matters most is the head: with a large vocabulary it is over half of a small model's arithmetic, and its
logits would be most of the memory. Here they exist only a chunk at a time.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import choices
import hardware

IGNORE = -100  # a target that is not scored
fast = True


@contextlib.contextmanager
def plain(on: bool = True) -> Iterator[None]:
    global fast
    before, fast = fast, fast and not on
    try:
        yield
    finally:
        fast = before


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def compile_blocks(model: Any, mode: str) -> None:
    """Blocks share one compiled graph, and names in the state dict do not change. Evaluation stays eager."""

    def compiled_when_training(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        compiled = torch.compile(forward, mode=mode, fullgraph=True)

        def either(x: Tensor, *args: Any) -> Tensor:
            hardware.features(x.device)  # found now, because the compiler cannot trace the search
            return (compiled if torch.is_grad_enabled() else forward)(x, *args)

        return either

    model.compiled = True
    for block in model.blocks:
        block.forward = compiled_when_training(block.forward)


# Matrix products. On AMD processors torch's default library, MKL, leaves AVX-512 unused, which oneDNN does not. It
# also leaves cores idle on the few rows of generation, unless the product is handed to it in parts.

_AMD = hardware.cpu_info().get("vendor_id") == "AuthenticAMD"
_ONEDNN = _AMD and "avx512f" in hardware.cpu_info().get("flags", "") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_large_fp32(x: Tensor, weight: Tensor) -> bool:
    if not (fast and x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.numel() >= 2**16):
        return False
    return not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))


def _in_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    parts = math.gcd(torch.get_num_threads(), len(weight))
    columns = x.reshape(1, -1, x.shape[-1]).mT.expand(parts, -1, -1)
    y = torch.bmm(weight.unflatten(0, (parts, -1)), columns).flatten(0, 1).T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            _onednn(grad, weight.T) if needs[0] else None,
            _onednn(rows.T, x.flatten(0, -2).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _AMD and not torch.is_grad_enabled() and x.numel() <= 32 * x.shape[-1] and _is_large_fp32(x, weight):
        return _in_parts(x, weight, bias)
    if _ONEDNN and _is_large_fp32(x, weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


# Norms, activations and rotation. Left to autograd, each is several passes over memory on a CPU, and keeps more
# tensors than it needs. A GPU has kernels for them, and torch.compile makes its own.


def _by_hand(x: Tensor) -> bool:
    return fast and x.is_cpu and x.requires_grad and not torch.compiler.is_compiling()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors  # LayerNorm's kernel with a mean of zero, and its centring undone
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return d_x.add_((grad @ weight)[..., None] * scale, alpha=1 / len(weight)), d_weight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    dtype = torch.float32 if autocasts(x) else weight.dtype
    x, weight = x.to(dtype), weight.to(dtype)
    by_hand = _by_hand(x) and x.dtype == torch.float32
    return _RMSNorm.apply(x, weight, eps) if by_hand else F.rms_norm(x, weight.shape, weight, eps)


class _ReluSquared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2)


def relu_squared(x: Tensor) -> Tensor:
    return _ReluSquared.apply(x) if _by_hand(x) else x.relu().square()


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return x.roll(x.shape[-1] // 2, dims=-1).mul_(sin).addcmul_(x, cos)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors  # the rotation the other way
        return grad.roll(grad.shape[-1] // 2, dims=-1).mul_(-sin).addcmul_(grad, cos), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channel i together with channel i + half, as Transformers does. `sin` is negated in the first half."""
    return _Rotate.apply(x, cos, sin) if _by_hand(x) else x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin


# Attention. What a query may see is None (all earlier keys), a boolean mask (batch, 1, queries, keys), a tuple with
# the lengths of documents laid end to end, or flex attention's block mask.

Visible = Any


def document_positions(lengths: tuple[int, ...], rows: int, device: torch.device) -> Tensor:
    return hardware.send(torch.cat([torch.arange(n) for n in lengths]).view(rows, -1), device)


def document_mask(positions: Tensor) -> Tensor:
    index = torch.arange(positions.shape[1], device=positions.device)
    return ((index <= index[:, None]) & (index >= (index - positions)[..., None]))[:, None]


def within_documents(lengths: tuple[int, ...], positions: Tensor, compiled: bool, dropout: float = 0.0) -> Visible:
    """Attention that stays inside each document, in the form that is fastest here."""
    if fast and not compiled:
        return lengths
    if fast and choices.compiled_documents(hardware.features(positions.device), dropout) == "flex":
        return block_mask(positions, compiled=True)
    return document_mask(positions)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def block_mask(positions: Tensor, compiled: bool = False) -> Visible:
    """Unless it is compiled, torch builds the whole square mask on the way."""
    from torch.nn.attention.flex_attention import create_block_mask

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - positions[row, query])

    rows, width = positions.shape
    create = _compiled(create_block_mask) if compiled else create_block_mask
    return create(sees, rows, None, width, width, device=positions.device)


def as_mask(visible: Visible, q: Tensor, k: Tensor) -> Tensor:
    """Any of the forms as a boolean mask, for attention that is written out in full."""
    rows, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if visible is None:
        return torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if isinstance(visible, Tensor):
        return visible
    if isinstance(visible, tuple):
        return document_mask(document_positions(visible, rows, q.device))
    from torch.nn.attention.flex_attention import create_mask

    return create_mask(visible.mask_mod, rows, 1, queries, keys, q.device)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Visible, dropout: float = 0.0) -> Tensor:
    """q, k and v are (batch, heads, time, width); k and v may have fewer heads."""
    device, (rows, heads, time, width) = hardware.features(q.device), q.shape
    if visible is None or isinstance(visible, Tensor):
        if choices.repeats_keys(device, q.dtype, width, masked=visible is not None):
            k, v = repeat_heads(k, heads), repeat_heads(v, heads)
        causal = visible is None and time > 1
        grouped = k.shape[1] != heads
        return F.scaled_dot_product_attention(q, k, v, visible, dropout, is_causal=causal, enable_gqa=grouped)
    if isinstance(visible, tuple):
        tokens = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]  # each (tokens, heads, width)
        if choices.eager_documents(device, q.dtype, width, dropout) == "varlen":
            y = _all_documents(*tokens, lengths=visible)
        else:
            y = _each_document(*tokens, lengths=visible, dropout=dropout)
        return y.view(rows, time, heads, -1).transpose(1, 2)
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(q, k, v, block_mask=visible, enable_gqa=k.shape[1] != heads)  # type: ignore[return-value]


def _each_document(*qkv: Tensor, lengths: tuple[int, ...], dropout: float) -> Tensor:
    """One causal call a document: a fused kernel, and no work on masked pairs."""
    outputs = []
    for document in zip(*(x[None].split(list(lengths), dim=1) for x in qkv), strict=True):
        q, k, v = (x.transpose(1, 2) for x in document)
        outputs.append(attention(q, k, v, None, dropout).transpose(1, 2))
    return torch.cat(outputs, dim=1)


@functools.lru_cache(maxsize=1)  # every block asks for the same
def _offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return hardware.send(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)


def _all_documents(*qkv: Tensor, lengths: tuple[int, ...]) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (repeat_heads(x, qkv[0].shape[1]).contiguous() for x in qkv)  # torch 2.11's cannot share keys
    offsets, longest = _offsets(lengths, q.device), max(lengths)
    return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(-1, 0))  # that window is causal


# The head and the loss.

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
    if not fast:
        logp = F.linear(hidden, head).float().log_softmax(-1)
        picked = -F.cross_entropy(logp.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing)
        picked, entropies = picked.view_as(targets), _entropy(logp, entropy) * scored.float()
        return picked if weights is None else (picked * weights).sum(), entropies
    # Prompts and padding need no logits. Finding them would make the host wait for a GPU, so there they are masked.
    rows = scored.flatten().nonzero()[:, 0] if hidden.is_cpu else torch.arange(targets.numel(), device=hidden.device)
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


def _compute_dtype(head: Tensor) -> torch.dtype:
    device = head.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype


def _entropy(logp: Tensor, wanted: bool) -> Tensor | float:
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
    entropies = _entropy(logp, entropy)
    odds = logits.copy_(logp.exp_()) if with_odds else logits[:0]
    return _Softmax(odds, torch.ones_like(picked), picked, entropies)


def _softmax(
    x: Tensor, head: Tensor, targets: Tensor, entropy: bool, with_odds: bool, padding: int = 0, compiled: bool = False
) -> _Softmax:
    logits = x.type_as(head) @ head.T
    logits[:, len(head) - padding :] = torch.finfo(logits.dtype).min
    return (_compiled(_normalise) if compiled else _normalise)(logits, targets, entropy, with_odds)


def _softmax_in_tiles(x: Tensor, head: Tensor, targets: Tensor, entropy: bool, with_odds: bool) -> _Softmax:
    """For a CPU: each tile of logits is exponentiated and summed while it is still in the cache.

    That leaves no pass in which to find the largest logit, so the target's is subtracted instead. The total is then
    at least 1. It could overflow for a hopelessly unlikely target, so from a loss of 40 `_softmax` takes over.
    """
    in_bits = (x.float() / math.log(2)).type_as(head)  # exp2 is faster than exp
    shift = -(in_bits * head[targets]).sum(1)
    odds, total, moment = head.new_empty(len(head), len(x)), torch.zeros(len(x)), torch.zeros(len(x))
    for start in range(0, len(head), _TILE):
        logits = linear(head[start : start + _TILE], in_bits, shift)  # (tile, rows): one piece of memory in `odds`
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
    elif odds.dtype == torch.bfloat16 or (_ONEDNN and odds.is_cpu):
        total += linear(odds.T, x.type_as(odds).T)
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
        onednn = _ONEDNN and _is_large_fp32(hidden, head) and height >= head.shape[1]
        for rows in (slice(start, start + height) for start in range(0, count, height)):
            odds, total, picked[rows], entropies[rows] = softmax(
                hidden[rows], head, targets[rows], entropy, with_odds=weights is not None
            )
            if weights is not None:
                # The logits' gradient is p, or p - 1 at the target: expm1 keeps that precise when p is near 1.
                odds.scatter_(1, targets[rows, None], (picked[rows].expm1() * total).to(dtype)[:, None])
                scale = (-weights[rows].float() / total)[:, None]  # applied to the narrow factors, not to the odds
                d_hidden[rows] = (_onednn(head.T, odds).T if onednn else odds @ head) * scale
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
        return d_hidden * grad, d_head * grad if ctx.needs_input_grad[1] else None, None, None, None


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
