"""Predicts a model's FLOPs per token for the plan, and counts those of the forward passes that a run really makes.

The counter sees the input shape of each call of the model, a block or the head. So it accounts for looped and skipped
blocks, an objective's second pass, padding and document lengths. It reads nothing from the device. A pass with
gradients includes its backward pass. Activation recomputation and decoding with the KV cache are not counted.
"""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from config import ModelConfig
from flatlm.common.console import warn
from flatlm.common.errors import first_line
from flatlm.common.seeding import seeded
from flatlm.layers.block_runner import BlockRunner, Where
from flatlm.layers.masks import Visible, attended_pairs
from flatlm.models.building import is_causal, outline
from model import Transformer

FIXED_DRAWS, RANDOM_DRAWS = 20, 500  # forward passes for counting block calls, if the count is fixed or random


def layer_flops(layer: nn.Module) -> float:
    """Count a token's forward and backward FLOPs: the layer's `flops_per_token()`, or 6 per active matrix weight."""
    if stated := getattr(layer, "flops_per_token", None):
        return stated()
    if isinstance(layer, nn.Embedding):  # A look-up has no matmul.
        return 0
    own = sum(p.numel() for p in layer.parameters(recurse=False) if p.ndim >= 2)
    return 6 * (own - getattr(layer, "idle_parameters", int)()) + sum(map(layer_flops, layer.children()))


def added_flops(model: Transformer) -> float:
    """Count a token's FLOPs in the layers that an architecture has beside its blocks and its head."""
    return sum(layer_flops(part) for part in model.children() if part not in (model.blocks, model.head))


def flops_per_pair(model: Transformer) -> list[int]:
    """Return each block's training FLOPs per (query, key) pair: 0 if one of its layers sets `attends = False`."""
    flops = 12 * model.config.n_heads * model.config.d_head * (1 if is_causal(model.config) else 2)
    return [flops * all(getattr(layer, "attends", True) for layer in block.modules()) for block in model.blocks]


def block_passes(model: Transformer) -> list[float]:
    """Return how often each block runs in a training step, on average: an architecture may loop, or skip at random.

    `model` is on the meta device, and its blocks are replaced by counters. A call without gradients counts as a third
    of a pass, since it has no backward pass.
    """
    passes = [0.0] * len(model.blocks)

    def count(index: int, x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, dict[str, Tensor]]:
        passes[index] += 1 if torch.is_grad_enabled() else 1 / 3
        return x, {}

    for index, block in enumerate(model.blocks):
        block.forward = functools.partial(count, index)
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    forward = functools.partial(model, ids)
    # model.py's run_blocks may have been edited, so run it, but alone: a full pass would add a second to each launch.
    if type(model) is Transformer:
        where, x = Where(Visible(), None, ids, None, ids, {}), torch.empty(1, 2, model.config.d_model, device="meta")
        run = BlockRunner(model.blocks, where, [Visible()] * len(passes), None, recomputes=False)
        forward = functools.partial(model.run_blocks, x, run)
    totals = []
    with seeded(0), torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        for draws in range(1, RANDOM_DRAWS + 1):
            before = sum(passes)
            forward()
            totals.append(round(sum(passes) - before, 3))
            if draws == FIXED_DRAWS and len(set(totals)) == 1:
                break
    return [total / draws for total in passes]


def flops_per_token(model: ModelConfig) -> float:
    """Predict the training FLOPs per token: the blocks, attention over a full context, the head and any added layers.

    The result is NaN for an architecture that cannot run on the meta device, unless it has a `flops_per_token` method.
    """
    built = outline(dataclasses.replace(model, activation_checkpointing=False))
    if stated := getattr(built, "flops_per_token", None):
        return stated()
    try:
        passes = block_passes(built)
    except Exception as error:  # Custom code may raise any type of error on meta tensors.
        problem = f"the FLOPs of {type(built).__name__} cannot be counted on the meta device ({first_line(error)})"
        warn(f"{problem}, so the plan and `utilisation` show nan. Give the class a flops_per_token() method")
        return math.nan
    return flops_of_blocks_and_head(built, passes) + added_flops(built)


