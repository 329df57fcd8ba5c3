"""Fast paths for a CPU: matrix products, and the backward passes of small operations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flatlm.layers import fast

# Matrix products. On AMD processors torch's default library, MKL, leaves AVX-512 unused, which oneDNN does not. It
# also leaves cores idle on the few rows of generation, unless the product is handed to it in parts.

AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
# torch has no public call for oneDNN's fp32 product.
ONEDNN = AMD and torch.cpu.get_capabilities().get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_large_fp32(x: Tensor, weight: Tensor) -> bool:
    if not (fast.enabled and x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.numel() >= 2**16):
        return False
    is_split = hasattr(weight, "to_local")
    return not (is_split or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))


def _in_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    parts = math.gcd(torch.get_num_threads(), len(weight))
    columns = x.reshape(1, -1, x.shape[-1]).mT.expand(parts, -1, -1)
    y = torch.bmm(weight.unflatten(0, (parts, -1)), columns).flatten(0, 1).T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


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
        rows = grad.flatten(0, -2)
        return (
            onednn(grad, weight.T) if needs[0] else None,
            onednn(rows.T, x.flatten(0, -2).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if AMD and not torch.is_grad_enabled() and x.numel() <= 32 * x.shape[-1] and is_large_fp32(x, weight):
        return _in_parts(x, weight, bias)
    if ONEDNN and is_large_fp32(x, weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


# Norms, activations and rotation. Left to autograd, each is several passes over memory on a CPU, and keeps more
# tensors than it needs. A GPU has kernels for them, and torch.compile makes its own.


def by_hand(x: Tensor) -> bool:
    return fast.enabled and x.is_cpu and x.requires_grad and not torch.compiler.is_compiling()


class RMSNorm(torch.autograd.Function):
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


class ReluSquared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2)


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return x.roll(x.shape[-1] // 2, dims=-1).mul_(sin).addcmul_(x, cos)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors  # the rotation the other way
        return grad.roll(grad.shape[-1] // 2, dims=-1).mul_(-sin).addcmul_(grad, cos), None, None
