"""A fast path for small models on a CPU: threads that each take some rows of a batch, forward and backward.

torch shares out every operation among its threads, and a small model's are too short to repay that. Here the threads
meet once a batch. Each makes its own gradients, which are added in a fixed order, so results repeat bit for bit.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from config import Config

MOST = 4  # they take turns at the interpreter
FEWEST_TOKENS = 384  # in a lane
LARGEST = 2**25  # parameters: each lane holds a gradient of its own


def suit(config: Config, model: nn.Module) -> bool:
    """Only model.py's own layers are known to keep no state. Threads would draw dropout in any order."""
    is_ours = not (config.model.transformers or config.model.named_layers or config.lora.rank or config.log.layers)
    is_ours &= not (config.model.dropout or config.model.attention_dropout)
    is_small = sum(p.numel() for p in model.parameters()) <= LARGEST
    return config.train.fast_paths and is_ours and is_small and not list(model.buffers())


class _Made(torch.autograd.Function):
    """Hands autograd the gradients that the lanes have made."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor], *params: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grad for gradient in ctx.saved_tensors)


class Lanes:
    """Called in place of the model. It takes the calls for a weighted sum on plain rows, and passes on the rest."""

    def __init__(self, forward: Callable[..., Any], model: nn.Module) -> None:
        self.forward = forward
        self.params = [p for p in model.parameters() if p.requires_grad]
        self.threads = torch.get_num_threads()
        self.pool = ThreadPoolExecutor(MOST)
        self.is_off = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["forward"], name)

    def __call__(self, ids: Tensor, *given: Any, **options: Any) -> Any:
        count = min(MOST, self.threads, len(ids), ids.numel() // FEWEST_TOKENS)
        count = max((n for n in range(1, count + 1) if len(ids) % n == self.threads % n == 0), default=1)
        is_sum = len(given) == 2 and given[1] is not None and not given[1].requires_grad and torch.is_grad_enabled()
        asked = {name for name, value in options.items() if value is not None}
        if self.is_off or count == 1 or not is_sum or asked - {"smoothing", "extras_over"}:
            return self.forward(ids, *given, **options)

        def lane(*rows: Tensor) -> tuple[Tensor, Any, Any]:
            torch.set_num_threads(self.threads // count)
            total, extras = self.forward(*rows, **options | {"extras_over": torch.ones_like(rows[0], dtype=torch.bool)})
            return total.detach(), torch.autograd.grad(total, self.params, allow_unused=True), extras

        random_state = torch.get_rng_state()
        totals, gradients, extras = zip(*self.pool.map(lane, *(x.chunk(count) for x in (ids, *given))), strict=True)
        torch.set_num_threads(self.threads)
        # A model.py that was edited may draw random numbers, return extras, or leave weights idle.
        if (
            not torch.equal(random_state, torch.get_rng_state())
            or any(extras[0])
            or any(g is None for g in gradients[0])
        ):
            self.is_off = True
            torch.set_rng_state(random_state)
            return self.forward(ids, *given, **options)
        summed = [sum(parts[1:], parts[0]) for parts in zip(*gradients, strict=True)]
        result = _Made.apply(sum(totals), summed, *self.params)
        return (result, []) if "extras_over" in asked else result
