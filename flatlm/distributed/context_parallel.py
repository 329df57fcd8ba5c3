"""Context parallelism, as in DeepSpeed-Ulysses: the ranks along the mesh's cp axis each take a part of every row.

All but attention must work on each position alone. Around `Attention.attend`, an all-to-all trades (some positions,
all heads) for (all positions, some heads) and back, so its kernels, documents and windows are untouched. The model is
called with whole rows and returns whole results, so objectives do not know of it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from flatlm.distributed.mesh import Mesh
from flatlm.layers.head import IGNORE


class AllToAll(torch.autograd.Function):
    """Splits one dimension among the ranks and joins another. Its backward pass is the reverse trade."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, split: int, join: int, group: dist.ProcessGroup) -> Tensor:
        ctx.reverse = join, split, group
        sent = torch.stack(x.chunk(group.size(), split)).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return torch.cat(received.unbind(), join)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return AllToAll.apply(grad, *ctx.reverse), None, None, None


class Joined(torch.autograd.Function):
    """Every rank's part of a result: summed, or else end to end along the time axis."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup, is_sum: bool) -> Tensor:
        ctx.group, ctx.is_sum = group, is_sum
        parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(group.size())]
        dist.all_gather(parts, part.contiguous(), group=group)
        return torch.stack(parts).sum(0) if is_sum else torch.cat(parts, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        size = ctx.group.size()
        mine = grad if ctx.is_sum else grad.chunk(size, 1)[ctx.group.rank()]
        return mine * size, None, None  # the parts' gradients should add up, and DDP and FSDP2 will average them


def split(model: Any, mesh: Mesh) -> None:
    """Calls with targets are split. Generation is not: each rank does all of it."""
    group, size = mesh.grid["cp"].get_group(), mesh.cp_size
    whole_forward = model.forward

    def attend(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Tensor:
        if model.row_part == (0, 1):
            return kernel(q, k, v, *args)
        repeats = math.lcm(k.shape[1], size) // k.shape[1]  # so that every rank gets whole key-value heads
        k, v = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (k, v))
        q, k, v = (AllToAll.apply(x, 1, 2, group) for x in (q, k, v))
        return AllToAll.apply(kernel(q, k, v, *args), 2, 1, group)

    def forward(ids: Tensor, targets: Tensor | None = None, weights: Tensor | None = None, **options: Any) -> Any:
        # It stays set after the call, for blocks that activation checkpointing runs again in the backward pass.
        model.row_part = (0, 1) if targets is None else (group.rank(), size)
        if targets is None:
            return whole_forward(ids, **options)
        time = ids.shape[1]
        padding = -time % size  # only packed chats need any, and to them it is one more sequence
        if padding and options.get("lengths"):
            options["lengths"] = (*options["lengths"], padding)

        def part(x: Tensor | None, filler: int = 0) -> Tensor | None:
            return None if x is None else F.pad(x, (0, padding), value=filler).chunk(size, 1)[group.rank()].contiguous()

        def joined(x: Tensor) -> Tensor:
            return Joined.apply(x, group, False)[:, :time] if x.ndim else Joined.apply(x, group, True)

        options |= {name: part(options[name]) for name in ("noise", "extras_over") if name in options}
        has_extras = options.get("extras_over") is not None
        output = whole_forward(part(ids), part(targets, IGNORE), part(weights), **options)
        result = output[0] if has_extras else output
        result = tuple(map(joined, result)) if isinstance(result, tuple) else joined(result)
        if not has_extras:
            return result
        return result, [{name: Joined.apply(x, group, True) for name, x in block.items()} for block in output[1]]

    for block in model.blocks:
        block.attention.attend = functools.partial(attend, block.attention.attend)
    model.forward = forward
