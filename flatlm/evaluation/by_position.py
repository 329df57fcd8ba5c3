"""Loss against position in the window. A model that uses its context gets better to the end, or at least no worse."""

import itertools
from pathlib import Path
from typing import Any

import torch

from config import Config
from flatlm.dataset.packing import Rows
from flatlm.evaluation.scores import batches, device_of
from flatlm.layers.head import IGNORE
from flatlm.tokenizer import Tokenizer
from model import Transformer

Bins = list[dict[str, Any]]


def bin_edges(length: int) -> list[int]:
    """Powers of two at the start, where the loss falls fast, and then eighths of the window."""
    doubling = (2**power for power in range(length.bit_length()) if 2**power < length / 8)
    return sorted({*doubling, *(length * part // 8 for part in range(9))})


@torch.no_grad()
def loss_by_position(model: Transformer, tokenizer: Tokenizer, config: Config, sources: dict[str, Rows]) -> Bins:
    """A prediction's position is the number of tokens that it follows in its window."""
    nats, counts = torch.zeros(2, config.data.row_length, dtype=torch.float64)
    for batch in (batch for rows in sources.values() for batch in batches(rows, config, tokenizer)):
        moved, width = batch.to(device_of(model)), batch.ids.shape[1]
        nats[:width] -= model(moved.ids, moved.targets, lengths=batch.lengths).sum(0).cpu()
        counts[:width] += (batch.targets != IGNORE).sum(0)
    return [
        {"first": start + 1, "last": stop, "loss": float(nats[start:stop].sum()) / tokens, "tokens": tokens}
        for start, stop in itertools.pairwise(bin_edges(len(nats)))
        if (tokens := int(counts[start:stop].sum()))
    ]


def plot(models: dict[str, Bins], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    lines = [
        axes.plot([(b["first"] + b["last"]) / 2 for b in bins], [b["loss"] for b in bins], marker="o")[0]
        for bins in models.values()
    ]
    axes.set(xlabel="position in the window", ylabel="loss")
    for label in axes.legend(lines, list(models)).get_texts():
        label.set_parse_math(False)
    figure.savefig(path, dpi=100)
