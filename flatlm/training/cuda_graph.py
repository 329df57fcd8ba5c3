"""Replays a step's forward and backward passes, over all its micro-batches, as one CUDA graph.

A graph repeats the same kernels on the same addresses. So each batch is copied into the tensors that the graph was
captured with. If a shape, a count, or a number that a layer or the objective keeps has changed, it is captured anew.
Clipping and the optimizers stay outside the graph, so an edit to the loop around it does what it says.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # torch has no public name for it

from data import Batch
from flatlm.common.console import warn
from flatlm.common.errors import first_line
from flatlm.common.running_means import Metrics
from flatlm.distributed.engine import Engine
from flatlm.models.probe import python_state, random_state
from flatlm.setup.plan import Plan
from loss import Objective

WARM_UP = 2  # calls that compile, and allocate what outlives a step
Accumulate = Callable[..., list[Metrics]]


def capture(passes: Callable[[], list[Metrics]]) -> tuple[Callable[[], None], list[Metrics]]:
    """Record the passes without running them. Return their replay, and the metrics that each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    # The outer context restores the stream even if the capture is spoiled. The loader's thread goes on pinning memory.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        metrics = passes()
    return graph.replay, metrics


def tensors_of(batches: list[Batch]) -> list[Tensor]:
    return [value for batch in batches for value in vars(batch).values() if isinstance(value, Tensor)]


@dataclasses.dataclass
class Graph:
    inputs: list[Batch]
    replay: Callable[[], None]
    metrics: list[Metrics]
    grads: dict[Tensor, Tensor]  # by parameter


@dataclasses.dataclass
class Replayed:
    """Is called as `accumulate` is."""

    accumulate: Accumulate
    last: Any = None  # all that the last call took from the host, which is frozen into a graph
    repeats: int = 0  # of that, in a row
    graph: Graph | None = None
    has_failed: bool = False

    def __call__(self, objective: Objective, engine: Engine, batches: list[Batch], *args: Any, **options: Any) -> Any:
        params = list(engine.trained.values())
        takes_numbers = all(isinstance(x, int | float) for x in (*args, *options.values()))
        if self.has_failed or not takes_numbers or any(p.grad is not None for p in params):  # It cannot add to those.
            return self.accumulate(objective, engine, batches, *args, **options)
        given = [*args, *options.values(), random_state()]
        sizes = [(b.count, b.tokens, b.lengths) for b in batches], [t.shape for t in tensors_of(batches)]
        fixed = given, sizes, python_state([objective, *engine.model.modules()]), [p.data_ptr() for p in params]
        if fixed != self.last:
            self.last, self.repeats, self.graph = fixed, 0, None
        self.repeats += 1
        if self.repeats == WARM_UP + 1:
            inputs = [batch.to(engine.device).map(Tensor.clone) for batch in batches]
            try:
                replay, metrics = capture(lambda: self.accumulate(objective, engine, inputs, *args, **options))
                self.graph = Graph(inputs, replay, metrics, {p: p.grad for p in params if p.grad is not None})
            except RuntimeError as error:
                warn(f"the step cannot be captured as a CUDA graph ({first_line(error)}), so it runs without one")
                self.has_failed = True
                engine.model.zero_grad()
        if not self.graph:
            return self.accumulate(objective, engine, batches, *args, **options)
        for static, fresh in zip(tensors_of(self.graph.inputs), tensors_of(batches), strict=True):
            static.copy_(fresh, non_blocking=True)
        self.graph.replay()
        # The caller gets copies, since it may keep them past the next replay.
        for p, grad in zip(self.graph.grads, torch._foreach_mul(list(self.graph.grads.values()), 1), strict=True):
            p.grad = grad
        return tree_map_only(Tensor, Tensor.clone, self.graph.metrics)


def replayed(accumulate: Accumulate, plan: Plan) -> Accumulate:
    return Replayed(accumulate) if plan.cuda_graph == "step" else accumulate
