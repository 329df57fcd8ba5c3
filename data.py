"""Turns text into batches of `(ids, targets)`.

1. Each data source is tokenized once into a corpus, which holds its documents end to end on disk.
2. The corpus is cut into numbered examples, which the code also calls rows. In pretraining, each is one sequence.
3. A feed yields the examples of one source, in a new order each epoch. `Data` mixes the feeds into global batches.
4. Each rank splits its share of a batch into micro-batches, and `shifted` turns each example into inputs and targets.

Only the config and the seed decide which examples a step gets. Ranks, micro-batches and interruptions do not.

    python data.py --config F    builds the token cache ahead of time, and shows statistics and an example
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import Config, Source
from flatlm import extensions
from flatlm.common.console import command
from flatlm.common.hardware import send
from flatlm.dataset import held_out
from flatlm.dataset.corpora import hold_out, load_corpus
from flatlm.dataset.examples import (
    NEW_ANSWER,
    NEW_SEQUENCE,
    TRAINED,
    Example,
    Pick,
    from_bytes,
    lay_out,
    shuffled,
    to_bytes,
)
from flatlm.dataset.mixture import Feed, Mixture
from flatlm.layers.head import IGNORE
from flatlm.sources import sources
from flatlm.tokenizer import Tokenizer


class CachedFeed(Feed):
    """Yields the examples of a source from the token cache, endlessly, and in a new order each epoch."""

    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        corpus = load_corpus(source, config, tokenizer)  # token ids, with an end token after each document
        val_fraction = sources.val_fraction(source, config.data)
        self.corpus, self.held_out, self.sealed = held_out.split(corpus, config.data, val_fraction)  # train, val, test
        self.config = config
        self.position = {"row": 0}

    def leave_out(self, held: held_out.HeldOut) -> None:
        """Remove copies of the validation and test text from the corpus, and cut what remains into examples."""
        corpus = held.removed_from(self.corpus, sources.cache_folder(self.config.data))
        # In the packed layout, example i is ids[i * seq_len : (i + 1) * seq_len + 1].
        self.rows = lay_out(corpus, self.config, training=True)

    def __next__(self) -> Pick:
        epoch, index = divmod(self.position["row"], len(self.rows))
        self.skip(1)
        return Pick(self.rows, shuffled(index, len(self.rows), self.config.seed, epoch))


def make_feed(source: Source, config: Config, tokenizer: Tokenizer) -> Feed:
    if not source.streaming:
        return CachedFeed(source, config, tokenizer)
    from flatlm.dataset.streaming import StreamFeed

    return StreamFeed(source, config, tokenizer)


def shifted(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Return an example's inputs and next-token targets, each (length - 1,). No other code shifts the targets."""
    ids = example.ids.astype(np.int64)
    inputs, targets = ids[:-1], ids[1:]
    if example.flags is not None:  # Apply the loss mask. In a chat, only the completions are trained on.
        targets = np.where(example.flags[1:] & TRAINED, targets, IGNORE)
    return inputs, targets


@dataclasses.dataclass
class Batch:
    """One micro-batch. Its counts are computed on the CPU, so that a step never waits for the GPU to learn them."""

    examples: list[Example]
    ids: Tensor  # (batch, time)
    targets: Tensor  # (batch, time): the next token at each position, or IGNORE
    answer: Tensor  # (1, time): the index of the completion that each token belongs to. It is empty for plain text.
    real: Tensor  # (batch, time): False on padding
    lengths: tuple[int, ...] | None  # the lengths of the packed sequences, if attention must stay inside each one
    count: int  # the number of targets that are not IGNORE
    tokens: int  # the number of input tokens, without padding

    @classmethod
    def of(cls, examples: list[Example], arrays: list[np.ndarray], lengths: tuple[int, ...] | None) -> "Batch":
        ids, targets, answer, real = map(torch.from_numpy, arrays)
        return cls(examples, ids, targets, answer, real, lengths, int((targets != IGNORE).sum()), int(real.sum()))

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        moved: dict[str, Any] = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **moved)

    def to(self, device: torch.device) -> "Batch":
        """Copy the tensors to the device. They are in pinned memory, so the CPU does not wait for the copy."""
        return self.map(lambda tensor: send(tensor, device))


def stack(examples: list[Example], width: int, eos: int | None = None) -> Batch:
    """Stack examples of plain text into a (batch, width) micro-batch. With `eos`, attention stays inside documents.

    Padding goes on the right, so the causal mask hides it from every real token.
    """
    ids = np.zeros((max(len(examples), 1), width), np.int64)
    targets = np.full_like(ids, IGNORE)
    real = np.zeros_like(ids, bool)
    for row, example in enumerate(examples):
        length = len(example.ids) - 1
        ids[row, :length], targets[row, :length] = shifted(example)
        real[row, :length] = True
    lengths = None
    if eos is not None:
        is_last = (ids == eos) | (np.arange(width) == width - 1)
        lengths = tuple(np.diff(np.flatnonzero(is_last) + 1, prepend=0).tolist())
    return Batch.of(examples, [ids, targets, np.zeros(0, np.int64), real], lengths)


