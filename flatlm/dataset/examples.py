"""Cut a corpus into numbered training examples, whose per-token flags hold the loss mask and the sequence starts."""

import hashlib
import json
import math
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from config import Config
from flatlm.dataset.token_cache import Corpus

TRAINED, NEW_SEQUENCE, NEW_ANSWER = 1, 2, 4  # bits of a token's flags. TRAINED is the loss mask


class Sequence(NamedTuple):
    ids: list[int]
    trained: list[bool]  # the loss mask


class Example(NamedTuple):
    """One training example: a span of text, a chat, a preference pair, or a group of completions."""

    ids: np.ndarray
    flags: np.ndarray | None = None  # one per token; None means a single sequence with every token trained
    note: dict[str, Any] | None = None


def flatten(answers: list[list[Sequence]]) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the sequences of all of an example's completions. Return the ids and the flags, both (tokens,)."""
    flags = []
    for answer in answers:
        for index, sequence in enumerate(answer):
            flags.append(np.array(sequence.trained, np.uint8) * TRAINED)
            flags[-1][0] = NEW_SEQUENCE | NEW_ANSWER if index == 0 else NEW_SEQUENCE
    return np.array([i for answer in answers for s in answer for i in s.ids], np.int32), np.concatenate(flags)


class Windows:
    """Examples that start every `stride` tokens. Each has up to length + 1 tokens, since the last is only a target."""

    def __init__(self, corpus: Corpus, length: int, stride: int, score_once: bool = False) -> None:
        self.corpus, self.length, self.stride, self.score_once = corpus, length, stride, score_once
        self.mean_tokens = float(min(length, len(corpus) - 1))

    def __len__(self) -> int:
        targets = len(self.corpus) - 1
        return 0 if targets < 1 else 1 + max(0, math.ceil((targets - self.length) / self.stride))

    def tokens(self, row: int) -> int:
        return min(self.length, len(self.corpus) - 1 - row * self.stride)

    def span(self, row: int) -> tuple[int, int]:
        start = self.corpus.start + row * self.stride
        return start, start + self.tokens(row) + 1

    def __getitem__(self, row: int) -> Example:
        ids = self.corpus.read(*self.span(row))
        if not (self.score_once and row and self.stride < self.length):
            return Example(ids)
        flags = np.where(np.arange(len(ids)) > self.length - self.stride, TRAINED, 0).astype(np.uint8)
        flags[0] = NEW_SEQUENCE
        return Example(ids, flags)


class DocumentRows:
    """One example per document. Plain text is truncated to `length`; chats were already fitted when tokenized."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.numbers = corpus, corpus.documents()
        self.limit = len(corpus) if len(corpus.flags) else length + 1
        lengths = np.diff(
            corpus.ends[self.numbers.start : self.numbers.stop].clip(max=corpus.stop), prepend=corpus.start
        )
        self.cut = int((lengths > self.limit).sum())
        self.mean_tokens = max(1.0, float(lengths.clip(max=self.limit).sum() / max(len(lengths), 1) - 1))

    def __len__(self) -> int:
        return len(self.numbers)

    def tokens(self, row: int) -> int:
        start, stop = self.corpus.span(self.numbers[row])
        return min(stop - start, self.limit) - 1

    def span(self, row: int) -> tuple[int, int]:
        start, _ = self.corpus.span(self.numbers[row])
        return start, start + self.tokens(row) + 1

    def __getitem__(self, row: int) -> Example:
        corpus, (start, stop) = self.corpus, self.span(row)
        flags = corpus.read(start, stop, corpus.flags) if len(corpus.flags) else None
        return Example(corpus.read(start, stop), flags, corpus.note(self.numbers[row]))


Rows = Windows | DocumentRows


class Pick(NamedTuple):
    """An example that has been chosen but not yet read, so that each rank reads only its own examples."""

    rows: Rows
    number: int


def lay_out(corpus: Corpus, config: Config, training: bool) -> Rows:
    data = config.data
    if not config.reads_text or data.layout == "documents":
        return DocumentRows(corpus, data.row_length)
    stride = data.row_length
    if training and data.layout == "windows":  # validation scores each token once
        stride = data.stride or max(1, data.row_length // 2)
    return Windows(corpus, data.row_length, stride)


def shuffled(index: int, count: int, *seed: object) -> int:
    """Return entry `index` of a seeded permutation of range(count), computed by a Feistel cipher without storing it."""
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask, keys = (1 << bits) - 1, hashlib.blake2b(repr(seed).encode(), digest_size=48).digest()
    while True:  # The cipher permutes range(4**bits). Repeating it until the result is in range keeps it one-to-one.
        left, right = index >> bits, index & mask
        for at in range(0, len(keys), 8):
            mixed = (right + int.from_bytes(keys[at : at + 8], "big")) * 0x9E3779B97F4A7C15 % 2**64
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % 2**64
            left, right = right, left ^ (mixed >> 32 & mask)
        index = left << bits | right
        if index < count:
            return index


def to_bytes(examples: list[Example], position: Any) -> bytes:
    """Serialize a step's examples and the data position after them, to send to other ranks without pickle."""
    arrays = {f"ids{index}": example.ids for index, example in enumerate(examples)}
    arrays |= {f"flags{index}": example.flags for index, example in enumerate(examples) if example.flags is not None}
    rest = json.dumps([[example.note for example in examples], position]).encode()
    return safetensors.numpy.save(arrays | {"rest": np.frombuffer(rest, np.uint8)})


def from_bytes(payload: bytes) -> tuple[list[Example], Any]:
    arrays = safetensors.numpy.load(payload)
    notes, position = json.loads(arrays["rest"].tobytes())
    examples = [Example(arrays[f"ids{index}"], arrays.get(f"flags{index}"), note) for index, note in enumerate(notes)]
    return examples, position
