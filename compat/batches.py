"""Examples to the tensors that the model takes."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import Config
from documents import NEW_ANSWER, NEW_SEQUENCE, TRAINED
from hardware import send
from layouts import Example
from ops import IGNORE
from tokenizer import Tokenizer


@dataclasses.dataclass
class Batch:
    """What one forward pass takes."""

    examples: list[Example]
    ids: Tensor  # (rows, time)
    targets: Tensor  # the token that follows each, or IGNORE
    answer: Tensor  # which answer of the batch each token belongs to: a pair has two, a group several
    lengths: tuple[int, ...] | None  # of the sequences that fill the rows, if they must not see each other
    count: int  # of targets
    tokens: int  # that the model reads, without padding

    def map(self, move: Any) -> "Batch":
        return dataclasses.replace(self, ids=move(self.ids), targets=move(self.targets), answer=move(self.answer))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: send(tensor, device))


def shifted(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. This is the one place where the shift by one happens."""
    ids = example.ids.astype(np.int64)
    return ids[:-1], ids[1:] if example.flags is None else np.where(example.flags[1:] & TRAINED, ids[1:], IGNORE)


def stack(examples: list[Example], width: int, eos: int | None = None) -> Batch:
    """Text, an example a row. Padding is on the right, where no real token looks. `eos` keeps documents apart."""
    ids = np.zeros((max(len(examples), 1), width), np.int64)
    targets = np.full_like(ids, IGNORE)
    for row, example in enumerate(examples):
        ids[row, : len(example.ids) - 1], targets[row, : len(example.ids) - 1] = shifted(example)
    lengths = None
    if eos is not None:
        ends = np.flatnonzero((ids == eos) | (np.arange(width) == width - 1)) + 1
        lengths = tuple(np.diff(ends, prepend=0).tolist())
    count, tokens = int((targets != IGNORE).sum()), sum(len(example.ids) - 1 for example in examples)
    return Batch(examples, torch.from_numpy(ids), torch.from_numpy(targets), torch.empty(0), lengths, count, tokens)


def pack(examples: list[Example]) -> Batch:
    """Chats, pairs and groups, all end to end in one row: there is no padding at all."""
    filler = Example(np.zeros(2, np.int64), np.array([NEW_SEQUENCE | NEW_ANSWER, 0], np.uint8))
    flags = np.concatenate([example.flags for example in examples or [filler]])
    ids, targets = shifted(Example(np.concatenate([example.ids for example in examples or [filler]]), flags))
    starts = np.flatnonzero(flags & NEW_SEQUENCE)
    read = flags[1:] & NEW_SEQUENCE == 0  # a sequence's last token predicts nothing
    answer = np.cumsum(flags[:-1] & NEW_ANSWER > 0) - 1
    lengths = tuple(n for n in (np.diff(starts, append=len(flags)) - 1).tolist() if n)
    ids_, targets_, answer_ = (torch.from_numpy(values[read])[None] for values in (ids, targets, answer))
    return Batch(
        examples, ids_, targets_, answer_, lengths, int((targets != IGNORE).sum()), sum(lengths) if examples else 0
    )


@dataclasses.dataclass
class Splitter:
    """Divides a global batch among processes, and each share into micro-batches."""

    micro_batch_size: int
    rank: int = 0
    world: int = 1
    width: int | None = None  # of pretraining's rows. None packs
    eos: int | None = None

    @classmethod
    def for_run(cls, config: Config, tokenizer: Tokenizer, size: int, rank: int = 0, world: int = 1) -> "Splitter":
        width = config.data.row_length if config.objective == "pretrain" else None
        return cls(size, rank, world, width, tokenizer.eos if config.data.document_attention else None)

    def share(self, rows: list[Any]) -> list[Any]:
        return rows[self.rank :: self.world]

    def split(self, mine: list[Example], total: int) -> list[Batch]:
        """Every rank gets as many micro-batches, or a collective would hang. One left over has no targets."""
        size = self.micro_batch_size
        parts = [mine[i * size : (i + 1) * size] for i in range(math.ceil(math.ceil(total / self.world) / size))]
        return [stack(part, self.width, self.eos) if self.width else pack(part) for part in parts]
