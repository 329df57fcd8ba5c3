"""Scaled dot-product attention. `attention` picks the kernel, the same one whether compiled or not.

Time follows what the queries can see, and nothing of size time x time is built, but for the KV cache's mask and for
compiled documents with attention dropout.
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
    """q, k and v are (batch, heads, time, width); k and v may have fewer heads."""
    if not fast.enabled:
        with sdpa_kernel(SDPBackend.MATH):
            return _sdpa(q, k, v, as_mask(visible, q, k), dropout)
    if isinstance(visible, Tensor) or visible.mask is not None:
        return _sdpa(q, k, v, as_mask(visible, q, k), dropout)

    device, documents, window = hardware.features(q.device), visible.documents, visible.window
    has_varlen = hardware.runs_varlen(device, q.dtype, q.shape[-1], dropout)
    if documents is not None:
        if has_varlen:
            return _varlen(q, k, v, documents, window)
        if dropout and torch.compiler.is_compiling():  # _opaque's backward pass would draw other random numbers
            return _sdpa(q, k, v, as_mask(visible, q, k), dropout)
        return _document_by_document(q, k, v, documents, window, dropout)
    if window is not None and window < k.shape[2]:
        return _varlen(q, k, v, None, window) if has_varlen else _causal(q, k, v, window, dropout)
    # cuDNN plans anew for each shape, so it gets only a training step's unpacked rows, whose shape is fixed.
    if torch.is_grad_enabled() and hardware.runs_cudnn(device, q.dtype, q.shape[-1], dropout):
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
            return _causal(q, k, v, None, dropout)
    return _causal(q, k, v, None, dropout)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool = False) -> Tensor:
    rows, heads, queries, width = q.shape
    if queries == 1 and k.shape[1] != heads and (mask is None or mask.shape[1:3] == (1, 1)):
        # In decoding, the heads that share keys stand in as queries, so that the KV cache is not repeated for them.
        y = F.scaled_dot_product_attention(q.reshape(rows, k.shape[1], -1, width), k, v, mask, dropout)
        return y.reshape(rows, heads, 1, -1)
    if hardware.repeats_keys(hardware.features(q.device), q.dtype, q.shape[-1], masked=mask is not None):
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal, enable_gqa=k.shape[1] != heads)


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    """Each row is one sequence, whose queries are the last of its keys."""
    queries = q.shape[2]
    if window is not None and k.shape[2] >= queries + window:  # no query reaches the first keys
        k, v = (x[:, :, 1 - queries - window :] for x in (k, v))
    keys = k.shape[2]
    if queries == 1:
        return _sdpa(q, k, v, None, dropout)
    if keys > 2 * queries:
        return _sdpa(q, k, v, band(queries, keys, window, q.device), dropout)
    if keys > queries:  # the causal kernel needs a square, and skips more than the queries made up for it cost
        return _causal(F.pad(q, (0, 0, keys - queries, 0)), k, v, window, dropout)[:, :, -queries:]
    if not dropout and cpu.is_short_causal(q, k):
        return cpu.CausalAttention.apply(q, k, v, window)
    if window is not None and window < keys:
        return _sliding(q, k, v, window, dropout)
    return _sdpa(q, k, v, None, dropout, causal=True)


def _sliding(q: Tensor, k: Tensor, v: Tensor, window: int, dropout: float) -> Tensor:
    """A block of queries at a time, with only the blocks of keys that its window reaches."""
    size = max(64, window // 2)
    earlier = math.ceil((window - 1) / size)
    bias = torch.where(band(size, (earlier + 1) * size, window, q.device), 0.0, -torch.inf).type_as(q)
    key_blocks, value_blocks = k.split(size, 2), v.split(size, 2)  # a slice's gradient would be as long as the row
    outputs = []
    for index, queries in enumerate(q.split(size, 2)):
        first = max(0, index - earlier)
        keys, values = (torch.cat(blocks[first : index + 1], 2) for blocks in (key_blocks, value_blocks))
        start = (earlier - index + first) * size
        mask = bias[: queries.shape[2], start : start + keys.shape[2]]
        outputs.append(_sdpa(queries, keys, values, mask, dropout).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


def _end_to_end(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each as (tokens, heads, width). The keys and values of a shared prompt are repeated for each of its answers."""
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    if documents is not None and documents.source is not None:
        k, v = k.index_select(0, documents.source), v.index_select(0, documents.source)
    return q, k, v


def _varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, window: int | None) -> Tensor:
    """One call of flash attention for all documents. Without any, each row is one."""
    from torch.nn.attention.varlen import varlen_attn

    rows, heads, time, _ = q.shape
    if documents is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device)
        layout = (starts * time, starts * k.shape[2], time, k.shape[2])
    else:
        layout = (documents.query_offsets, documents.key_offsets, documents.longest, documents.longest)
    q, k, v = (repeat_heads(x, heads).contiguous() for x in _end_to_end(q, k, v, documents))  # torch 2.11's lacks GQA
    y: Any = varlen_attn(q, k, v, *layout, window_size=(-1 if window is None else window - 1, 0))
    return y.unflatten(0, (rows, time)).transpose(1, 2)


def _document_by_document(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None, dropout: float
) -> Tensor:
    tokens = _end_to_end(q, k, v, documents)
    if torch.compiler.is_compiling():
        y = _opaque(*tokens, documents.host_offsets, window)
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


# To torch.compile that loop is one operator. Traced, it would be unrolled, and compiled anew for every batch.


@torch.library.custom_op("flatlm::attention_by_document", mutates_args=())
def _opaque(q: Tensor, k: Tensor, v: Tensor, host_offsets: Tensor, window: int | None) -> Tensor:
    return _loop(q, k, v, host_offsets.numpy(), window).contiguous()


@torch.library.custom_op("flatlm::attention_by_document_backward", mutates_args=())
def _opaque_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, host_offsets: Tensor, window: int | None
) -> list[Tensor]:
    """Runs the forward pass again. Inside an operator only torch.func differentiates, and only torch's own kernels."""
    offsets = host_offsets.numpy()
    with fast.plain():
        pull_back = torch.func.vjp(lambda q, k, v: _loop(q, k, v, offsets, window), q, k, v)[1]
    return [x.contiguous() for x in pull_back(grad)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.window = inputs
    ctx.save_for_backward(*tensors)


_opaque.register_fake(lambda q, *_: q.new_empty(q.shape))
_opaque_backward.register_fake(lambda grad, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
_opaque.register_autograd(
    lambda ctx, grad: (*_opaque_backward(grad, *ctx.saved_tensors, ctx.window), None, None), setup_context=_save
)
