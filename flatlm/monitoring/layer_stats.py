"""log.layers and log.grad_norms: activation, gradient and update RMS by layer, and gradient norms by parameter."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from config import LogConfig
from flatlm.common.console import warn
from flatlm.distributed.engine import Engine


def layer_of(parameter: str) -> str:
    """A block's number, or a name such as embedding or head."""
    return parameter.removeprefix("blocks.").partition(".")[0]


class LayerStats:
    """Each size is a root mean square: of a block's output, of a gradient, and of an update relative to its weights.

    The device is read only in the steps that are logged.
    """

    def __init__(self, config: LogConfig, engine: Engine, model: Any, log: Callable[[dict[str, float]], None]) -> None:
        self.config, self.engine, self.model, self.log = config, engine, model, log
        self.step, self.is_logged = 0, False
        self.gradients: dict[str, float] = {}  # the norm of each, and the weights, just before a logged step's update
        self.before: dict[str, Tensor] = {}
        blocks = engine.model.blocks
        self.squares = torch.zeros(len(blocks), 2, device=engine.device)  # of this step: a sum and a count a block
        self.overflowed = torch.zeros(len(blocks), device=engine.device)  # 1 for each block, in the first step that did
        for index, block in enumerate(blocks if config.layers else []):
            block.register_forward_hook(functools.partial(self.note_output, index))
        if config.layers or config.grad_norms:
            engine.before_clipping = self.note_gradients

    def begin_step(self, step: int, is_logged: bool) -> None:
        self.step, self.is_logged = step, is_logged

    def note_output(self, index: int, block: Any, inputs: Any, output: Any) -> None:
        real = self.model.collected and self.model.collected.real  # None in validation, and while a block is recomputed
        if real is not None and torch.is_grad_enabled():
            by_token = (output if isinstance(output, Tensor) else output[0]).detach().float().square().mean(-1)
            counts = real if real.shape == by_token.shape else torch.ones_like(by_token, dtype=torch.bool)
            self.squares[index] += torch.stack([by_token.where(counts, 0).sum(), counts.sum()])

    def note_gradients(self) -> None:
        if not self.is_logged:
            return
        self.gradients = self.engine.gradient_norms()
        if self.config.grad_norms:
            if idle := [name for name, norm in self.gradients.items() if norm == 0]:
                warn(f"step {self.step}: no gradient for {', '.join(idle)}")
            self.log({f"grad_norm/{name}": norm for name, norm in self.gradients.items()})
        if self.config.layers:
            self.before = dict(self.weights())

    def end_step(self) -> None:
        is_broken = ~self.squares[:, 0].isfinite()
        self.overflowed.copy_(torch.where(self.overflowed.any(), self.overflowed, is_broken))
        if self.gradients:
            self.log(self.activations(self.step) | self.updates())
        self.squares.zero_()
        self.gradients, self.before = {}, {}

    def updates(self) -> dict[str, float]:
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(4, dtype=torch.float64))
        for name, after in self.weights():
            norms = torch.tensor([self.gradients[name], (after - self.before[name]).norm(), after.norm()])
            sums[layer_of(name)] += torch.cat([norms.double().square(), torch.tensor([after.numel()])])
        sizes = {}
        for layer, (gradient, update, weight, count) in sums.items():
            sizes[f"size/gradient/{layer}"] = float((gradient / count).sqrt())
            sizes[f"size/update/{layer}"] = float((update / weight.clamp(min=1e-30)).sqrt())
        return sizes

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every rank joins in the all-gather. The main one keeps a copy, on the host."""
        for name, p in self.engine.trained.items():
            value = self.engine.read(p)
            if self.engine.is_main:
                yield name, value.to("cpu", torch.float32, copy=True)

    def activations(self, step: int) -> dict[str, float]:
        totals, counts = self.engine.accelerator.reduce(self.squares, "sum").T
        if broken := self.engine.accelerator.reduce(self.overflowed, "sum").nonzero().flatten().tolist():
            warn(f"by step {step}: the first output that overflows is that of block {broken[0]}")
        self.overflowed.zero_()
        sizes = (totals / counts.clamp(min=1)).sqrt().tolist()
        return {f"size/activation/{index}": size for index, size in enumerate(sizes)}
