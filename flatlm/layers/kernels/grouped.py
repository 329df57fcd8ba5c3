"""The grouped matmul of a mixture of experts, which runs each expert on the tokens that were routed to it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flatlm.common import hardware
from flatlm.layers import fast
from flatlm.layers.kernels import cpu


def each_expert(
    x: Tensor, chosen: Tensor, activation: Callable[[Tensor], Tensor], gate: Tensor | None, up: Tensor, down: Tensor
) -> Tensor:
    """Return the outputs of each token's k chosen experts, (batch, time, k, d_model).

    x is (batch, time, d_model), `chosen` is (batch, time, k), and each weight is (experts, out, in).
    """

    def mlp(linear: Callable[..., Tensor], rows: Tensor, gate: Any, up: Tensor, down: Tensor) -> Tensor:
        hidden = linear(rows, up)
        hidden = activation(hidden) if gate is None else activation(linear(rows, gate)) * hidden
        # Autocast may run the activation in fp32, and does not cast for grouped_mm.
        return linear(hidden.to(dtype), down)

    dtype = cpu.compute_dtype(up)
    experts, order = chosen.flatten().sort(stable=True)
    rows = x.flatten(0, 1).to(dtype).index_select(0, order // chosen.shape[-1])  # sorted by expert
    ends = torch.searchsorted(experts, torch.arange(1, len(up) + 1, device=x.device), out_int32=True)
    if fast.enabled and runs_grouped_mm(up, dtype):
        outputs = mlp(lambda a, stack: F.grouped_mm(a, stack.to(dtype).mT, offs=ends), rows, gate, up, down)
    elif torch.compiler.is_compiling():
        # Sync with the host once here, instead of in every matmul of the forward and backward passes.
        ends = ends.cpu()
        outputs = mlp(lambda a, stack: _grouped_linear(a, stack.to(dtype), ends), rows, gate, up, down)
    else:
        by_expert = zip(rows.split(_sizes(ends)), [None] * len(up) if gate is None else gate, up, down, strict=True)
        outputs = torch.cat([mlp(cpu.linear, *expert) for expert in by_expert if len(expert[0])])
    return outputs.index_select(0, order.argsort()).view(*chosen.shape, -1)


def runs_grouped_mm(stack: Tensor, dtype: torch.dtype) -> bool:
    """Return True if all experts can run in one grouped matmul, which needs widths that are multiples of 16 bytes."""
    is_aligned = all(width % 8 == 0 for width in stack.shape[1:])
    return hardware.features(stack.device).grouped_mm and dtype == torch.bfloat16 and is_aligned


def _sizes(ends: Tensor) -> list[int]:
    """Return the number of tokens of each expert. On a GPU without a grouped matmul, this is a host sync."""
    return np.diff(ends.cpu().numpy(), prepend=0).tolist()


# Under torch.compile, the loop over experts runs as one custom operator, since its shapes depend on the data. A CUDA
# graph would replay the shapes of the step that it captured, so the tag keeps these operators out of graphs.


@torch.library.custom_op("flatlm::grouped_linear", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _grouped_linear(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([part @ weight.T for part, weight in zip(rows.split(_sizes(ends)), stack, strict=True)])


@torch.library.custom_op("flatlm::grouped_weight_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _weight_gradient(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    sizes = _sizes(ends)
    return torch.stack([d_y.T @ part for d_y, part in zip(grad.split(sizes), rows.split(sizes), strict=True)])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, stack, ends = ctx.saved_tensors
    return _grouped_linear(grad, stack.mT, ends), _weight_gradient(grad, rows, ends), None


_grouped_linear.register_fake(lambda rows, stack, ends: rows.new_empty(rows.shape[0], stack.shape[1]))
_weight_gradient.register_fake(lambda grad, rows, ends: rows.new_empty(ends.shape[0], grad.shape[1], rows.shape[1]))
_grouped_linear.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
