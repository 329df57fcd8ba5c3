"""A training row as tokens, and the flags that say what each token is."""

import json
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

TRAINED, NEW_SEQUENCE, NEW_ANSWER = 1, 2, 4  # bits of a token's flags. TRAINED is the loss mask


class Sequence(NamedTuple):
    ids: list[int]
    trained: list[bool]  # the loss mask


class Example(NamedTuple):
    """One row of a batch: a stretch of text, a chat, a pair or a group."""

    ids: np.ndarray
    flags: np.ndarray | None = None  # None is one sequence with every token trained
    note: dict[str, Any] | None = None


class Piece(NamedTuple):
    """A document, or a part of a long one. Its last part carries the key, and all that follows the key here."""

    ids: np.ndarray
    size: int  # bytes of text
    key: bytes | None  # a hash of the content. It decides order and split, so names and encodings do not
    fingerprint: bytes = b""  # a hash of the content without its white space, by which copies are known
    where: str = ""  # its file, and line or row
    flags: np.ndarray | None = None
    note: bytes = b""  # JSON: a group's rewards, a label, a margin, or a prompt's other columns


def without_spaces(text: bytes) -> bytes:
    return text.translate(None, b" \t\r\n\v\f")


def flatten(answers: list[list[Sequence]]) -> tuple[np.ndarray, np.ndarray]:
    """Every sequence of a row end to end, with flags that say where each starts and what is trained."""
    flags = []
    for answer in answers:
        for index, sequence in enumerate(answer):
            flags.append(np.array(sequence.trained, np.uint8) * TRAINED)
            flags[-1][0] = NEW_SEQUENCE | NEW_ANSWER if index == 0 else NEW_SEQUENCE
    return np.array([i for answer in answers for s in answer for i in s.ids], np.int32), np.concatenate(flags)


def to_bytes(examples: list[Example], position: Any) -> bytes:
    """A step's rows and the data's position after them, to send to other ranks without pickle."""
    arrays = {f"ids{row}": example.ids for row, example in enumerate(examples)}
    arrays |= {f"flags{row}": example.flags for row, example in enumerate(examples) if example.flags is not None}
    rest = json.dumps([[example.note for example in examples], position]).encode()
    return safetensors.numpy.save(arrays | {"rest": np.frombuffer(rest, np.uint8)})


def from_bytes(payload: bytes) -> tuple[list[Example], Any]:
    arrays = safetensors.numpy.load(payload)
    notes, position = json.loads(arrays["rest"].tobytes())
    return [Example(arrays[f"ids{row}"], arrays.get(f"flags{row}"), note) for row, note in enumerate(notes)], position
