"""Scaled dot-product attention. `attention` picks the kernel, and makes the same choice with or without torch.compile.

The cost grows with the number of keys that the queries can see, and the fast paths avoid a dense (time, time) mask. The
exceptions are the KV cache's mask, and packed documents under torch.compile with attention dropout.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flatlm.common import hardware
from flatlm.layers import fast
from flatlm.layers.kernels import cpu
from flatlm.layers.masks import Documents, Mask, as_mask, band


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Mask, dropout: float = 0.0) -> Tensor:
    """Return the attention output. It and q, k and v are (batch, heads, time, width); k and v may have fewer heads."""
    if not fast.enabled:
        with sdpa_kernel(SDPBackend.MATH):
            return _sdpa(q, k, v, as_mask(visible, q, k), dropout)
    if isinstance(visible, Tensor) or visible.mask is not None:
        return _sdpa(q, k, v, as_mask(visible, q, k), dropout)

    device, documents, window = hardware.features(q.device), visible.documents, visible.window
    has_varlen = device.varlen and _runs_flash(q) and not dropout  # varlen_attn has no dropout.
    if documents is not None:
        if has_varlen:
            return _varlen(q, k, v, documents, window)
        # The custom operator recomputes its forward pass, which would draw a different dropout mask.
        if dropout and torch.compiler.is_compiling():
            return _sdpa(q, k, v, as_mask(visible, q, k), dropout)
        return _document_by_document(q, k, v, documents, window, dropout)
    if window is not None and window < k.shape[2]:
        return _varlen(q, k, v, None, window) if has_varlen else _causal(q, k, v, window, dropout)
    # cuDNN builds a plan for each new shape, so use it only for unpacked training batches, whose shape is fixed.
    if torch.is_grad_enabled() and device.cudnn and _runs_flash(q) and q.shape[-1] <= 128 and not dropout:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
            return _causal(q, k, v, None, dropout)
    return _causal(q, k, v, None, dropout)


def _runs_flash(q: Tensor) -> bool:
    """Return True if flash attention can be used. On some GPUs it has no backward pass for heads wider than 192."""
    is_half, width = q.dtype in (torch.bfloat16, torch.float16), q.shape[-1]
    return hardware.features(q.device).flash and is_half and width % 8 == 0 and width <= 192


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool = False) -> Tensor:
    rows, heads, queries, width = q.shape
    if queries == 1 and k.shape[1] != heads and (mask is None or mask.shape[1:3] == (1, 1)):
        # GQA decoding: treat the heads that share keys as query positions, so that the KV cache is not repeated.
        y = F.scaled_dot_product_attention(q.reshape(rows, k.shape[1], -1, width), k, v, mask, dropout)
        return y.reshape(rows, heads, 1, -1)
    # Among CUDA's fused kernels, only flash attention shares keys between heads, and it does not accept a mask.
    if hardware.features(q.device).kind == "cuda" and (mask is not None or not _runs_flash(q)):
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal, enable_gqa=k.shape[1] != heads)


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    """Compute causal attention over unpacked sequences. If k is longer than q, the queries are the last positions."""
    queries = q.shape[2]
    if window is not None and k.shape[2] >= queries + window:  # Drop the keys that are outside every query's window.
        k, v = (x[:, :, 1 - queries - window :] for x in (k, v))
    keys = k.shape[2]
    if queries == 1:
        return _sdpa(q, k, v, None, dropout)
    if keys > 2 * queries:
        return _sdpa(q, k, v, band(queries, keys, window, q.device), dropout)
    # The causal kernel needs as many queries as keys. It skips more work than the padded queries add.
    if keys > queries:
        return _causal(F.pad(q, (0, 0, keys - queries, 0)), k, v, window, dropout)[:, :, -queries:]
    if not dropout and cpu.is_short_causal(q, k):
        return cpu.CausalAttention.apply(q, k, v, window)
    if window is not None and window < keys:
        return _sliding(q, k, v, window, dropout)
    return _sdpa(q, k, v, None, dropout, causal=True)


def _sliding(q: Tensor, k: Tensor, v: Tensor, window: int, dropout: float) -> Tensor:
    """Compute sliding-window attention one block of queries at a time, using only the key blocks in its window."""
    size = max(64, window // 2)
    earlier = math.ceil((window - 1) / size)
    bias = torch.where(band(size, (earlier + 1) * size, window, q.device), 0.0, -torch.inf).type_as(q)
    # Use split, because the gradient of each slice would be as long as the whole sequence.
    key_blocks, value_blocks = k.split(size, 2), v.split(size, 2)
    outputs = []
    for index, queries in enumerate(q.split(size, 2)):
        first = max(0, index - earlier)
        keys, values = (torch.cat(blocks[first : index + 1], 2) for blocks in (key_blocks, value_blocks))
        start = (earlier - index + first) * size
        mask = bias[: queries.shape[2], start : start + keys.shape[2]]
        outputs.append(_sdpa(queries, keys, values, mask, dropout).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


def _flatten_batch(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> tuple[Tensor, Tensor, Tensor]:
    """Flatten q, k and v to (tokens, heads, width), repeating a shared prompt's keys and values for each completion."""
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    if documents is not None and documents.source is not None:
        k, v = k.index_select(0, documents.source), v.index_select(0, documents.source)
    return q, k, v


