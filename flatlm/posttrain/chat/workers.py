"""A function over a long run of items, on all cores and in order, for work that holds Python's lock.

torch's DataLoader does the plumbing: it reads only a little ahead, notices a dead worker, and leaves none behind.
"""

import itertools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from flatlm.common.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Calls:
    """A dataset whose keys are a function's arguments."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except UserError as error:
            return error  # if it were raised, DataLoader would put a traceback into its message


def can_fork() -> bool:
    """A worker that is not forked imports torch anew, which takes seconds and hundreds of megabytes a core."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and is_main_thread and not multiprocessing.current_process().daemon


def start_worker(number: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork


def map_on_all_cores(function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    import torch

    from flatlm.common.hardware import cores

    first = list(itertools.islice(items, 2 * cores()))
    items = itertools.chain(first, items)
    count = len(first) // 2  # a worker must have a few items to be worth starting
    if count < 2 or not can_fork():
        yield from map(function, items)
        return
    calls: Any = Calls(function)
    results = torch.utils.data.DataLoader(
        calls,
        batch_size=None,
        sampler=items,
        num_workers=count,
        collate_fn=lambda result: result,
        worker_init_fn=start_worker,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the run's, and only when the cache is cold
    )
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result
