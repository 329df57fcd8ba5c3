"""CPU kernels for matmuls, RMSNorm and attention over short sequences. Each saves at least 3% of a step.

On any other device, `linear` and `rms_norm` call torch's own operators.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flatlm.layers import fast


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of a matmul with this weight: autocast's dtype if autocast is on, or else the weight's."""
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


# Matmuls. On AMD processors, torch's default library, MKL, does not use AVX-512, but oneDNN does. On both AMD and
# Intel, MKL is also slow on the few input rows of generation, unless the weight is the first operand.

NAME = torch.cpu.get_capabilities().get("cpu_name", "")
AMD = "AMD" in NAME
AMD_ROWS, INTEL_ROWS = range(1, 129), range(8, 33)  # the numbers of rows for which weight-first was timed faster
FEW_ROWS = AMD_ROWS if AMD else INTEL_ROWS if "Intel" in NAME else ()
# torch has no public API for oneDNN's fp32 matmul.
HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
ONEDNN = AMD and HAS_ONEDNN and torch.cpu.get_capabilities().get("avx512_f")


def is_large_fp32(x: Tensor, weight: Tensor) -> bool:
    """Return True for an eager, unsharded fp32 matmul on a CPU that is large enough for a fast path to pay off."""
    if not (fast.enabled and x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return False
    if hasattr(weight, "to_local") or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return weight.numel() >= 2**16 or x.numel() * len(weight) >= 2**22


def _weight_first(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T for a few tokens. The weight is the first operand, so it is read once and not repacked."""
    outputs, inputs = weight.shape
    parts = math.gcd(torch.get_num_threads(), outputs)
    if x.numel() == inputs and parts > 1:  # A matrix-vector product uses one thread, so split the weight among them.
        column = x.as_strided((parts, inputs, 1), (0, x.stride(-1), inputs))  # x as a column, broadcast to every part
        return torch.bmm(weight.view(parts, -1, inputs), column).view(*x.shape[:-1], outputs)
    rows = x.reshape(-1, inputs)
    y = onednn(weight, rows) if AMD and HAS_ONEDNN else weight @ rows.T
    # An MLP's hidden layer need not be made contiguous, because the next matmul accepts it transposed.
    is_hidden = 2 * inputs < outputs <= 8 * inputs
    return (y.T if is_hidden else y.T.contiguous()).view(*x.shape[:-1], outputs)


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        d_y, x, d_weight = grad.flatten(0, -2), x.flatten(0, -2), None
        if needs[1]:  # oneDNN copies a transposed first operand, so put the smaller operand first.
            d_weight = onednn(d_y.T, x.T) if len(weight) <= x.shape[1] else onednn(x.T, d_y.T).T
        return onednn(grad, weight.T) if needs[0] else None, d_weight, d_y.sum(0) if needs[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() and is_large_fp32(x, weight):
        if not torch.is_grad_enabled() and x.numel() // x.shape[-1] in FEW_ROWS and weight.is_contiguous():
            return _weight_first(x, weight) if bias is None else _weight_first(x, weight) + bias
        if ONEDNN:
            return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


# RMSNorm. On a CPU, autograd's version makes several passes over memory, and saves more tensors than it needs. A GPU
# has a fused kernel, and torch.compile generates its own.


def uses_custom_backward(x: Tensor) -> bool:
    return fast.enabled and x.is_cpu and x.requires_grad and not torch.compiler.is_compiling()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if uses_custom_backward(x) and x.dtype == weight.dtype == torch.float32:
        return RMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        # Use LayerNorm's backward kernel with a mean of zero, and then add back the term that its centring subtracts.
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return d_x.add_((grad @ weight)[..., None] * scale, alpha=1 / len(weight)), d_weight, None


# Attention. On a few hundred tokens, torch's kernel computes scores that the causal mask hides, and recomputes all
# scores in the backward pass. This kernel takes a block of queries at a time, with only the keys that it can see.

QUERIES = 64


def is_short_causal(q: Tensor, k: Tensor) -> bool:
    """Return True if CausalAttention applies. It saves the attention weights, which are too large on long sequences."""
    if not (uses_custom_backward(q) and q.shape == k.shape and q.dtype == k.dtype == compute_dtype(q) != torch.float16):
        return False
    shortest = 16 if q.dtype == torch.bfloat16 else QUERIES  # torch's bf16 kernel is slowest on short sequences.
    return shortest < q.shape[2] <= 4 * QUERIES


def _blocks(time: int, window: int | None) -> list[tuple[slice, slice]]:
    """Return a slice of the queries and a slice of the keys for each block."""
    return [
        (slice(start, start + QUERIES), slice(max(0, start - (window or time) + 1), start + QUERIES))
        for start in range(0, time, QUERIES)
    ]


class CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        shape, time, scale = q.shape, q.shape[2], q.shape[3] ** -0.5
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))  # (batch * heads, time, width)
        bias = q.new_full((time, time), -math.inf).triu(1)
        if window is not None:
            bias += q.new_full((time, time), -math.inf).tril(-window)
        ctx.blocks = _blocks(time, window)
        weights, outputs = [], []
        for rows, keys in ctx.blocks:
            weights.append(torch.baddbmm(bias[rows, keys], q[:, rows], k[:, keys].mT, alpha=scale).softmax(-1))
            outputs.append(weights[-1] @ v[:, keys])
        y = torch.cat(outputs, dim=1)
        ctx.save_for_backward(q, k, v, y, *weights)
        return y.view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, *weights = ctx.saved_tensors
        d_y, scale = grad.flatten(0, 1), q.shape[2] ** -0.5
        mean = (d_y * y).sum(-1, keepdim=True)  # Softmax's backward pass subtracts this from each weight's gradient.
        d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for (rows, keys), block in zip(ctx.blocks, weights, strict=True):
            d_scores = (d_y[:, rows] @ v[:, keys].mT).sub_(mean[:, rows]).mul_(block)
            torch.mul(d_scores @ k[:, keys], scale, out=d_q[:, rows])
            d_k[:, keys].add_(d_scores.mT @ q[:, rows], alpha=scale)
            d_v[:, keys].add_(block.mT @ d_y[:, rows])
        return d_q.view_as(grad), d_k.view_as(grad), d_v.view_as(grad), None