def _varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, window: int | None) -> Tensor:
    """Compute all documents in one call of varlen flash attention. Without `documents`, each sequence counts as one."""
    from torch.nn.attention.varlen import varlen_attn

    rows, heads, time, _ = q.shape
    if documents is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device)
        layout = (starts * time, starts * k.shape[2], time, k.shape[2])
    else:
        layout = (documents.query_offsets, documents.key_offsets, documents.longest, documents.longest)
    # Repeat the heads, because varlen_attn in torch 2.11 does not support GQA.
    q, k, v = (repeat_heads(x, heads).contiguous() for x in _flatten_batch(q, k, v, documents))
    y: Any = varlen_attn(q, k, v, *layout, window_size=(-1 if window is None else window - 1, 0))
    return y.unflatten(0, (rows, time)).transpose(1, 2)


def _document_by_document(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None, dropout: float
) -> Tensor:
    tokens = _flatten_batch(q, k, v, documents)
    if torch.compiler.is_compiling():
        y = _loop_op(*tokens, documents.host_offsets, window)
    else:
        y = _loop(*tokens, documents.host_offsets.numpy(), window, dropout)
    return y.unflatten(0, (q.shape[0], q.shape[2])).transpose(1, 2)


def _loop(q: Tensor, k: Tensor, v: Tensor, offsets: np.ndarray, window: int | None, dropout: float = 0.0) -> Tensor:
    queries, keys = np.diff(offsets, axis=0).T.tolist()
    outputs = []
    for document in zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True):
        own_q, own_k, own_v = (x.transpose(1, 2) for x in document)
        outputs.append(_causal(own_q, own_k, own_v, window, dropout).transpose(1, 2))
    return torch.cat(outputs, 1).squeeze(0)


# Under torch.compile, the loop over documents runs as one custom operator. If it were traced, it would be unrolled and
# recompiled for every batch.


@torch.library.custom_op("flatlm::attention_by_document", mutates_args=())
def _loop_op(q: Tensor, k: Tensor, v: Tensor, host_offsets: Tensor, window: int | None) -> Tensor:
    return _loop(q, k, v, host_offsets.numpy(), window).contiguous()


@torch.library.custom_op("flatlm::attention_by_document_backward", mutates_args=())
def _loop_op_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, host_offsets: Tensor, window: int | None
) -> list[Tensor]:
    """Recompute the forward pass and differentiate it. Only torch.func and plain kernels can, inside an operator."""
    offsets = host_offsets.numpy()
    with fast.plain():
        pull_back = torch.func.vjp(lambda q, k, v: _loop(q, k, v, offsets, window), q, k, v)[1]
    return [x.contiguous() for x in pull_back(grad)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.window = inputs
    ctx.save_for_backward(*tensors)


_loop_op.register_fake(lambda q, *_: q.new_empty(q.shape))
_loop_op_backward.register_fake(lambda grad, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
_loop_op.register_autograd(
    lambda ctx, grad: (*_loop_op_backward(grad, *ctx.saved_tensors, ctx.window), None, None), setup_context=_save
)