def flops_of_blocks_and_head(built: Transformer, passes: list[float]) -> float:
    """Count a token's FLOPs in the blocks and the head. `passes` says how often each block runs in a step."""
    model, per_pair = built.config, flops_per_pair(built)
    total: float = 6 * (model.vocab_size or 0) * model.d_model
    for index, block in enumerate(built.blocks):
        keys = attended_pairs(model.context, model.windows[index % model.n_layers]) / model.context  # mean per query
        total += passes[index] * (layer_flops(block) + per_pair[index] * float(keys))
    return total


class FlopCounter:
    def __init__(self, config: ModelConfig, planned: float) -> None:
        """Set up the counter. `planned`, the plan's FLOPs per token, is used if the model defines `flops_per_token`."""
        built = outline(config)  # Its weights have their full shapes, even if the real model is sharded.
        self.vocab_size = config.vocab_size or 0
        self.is_stated = hasattr(built, "flops_per_token")
        self.per_pass = planned if self.is_stated else added_flops(built)
        self.per_block, self.per_pair = list(map(layer_flops, built.blocks)), flops_per_pair(built)
        self.total = 0.0
        self.is_counting = False
        self.block_calls: list[tuple[Any, ...]] = []  # what `note_block` has recorded in the current pass

    def watch(self, model: Any, cleanup: contextlib.ExitStack) -> None:
        """Count this model's passes, until `cleanup` closes."""
        cleanup.enter_context(model.register_forward_pre_hook(self.begin_pass, with_kwargs=True))
        cleanup.enter_context(model.register_forward_hook(self.end_pass, with_kwargs=True))
        if self.is_stated:
            return
        for index, block in enumerate(model.blocks):
            note = functools.partial(self.note_block, index)
            cleanup.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        model.predict = functools.partial(self.count_head, model.predict)  # A method cannot take a hook.
        cleanup.callback(delattr, model, "predict")

    def add(self, flops: float) -> None:
        if self.is_counting:
            self.total += flops if torch.is_grad_enabled() else flops / 3

    def begin_pass(self, model: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.is_counting, self.block_calls = options.get("cache") is None, []

    def end_pass(self, model: Any, args: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
        self.add(self.per_pass * (args[0] if args else options["ids"]).numel() / model.row_part[1])
        for index, rows, time, visible, has_gradients in self.block_calls:
            with torch.set_grad_enabled(has_gradients):
                self.count_block(index, rows, time, visible, parts=model.row_part[1])
        self.is_counting = False

    def note_block(self, index: int, block: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Record a block's call for `end_pass`. Updating a total here would make a compiled graph recompile."""
        if self.is_counting:
            x, where = args[0] if args else options["x"], args[1] if len(args) > 1 else options["where"]
            self.block_calls.append((index, *x.shape[:2], where.visible, torch.is_grad_enabled()))

    def count_block(self, index: int, rows: int, time: int, visible: Visible, parts: int) -> None:
        """Count one block call. Under context parallelism, this rank holds 1 / `parts` of each sequence."""
        if visible.documents is None:
            pairs = rows * attended_pairs(parts * time, visible.window)
        else:  # A completion that shares its prompt has fewer queries than keys.
            queries, keys = np.diff(visible.documents.host_offsets.numpy(), axis=0).T
            pairs = (attended_pairs(keys, visible.window) - attended_pairs(keys - queries, visible.window)).sum()
        self.add(rows * time * self.per_block[index] + float(pairs) / parts * self.per_pair[index])

    def count_head(self, predict: Any, x: Tensor, *args: Any, **options: Any) -> Any:
        self.add(6 * self.vocab_size * x.numel())
        return predict(x, *args, **options)
