"""What a layer returns beside its output: auxiliary losses, statistics, and tensors for later blocks.

A layer returns `(output, extras)`. Each extra has a value for every token: (batch, time), or (batch, time, n). Those
whose name ends in "loss" are averaged over the step's tokens and added to the objective's loss. They travel as return
values, so that torch.compile, activation checkpointing and DDP see them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatlm.common.errors import UserError

Extras = dict[str, Any]  # of tensors, and of Carry


class Carry(NamedTuple):
    """An extra that is neither logged nor a loss. Later blocks find it in `where.carried`, with its gradient."""

    tensor: Tensor


def with_extras(output: Tensor | tuple[Tensor, Extras]) -> tuple[Tensor, Extras]:
    return output if isinstance(output, tuple) else (output, {})


def joined(first: Extras, second: Extras) -> Extras:
    for name in first:
        if name in second:
            raise UserError(f"a block's attention and its MLP both return {name}. Rename one")
    return {**first, **second}


def is_loss(name: str) -> bool:
    return name.endswith("loss")


def sum_by_block(extras: list[Extras], real: Tensor) -> list[Extras]:
    """Each extra summed over the tokens that are not padding."""
    return [{name: total(name, value, real) for name, value in block.items()} for block in extras]


def total(name: str, value: Tensor, real: Tensor) -> Tensor:
    if value.shape[:2] != real.shape or value.ndim > 3:
        raise UserError(f"a layer's {name} is {list(value.shape)}. Give a value for each token: {list(real.shape)}")
    if value.requires_grad and not is_loss(name):
        raise UserError(
            f"a layer's {name} has a gradient. To train on it, name it {name}_loss; to log it, detach it; "
            "to hand it to later blocks, wrap it in Carry"
        )
    counts = real if value.ndim == 2 else real[..., None]
    return torch.where(counts, value.float(), 0).sum((0, 1))


@dataclasses.dataclass
class Collected:
    """What the layers returned for one micro-batch."""

    real: Tensor | None  # its tokens that are not padding. It is None once the model has been called
    tokens: int  # their number
    aux_loss: Tensor | float = 0.0  # summed over them
    metrics: dict[str, tuple[Tensor, int]] = dataclasses.field(default_factory=dict)  # as an objective's are


@dataclasses.dataclass
class AuxLosses:
    """The model as objectives call it. It takes the layers' extras off the result, so objectives never see them."""

    forward: Callable[..., Any]
    blocks: Any  # the model's
    collected: Collected | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["forward"], name)

    @contextlib.contextmanager
    def collecting(self, batch: Any) -> Iterator[Collected]:
        """Collect the extras of the first call in here that makes gradients. Nothing is kept afterwards."""
        self.collected = Collected(batch.real, batch.tokens)
        try:
            yield self.collected
        finally:
            self.collected = None

    def __call__(self, ids: Tensor, *args: Any, **options: Any) -> Any:
        collected = self.collected
        if collected is None or collected.real is None or not torch.is_grad_enabled():
            return self.forward(ids, *args, **options)
        # An objective that gives the model ids of its own has no padding that we know of.
        real = collected.real if collected.real.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)
        result, extras = self.forward(ids, *args, extras_over=real, **options)
        collected.real = None
        for index, block in enumerate(extras):
            for name, value in block.items():
                collected.metrics[f"layer/{name}/{index}"] = value.detach(), collected.tokens
                if is_loss(name):
                    collected.aux_loss = collected.aux_loss + value.sum()
        return result

    @functools.cached_property
    def listeners(self) -> list[tuple[int, Any]]:
        """The layers that have an `after_step`, each with its block's number."""
        layers = ((index, layer) for index, block in enumerate(self.blocks) for layer in block.modules())
        return [(index, layer) for index, layer in layers if hasattr(layer, "after_step")]

    @torch.no_grad()
    def after_step(self, metrics: list[dict[str, Any]], grad_norm: Tensor, reduce: Callable[[Tensor], Tensor]) -> None:
        """Give each layer's `after_step` its block's means over the global batch. `reduce` sums over the ranks.

        Only the device knows yet whether the step was skipped, so it is the device that then undoes the changes.
        """
        if not self.listeners:
            return
        means = layer_means(metrics, reduce)
        for index, layer in self.listeners:
            before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
            layer.after_step({name: mean for (at, name), mean in means.items() if at == index})
            for name, buffer in layer.named_buffers():
                buffer.copy_(torch.where(grad_norm.isfinite(), buffer, before[name]))


def layer_means(metrics: list[dict[str, Any]], reduce: Callable[[Tensor], Tensor]) -> dict[tuple[int, str], Tensor]:
    """Return each extra's mean over the tokens of all micro-batches and ranks, by its block and its name."""
    sums: dict[tuple[int, str], Any] = {}
    tokens = 0
    for of_batch in metrics:
        of_layers = {key: pair for key, pair in of_batch.items() if key.startswith("layer/")}
        tokens += max((count for _, count in of_layers.values()), default=0)
        for key, (value, _) in of_layers.items():
            name, _, index = key.removeprefix("layer/").rpartition("/")
            sums[int(index), name] = sums.get((int(index), name), 0) + value
    if not sums:
        return {}
    parts = [value.flatten() for value in sums.values()]
    flat = reduce(torch.cat([*parts, parts[0].new_full((1,), tokens)]))
    means = (flat[:-1] / flat[-1]).split([len(part) for part in parts])
    return {key: mean.view_as(sums[key]) for key, mean in zip(sums, means, strict=True)}
