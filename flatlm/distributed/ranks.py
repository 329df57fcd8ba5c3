"""How the processes agree on counts, signals and failures, without waiting for their devices.

They talk through a gloo group of their own, in host memory. Every exchange opens with an all-reduce of the same small
tensor, whose first element says "I have failed". So a rank that fails meets the others in whichever exchange they
have reached, and all leave the loop together.
"""

import atexit
import contextlib
import functools
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from flatlm.common.errors import RunError, first_line

SLOTS = 8  # numbers that fit in the opening all-reduce
PATIENCE = timedelta(days=14)  # for a large corpus to be tokenized. If the main process dies, the wait ends at once
GRACE = 5  # seconds for a rank that has failed to say why: a launcher kills it as soon as another exits


class PeerError(RunError):
    """Another process has failed, and has said so."""


@functools.cache
def host_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=timeout)


class Ranks:
    """Every process must make the same calls in the same order."""

    def __init__(self, rank: int, world: int) -> None:
        self.rank = rank
        self.world = world
        self.is_main = rank == 0
        self.ranks_per_row = 1  # Under context or tensor parallelism, several train on the same examples.
        self.group = host_group() if world > 1 else None
        self.patient_group = host_group(PATIENCE) if world > 1 else None

    def all_reduce(self, values: Sequence[Any], failure: str | None = None) -> list[float]:
        """Sums host numbers over all processes, or raises PeerError if one of them has failed."""
        numbers = np.zeros(1 + max(SLOTS, len(values)))
        numbers[: 1 + len(values)] = [failure is not None, *map(float, values)]
        if self.group:
            dist.all_reduce(torch.from_numpy(numbers[: 1 + SLOTS]), group=self.group)
            if numbers[0]:
                first = next(filter(None, self.exchange(failure)))
                if failure is None:
                    raise PeerError(first)
            elif len(values) > SLOTS:
                dist.all_reduce(torch.from_numpy(numbers[1 + SLOTS :]), group=self.group)
        return numbers[1 : 1 + len(values)].tolist()

    def sum(self, values: Sequence[Any]) -> list[float]:
        """Sum host numbers over the data-parallel ranks."""
        return [total / self.ranks_per_row for total in self.all_reduce(values)]

    def reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a device tensor over the data-parallel ranks. The host does not wait for it."""
        if self.world == 1:
            return tensor
        total = tensor.detach() / self.ranks_per_row
        dist.all_reduce(total)
        return total

    def any_rank(self, flag: bool) -> bool:
        return self.all_reduce([flag])[0] > 0

    def exchange(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def raise_if_peer_failed(self) -> None:
        """Call this before a collective of the devices that follows work which could fail on one process alone."""
        self.all_reduce([])

    def announce_failure(self, error: Exception) -> None:
        self.all_reduce([], failure=f"process {self.rank} failed ({first_line(error)})")

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """As Accelerate's `main_process_first`, but the others wait however long it takes, and hear if it fails."""

        def meet() -> None:
            if self.patient_group:
                dist.all_reduce(torch.zeros(1), group=self.patient_group)

        if not self.is_main:
            meet()
            self.raise_if_peer_failed()
            yield
            return
        try:
            yield
        except Exception as error:
            meet()
            self.announce_failure(error)
            raise
        meet()
        self.raise_if_peer_failed()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value. It is pickled, so this is for rows of metrics, validation and rollouts."""
        self.raise_if_peer_failed()
        return self.exchange(value)

    def gather_shares(self, value: Any) -> list[Any]:
        """Return each data-parallel rank's value."""
        return self.gather(value)[:: self.ranks_per_row]

    def broadcast(self, value: Any) -> Any:
        """The main process's value, pickled."""
        return self.gather(value if self.is_main else None)[0]

    def broadcast_bytes(self, payload: bytes | None) -> bytes:
        """The main process's bytes."""
        mine = payload if self.is_main and payload else b""
        [size] = self.all_reduce([len(mine)])
        buffer = bytearray(mine or int(size))
        if self.group and size:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=self.group)
        return bytes(buffer)


def leave_group() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def leaving_group_if_finished() -> Iterator[None]:
    """Under NCCL, leaving the group waits for the other ranks. After a failure they may never come."""
    atexit.unregister(leave_group)
    yield
    atexit.register(leave_group)


@contextlib.contextmanager
def exiting_at_once_on_failure() -> Iterator[None]:
    """Around a command: a rank that fails alone must end, so that the launcher frees every GPU of the job."""
    try:
        yield
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else traceback.format_exc()
        if not (status and dist.is_available() and dist.is_initialized()):
            raise
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            print("" if isinstance(status, int) else status, file=sys.stderr, flush=True)
        if isinstance(error.__context__, PeerError):
            time.sleep(GRACE)
        os._exit(status if isinstance(status, int) else 1)
