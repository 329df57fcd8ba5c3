"""Context parallelism, as in DeepSpeed-Ulysses: each rank on the mesh's cp axis takes a part of every sequence.

Every layer except attention must treat each position independently. Before `Attention.attend`, an all-to-all turns
(some positions, all heads) into (all positions, some heads), and a second one turns the result back. So attention's
kernels, document masks and sliding windows need no change. The model still takes whole sequences and returns whole
results, so objectives need no change either.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from flatlm.layers.head import IGNORE


class AllToAll(torch.autograd.Function):
    """Scatters dimension `split` across the ranks and gathers dimension `join`. The backward pass does the reverse."""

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


def summed(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return the sum of every rank's `part`. Its gradient flows into this rank's part only."""
    total = part.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    # Scale the gradient, because DDP and FSDP2 average the ranks' gradients, but these must be summed.
    return total + group.size() * (part - part.detach()) if part.requires_grad else total


def split(model: Any, group: dist.ProcessGroup) -> None:
    """Make the model split each call that has targets across the ranks. Every rank runs generation in full."""
    rank, size = group.rank(), group.size()
    whole_forward = model.forward

    def attend(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Tensor:
        if model.row_part == (0, 1):
            return kernel(q, k, v, *args)
        repeats = math.lcm(k.shape[1], size) // k.shape[1]  # Every rank needs whole key-value heads.
        k, v = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (k, v))
        q, k, v = (AllToAll.apply(x, 1, 2, group) for x in (q, k, v))
        return AllToAll.apply(kernel(q, k, v, *args), 2, 1, group)

    def forward(ids: Tensor, targets: Tensor | None = None, weights: Tensor | None = None, **options: Any) -> Any:
        # row_part stays set after the call, because activation checkpointing reruns blocks in the backward pass.
        model.row_part = (0, 1) if targets is None else (rank, size)
        if targets is None:
            return whole_forward(ids, **options)
        time = ids.shape[1]
        padding = -time % size  # Only packed chats need padding, which becomes one more packed sequence.
        if padding and options.get("lengths"):
            options["lengths"] = (*options["lengths"], padding)

        def part(x: Tensor | None, filler: int = 0) -> Tensor | None:
            return None if x is None else F.pad(x, (0, padding), value=filler).chunk(size, 1)[rank].contiguous()

        def joined(x: Tensor) -> Tensor:
            if x.ndim:  # To concatenate along the time axis, sum parts that are zero at the other ranks' positions.
                x = torch.cat([x if other == rank else torch.zeros_like(x) for other in range(size)], 1)[:, :time]
            return summed(x, group)

        options |= {name: part(options[name]) for name in ("noise", "extras_over") if name in options}
        has_extras = options.get("extras_over") is not None
        output = whole_forward(part(ids), part(targets, IGNORE), part(weights), **options)
        result = output[0] if has_extras else output
        result = tuple(map(joined, result)) if isinstance(result, tuple) else joined(result)
        if not has_extras:
            return result
        return result, [{name: summed(x, group) for name, x in block.items()} for block in output[1]]

    for block in model.blocks:
        block.attention.attend = functools.partial(attend, block.attention.attend)
    model.forward = forward
