"""The switch between the fast paths and their plain twins in model.py, and compiling."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from flatlm.common import hardware

enabled = True


@contextlib.contextmanager
def plain(on: bool = True) -> Iterator[None]:
    global enabled
    before = enabled
    enabled = enabled and not on
    try:
        yield
    finally:
        enabled = before


def widened(x: Tensor) -> Tensor:
    """In fp32 under autocast, for the residual stream and the norms. A model cast whole to half precision stays so."""
    return x.float() if not x.is_meta and torch.is_autocast_enabled(x.device.type) else x


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def compile_blocks(model: Any, mode: str) -> None:
    """Blocks share one compiled graph, and names in the state dict do not change. Evaluation stays eager."""

    def compiled_when_training(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        graph = torch.compile(forward, mode=mode, fullgraph=is_one_graph)

        def either(x: Tensor, *args: Any, **options: Any) -> Tensor:
            hardware.features(x.device)  # found now, because the compiler cannot trace the search
            return (graph if torch.is_grad_enabled() else forward)(x, *args, **options)

        return either

    is_one_graph = not any(getattr(module, "breaks_graph", False) for module in model.modules())
    model.compiled = True
    for block in model.blocks:
        block.forward = compiled_when_training(block.forward)