def pack(examples: list[Example]) -> Batch:
    """Pack chats, preference pairs or groups end to end into a (1, time) micro-batch, which needs no padding."""
    parts = examples or [Example(np.zeros(2, np.int64), np.array([NEW_SEQUENCE | NEW_ANSWER, 0], np.uint8))]
    flags = np.concatenate([part.flags for part in parts])
    ids, targets = shifted(Example(np.concatenate([part.ids for part in parts]), flags))
    answer = np.cumsum(flags[:-1] & NEW_ANSWER > 0) - 1
    is_read = flags[1:] & NEW_SEQUENCE == 0  # A sequence's last token has no target, so it is not an input.
    real = np.full(len(ids), bool(examples))
    lengths = np.diff(np.flatnonzero(flags & NEW_SEQUENCE), append=len(flags)) - 1
    arrays = [array[None, is_read] for array in (ids, targets, answer, real)]
    return Batch.of(examples, arrays, tuple(lengths[lengths > 0].tolist()))


@dataclasses.dataclass
class Splitter:
    """Divides a global batch among the data-parallel ranks, and each rank's share into micro-batches."""

    micro_batch_size: int
    rank: int = 0
    world: int = 1
    width: int | None = None  # the sequence length for `stack`; None uses `pack` instead
    eos: int | None = None  # the end token, if attention must stay inside each document

    @classmethod
    def for_run(cls, config: Config, tokenizer: Tokenizer, size: int, rank: int = 0, world: int = 1) -> "Splitter":
        width = config.data.row_length if config.reads_text else None
        return cls(size, rank, world, width, tokenizer.eos if config.data.document_attention else None)

    def share(self, rows: list[Any]) -> list[Any]:
        return rows[self.rank :: self.world]

    def split(self, mine: list[Example], total: int) -> list[Batch]:
        """Split this rank's examples into micro-batches. `total` is the number of examples in the global batch.

        All ranks must run equally many micro-batches, or a collective would hang. So a rank's last may be empty.
        """
        size = self.micro_batch_size
        parts = [mine[start : start + size] for start in range(0, math.ceil(total / self.world), size)]
        return [stack(part, self.width, self.eos) if self.width else pack(part) for part in parts]


class Data(Mixture):
    """A run's data: the mixture of training sources, whose `take` picks examples, and the validation and test sets."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        training = {str(source.name): source for source in sources.training_sources(config.data)}
        feeds = {name: make_feed(source, config, tokenizer) for name, source in training.items()}
        self.validation, self.test = hold_out(feeds, config, tokenizer)
        self.tokenizer = tokenizer
        tokenizer.chats |= any("chats" in feed.rows.corpus.metadata["counts"] for feed in feeds.values())
        super().__init__(config, training, feeds)

    def validation_batches(self, name: str, splitter: Splitter) -> Iterator[list[Batch]]:
        """Yield this rank's micro-batches for each global batch of the named validation set."""
        rows = self.validation[name]
        size = self.config.train.largest_batch
        count = min(len(rows), size * (self.config.eval.max_batches or len(rows)))
        chosen = [i * len(rows) // count for i in range(count)]  # If eval.max_batches limits them, spread them evenly.
        for start in range(0, count, size):
            batch = chosen[start : start + size]
            yield splitter.split([rows[i] for i in splitter.share(batch)], len(batch))


class Loader:
    """Yields this rank's micro-batches for each step. A background thread reads and pins them one step ahead."""

    def __init__(self, data: Data, steps: int, splitter: Splitter, pin: bool, broadcast: Callable[..., bytes]) -> None:
        self.data = data
        self.steps = steps  # Each `next` returns the examples of this many steps. Only online RL asks for several.
        self.splitter = splitter
        self.pin = pin
        self.broadcast = broadcast  # sends rank 0's bytes to every rank
        self.is_broadcast = bool(data.streams) and splitter.world > 1  # Rank 0 reads and tokenizes streams for all.
        self.worker = ThreadPoolExecutor(1)

    def start(self) -> None:
        """Start reading from the data's current position, which a checkpoint may have restored."""
        self.position = self.data.state_dict()  # Checkpoints save this position, which leaves out the prefetched batch.
        self.prefetched = self.worker.submit(self.read)
        self.prefetched.result()  # Fail at once on unreachable data. In training, a stream would be retried.
        self.data.begin_training()

    def state_dict(self) -> Any:
        return self.position

    def read(self) -> Any:
        """Return the next batch and the data's position after it, serialized to bytes if rank 0 broadcasts them."""
        total = self.data.rows_in_next(self.steps)
        if self.is_broadcast:
            picks = self.data.take(total) if self.splitter.rank == 0 else []
            return to_bytes([rows[number] for rows, number in picks], self.data.state_dict())
        mine = self.splitter.share(self.data.take(total))
        return self.collate([rows[number] for rows, number in mine], total), self.data.state_dict()

    def collate(self, mine: list[Example], total: int) -> list[Batch]:
        batches = self.splitter.split(mine, total)
        return [batch.map(Tensor.pin_memory) for batch in batches] if self.pin else batches

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> list[Batch]:
        result = self.prefetched.result()
        if self.is_broadcast:
            result = from_bytes(self.broadcast(result))
        rows, self.position = result
        self.prefetched = self.worker.submit(self.read)
        return self.collate(self.splitter.share(rows), len(rows)) if self.is_broadcast else rows

    def metrics(self) -> dict[str, float]:
        return self.data.progress_at(self.position)

    def stop_retrying(self) -> None:
        self.data.stop_retrying()

    def close(self) -> None:
        self.stop_retrying()
        self.worker.shutdown(cancel_futures=True)
        self.data.close()


if __name__ == "__main__":
    with command():
        extensions.load("flatlm.lab.data_report", "data.py's report").main()
