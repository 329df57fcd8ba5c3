"""Metrics as (sum, count) pairs. They add up over micro-batches, steps and ranks, and are divided only at the end."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Metrics = dict[str, tuple[Any, Any]]  # each part is a number, or a tensor that is still on the device


def in_float64(value: Any) -> Any:
    """So that a sum over thousands of steps keeps its digits. MPS has nothing wider than float32."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(torch.float32 if value.is_mps else torch.float64)


def add(totals: Metrics, more: Metrics) -> Metrics:
    """Tensors are added where they are, and not read."""
    result = dict(totals)
    for name, (total, count) in more.items():
        total_before, count_before = result.get(name, (0, 0))
        result[name] = total_before + in_float64(total), count_before + in_float64(count)
    return result


def means(metrics: Metrics, gather: Callable[[Metrics], list[Metrics]]) -> dict[str, float]:
    """Each sum over its count, both taken over all ranks. This reads the device."""
    mine = {name: (float(total), float(count)) for name, (total, count) in metrics.items()}
    return {name: total / count for name, (total, count) in functools.reduce(add, gather(mine)).items() if count}
