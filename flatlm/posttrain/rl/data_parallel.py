"""What an objective may ask of the data-parallel ranks. In a run the engine answers."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn


class DataParallel(Protocol):
    def sum(self, values: Sequence[Any]) -> list[float]:
        """Of numbers on the host."""

    def reduce(self, tensor: Tensor) -> Tensor:
        """The sum of a tensor on the device, for which the host does not wait. Only within a step."""

    def gather_shares(self, value: Any) -> list[Any]:
        """Each rank's value. It is pickled."""

    def place_teacher(self, model: Any) -> nn.Module:
        """Takes a frozen model that was loaded on the host. Under FSDP2 its blocks are sharded."""


class OneRank:
    """Outside a run, as in eval.py."""

    def sum(self, values: Sequence[Any]) -> list[float]:
        return list(values)

    def reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather_shares(self, value: Any) -> list[Any]:
        return [value]

    def place_teacher(self, model: Any) -> nn.Module:
        return model
