"""Runs each expert of a mixture on the tokens that chose it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flatlm.common import choices, hardware
from flatlm.layers import cpu, fast


@torch.compiler.disable
def each_expert(
    x: Tensor, chosen: Tensor, activation: Callable[[Tensor], Tensor], gate: Tensor | None, up: Tensor, down: Tensor
) -> Tensor:
    """The output of each token's chosen experts. The weights are stacks, (experts, out, in)."""

    def mlp(linear: Callable[..., Tensor], rows: Tensor, gate: Any, up: Tensor, down: Tensor) -> Tensor:
        hidden = linear(rows, up)
        return linear(activation(hidden) if gate is None else activation(linear(rows, gate)) * hidden, down)

    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else up.dtype
    experts, order = chosen.flatten().sort(stable=True)
    rows = x.flatten(0, 1).to(dtype).index_select(0, order // chosen.shape[-1])  # in the order of their experts
    ends = torch.searchsorted(experts, torch.arange(1, len(up) + 1, device=x.device), out_int32=True)
    if fast.enabled and choices.groups_matmuls(hardware.features(x.device), dtype, up.shape[1:]):
        outputs = mlp(lambda a, stack: F.grouped_mm(a, stack.to(dtype).mT, offs=ends), rows, gate, up, down)
    else:
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        by_expert = zip(rows.split(sizes), [None] * len(up) if gate is None else gate, up, down, strict=True)
        outputs = torch.cat([mlp(cpu.linear, *expert) for expert in by_expert if len(expert[0])])
    return outputs.index_select(0, order.argsort()).view(*chosen.shape, -1)
