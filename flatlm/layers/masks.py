"""Which keys each query may see, in the forms that attention kernels take.

A Mask is one of:
- None: every key up to the query.
- A tensor (batch, 1 or heads, queries, keys): True where it may look, or a bias that is minus infinity where not.
- A tuple: the lengths of documents laid end to end, none of which sees another.
- Shared: the same, in a row that leaves out the prompts that would be repeated.
- Flex attention's block mask.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flatlm.common import choices, hardware
from flatlm.layers import fast


@dataclasses.dataclass
class Shared:
    """Stands in for `lengths` in a row without the repeats."""

    lengths: tuple[int, ...]  # of the whole sequences
    own: tuple[int, ...]  # how many of the last tokens of each are read
    kept: Tensor  # for each token that is read, its place in the whole row
    source: Tensor  # for each token of the whole row, its place among those that are read


Mask = Any
Lengths = tuple[int, ...] | Shared


def document_positions(lengths: Lengths, rows: int, device: torch.device) -> Tensor:
    if isinstance(lengths, Shared):
        return document_positions(lengths.lengths, rows, device)[:, lengths.kept]
    return hardware.send(torch.cat([torch.arange(n) for n in lengths]).view(rows, -1), device)


def document_mask(positions: Tensor) -> Tensor:
    index = torch.arange(positions.shape[1], device=positions.device)
    return ((index <= index[:, None]) & (index >= (index - positions)[..., None]))[:, None]


def shared_mask(shared: Shared) -> Tensor:
    whole = document_mask(document_positions(shared.lengths, 1, shared.kept.device))[:, :, shared.kept]
    return whole.new_zeros(*whole.shape[:3], len(shared.kept)).index_add(3, shared.source, whole)


def within_documents(lengths: Lengths, positions: Tensor, compiled: bool, dropout: float = 0.0) -> Mask:
    """Attention that stays inside each document, in the form that is fastest here."""
    if fast.enabled and not compiled:
        return lengths
    if isinstance(lengths, Shared):
        return shared_mask(lengths)
    if fast.enabled and choices.compiled_documents(hardware.features(positions.device), dropout) == "flex":
        return block_mask(positions, compiled=True)
    return document_mask(positions)


def block_mask(positions: Tensor, compiled: bool = False) -> Mask:
    """Unless it is compiled, torch builds the whole square mask on the way."""
    from torch.nn.attention.flex_attention import create_block_mask

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - positions[row, query])

    rows, width = positions.shape
    create = fast.compiled(create_block_mask) if compiled else create_block_mask
    return create(sees, rows, None, width, width, device=positions.device)


def as_mask(visible: Mask, q: Tensor, k: Tensor) -> Tensor:
    """Any of the forms as a boolean mask, for attention that is written out in full."""
    rows, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if visible is None:
        return torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if isinstance(visible, Tensor):
        return visible
    if isinstance(visible, Shared):
        return shared_mask(visible)
    if isinstance(visible, tuple):
        return document_mask(document_positions(visible, rows, q.device))
    from torch.nn.attention.flex_attention import create_mask

    return create_mask(visible.mask_mod, rows, 1, queries, keys, q.device)


def as_bias(visible: Mask, q: Tensor, k: Tensor) -> Tensor:
    """Any of the forms as something to add to the scores."""
    mask = as_mask(visible, q, k)
    return mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
