"""KTO's mismatched rows: each prompt of a global batch, followed by the answer of the row before it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from data import Splitter
from flatlm.dataset.examples import TRAINED, Example, Sequence, flatten

Total = Callable[[list[Any]], list[float]]  # adds each number up over the data-parallel ranks


def all_answers(mine: list[list[int]], splitter: Splitter, total: Total) -> list[list[int]]:
    """Of the global batch, in order. Each rank fills in its own among zeros, so a sum gathers them without pickling."""
    [count] = total([len(mine)])
    own = dict(zip(splitter.share(list(range(int(count)))), mine, strict=True))
    lengths = np.array(total([len(own.get(row, ())) for row in range(int(count))]), int)
    ids = total([i for row, length in enumerate(lengths) for i in own.get(row, [0] * length)])
    return [answer.tolist() for answer in np.split(np.array(ids, int), lengths.cumsum()[:-1])]


def mismatched(mine: list[Example], splitter: Splitter, total: Total, longest: int) -> tuple[list[Example], int]:
    """This rank's share of them, cut to the `longest` sequence, and their number over all ranks."""
    starts = [int(np.argmax(np.bitwise_and(example.flags, TRAINED))) for example in mine]  # type: ignore[arg-type]
    answers = all_answers([e.ids[start:].tolist() for e, start in zip(mine, starts, strict=True)], splitter, total)
    examples = []
    for example, start, answer in zip(mine, starts, splitter.share(answers[-1:] + answers[:-1]), strict=True):
        ids = [*example.ids[:start].tolist(), *answer][:longest]
        examples.append(Example(*flatten([[Sequence(ids, [index >= start for index in range(len(ids))])]])))
    return examples, len(answers)
