"""muP's coordinate check: if learning rates transfer, a few steps move a layer's output as far at any size."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from config import OWN_RATES, ModelConfig, OptimConfig
from flatlm.layers.aux_losses import with_extras
from flatlm.models.building import new_model
from optim import Optimizer

STEPS, RATE, SEEDS = 10, 3e-3, 4
TOLERANCE = 0.15  # of the slope of log movement against log size
SIZES = {"width": (48, 384), "depth": (2, 12)}


@torch.no_grad()
def outputs(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """Those of the blocks' layers are stacked."""
    names = {model.embedding: "the embedding", model.blocks[-1]: "the residual stream"}
    for block in model.blocks:
        parts = {"attention": "attention", "mlp": "the MLP"}  # which a block of the user's may lack
        names |= {getattr(block, part): name for part, name in parts.items() if hasattr(block, part)}
    found = defaultdict(list)

    def keep(module: Any, inputs: Any, output: Any) -> None:
        if module in names:
            found[names[module]].append(with_extras(output)[0])

    with torch.nn.modules.module.register_module_forward_hook(keep):
        found["the logits"].append(model(ids))
    return {name: torch.stack(values) for name, values in found.items()}


def movements(shape: ModelConfig, optim: OptimConfig, seed: int) -> dict[str, float]:
    """The mean absolute change in each layer's output, as the model learns one batch."""
    torch.manual_seed(seed)
    ids = torch.randint(256, (4, 33))
    model = new_model(shape).eval()
    rates: dict[str, Any] = dict.fromkeys(OWN_RATES, RATE)
    optimizer = Optimizer(model, dataclasses.replace(optim, lr=RATE, **rates))
    before = outputs(model, ids)
    for _ in range(STEPS):
        (-model(ids[:, :-1], ids[:, 1:]).mean()).backward()
        optimizer.step()
        model.zero_grad()
    return {name: float((after - before[name]).abs().mean()) for name, after in outputs(model, ids).items()}


def sized(shape: ModelConfig, width: int, depth: int) -> ModelConfig:
    """Where `shape` has a base, the smaller of SIZES takes its place."""
    heads = width // 24
    return dataclasses.replace(
        shape,
        d_model=width,
        n_layers=depth,
        n_heads=heads,
        head_dim=24,
        n_kv_heads=heads * shape.kv_heads // shape.n_heads,
        d_mlp=2 * width,
        base_width=shape.base_width and SIZES["width"][0],
        base_layers=shape.base_layers and SIZES["depth"][0],
    )


def slopes(shape: ModelConfig, optim: OptimConfig, by: str) -> dict[str, float]:
    """Of each layer's movement against `by`, width or depth, on log axes. While one is steep, more seeds are drawn."""
    small, large = SIZES[by]
    base = {name: sizes[0] for name, sizes in SIZES.items()}
    totals: dict[str, float] = defaultdict(float)
    for seeds in range(1, SEEDS + 1):
        first, second = (movements(sized(shape, **base | {by: size}), optim, seeds) for size in (small, large))
        for name in first if by == "width" else ["the residual stream", "the logits"]:
            if first[name] and second[name]:  # or it has nothing to train
                totals[name] += math.log(second[name] / first[name]) / math.log(large / small)
        if all(abs(total / seeds) <= TOLERANCE for total in totals.values()):
            break
    return {name: total / seeds for name, total in totals.items()}
