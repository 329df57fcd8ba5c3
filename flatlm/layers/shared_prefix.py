"""Prefix sharing: the answers of a pair or a group go through the model after a single copy of their prompt.

A packed row holds whole sequences, end to end. The start that one has in common with the one before is left out of the
row that the model reads. Only attention needs it, and takes those keys and values from the first copy.
"""

import itertools

import numpy as np
import torch

from flatlm.common.hardware import send
from flatlm.dataset.examples import NEW_SEQUENCE, TRAINED, Example
from flatlm.layers.masks import Shared


def find(examples: list[Example], device: torch.device) -> Shared | None:
    """From the examples of a packed batch, which are on the host, so a GPU is not waited for."""
    sequences = [
        (example.ids[start:stop], example.flags[start:stop] & TRAINED)
        for example in examples
        if example.flags is not None
        for start, stop in itertools.pairwise([*np.flatnonzero(example.flags & NEW_SEQUENCE), len(example.ids)])
        if stop - start > 1
    ]
    lengths = [len(ids) - 1 for ids, _ in sequences]  # the last token is only a target
    own = lengths[:1]
    for (before, trained_before), (ids, trained) in itertools.pairwise(sequences):
        n = min(len(before), len(ids))
        differs = (before[:n] != ids[:n]) | (trained_before[:n] > 0) | (trained[:n] > 0)
        common = int(differs.argmax()) if differs.any() else n - 1
        own.append(len(ids) - 1 - max(common - 1, 0))  # the token that predicts an answer's first is that answer's
    return None if own == lengths else layout(lengths, own, device)


def layout(lengths: list[int], own: list[int], device: torch.device) -> Shared:
    sources, kept = [torch.arange(0)], []
    for stop, read, length, count in zip(np.cumsum(lengths), np.cumsum(own), lengths, own, strict=True):
        sources.append(torch.cat([sources[-1][: length - count], torch.arange(read - count, read)]))
        kept.append(torch.arange(stop - count, stop))
    return Shared(tuple(lengths), tuple(own), send(torch.cat(kept), device), send(torch.cat(sources), device))
