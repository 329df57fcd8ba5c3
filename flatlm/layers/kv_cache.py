"""What generation remembers of the tokens so far."""

from typing import Any

from torch import Tensor


class LayerCache:
    """One block's keys and values, in buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.held: Any = None  # by a model that has a cache of its own

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add these, each (batch, heads, time, width), and return all that there are."""
        if self.length == 0:
            self.k, self.v = (x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (k, v))
        new = slice(self.length, self.length + k.shape[2])
        self.k[:, :, new] = k
        self.v[:, :, new] = v
        self.length = new.stop
        return self.k[:, :, : self.length], self.v[:, :, : self.length]

    def select(self, rows: Tensor) -> None:
        """Go on with only these rows of the batch, which may repeat."""
        k, v = self.k[:, :, : self.length], self.v[:, :, : self.length]
        self.length = 0
        self.extend(k[rows], v[rows])
