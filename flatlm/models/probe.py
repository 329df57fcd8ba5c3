"""Tests which optimisations are safe for a model, by running its code, whether that is model.py or a custom layer.

Prefix sharing, context and tensor parallelism, the KV cache, CUDA graphs and DDP each assume something about a model.
The config cannot tell whether the assumption holds, since model.py may have been edited. So each feature runs on a
miniature of the model, and compares its result with the plain path's. That takes some tens of milliseconds.

A checkpoint also stores a few logits of the miniature, whose weights are seeded by their names. These probe logits
depend only on the code, so they show whether the code still computes the model that was trained. Unlike a hash of the
source, they are not changed by a harmless edit.
"""

import contextlib
import dataclasses
import functools
import os
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from config import ModelConfig
from flatlm.common import provenance
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.seeding import seeded
from flatlm.models.building import builder_of, new_model, stored_tensors
from flatlm.models.checkpoint import Checkpoint
from model import Transformer

P = ParamSpec("P")
VOCABULARY, LENGTH = 64, 128
TOLERANCE = 3e-5  # relative to a result's norm
STORED_TOLERANCE = 2e-3  # relative to the largest logit
ALLOW_CHANGED = "FLATLM_ALLOW_CHANGED_MODEL"
# The tensor methods that read values on the host.
HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


@contextlib.contextmanager
def isolated_fp32() -> Iterator[None]:
    """Compute in full fp32 on the CPU, and leave every random generator as it was."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with seeded(0), torch.random.fork_rng([]), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_float32_matmul_precision(precision)


def question(ask: Callable[Concatenate[ModelConfig, P], bool]) -> Callable[Concatenate[ModelConfig, P], bool]:
    """Decorate a probe, so that it runs isolated and in fp32, and returns False if it raises anything but a UserError.

    A model that has no miniature, such as one of Transformers' own classes, always gets False.
    """

    @functools.wraps(ask)
    def answer(config: ModelConfig, /, *args: P.args, **options: P.kwargs) -> bool:
        try:
            with isolated_fp32():
                return ask(config, *args, **options)
        except UserError:
            raise
        except Exception:  # A layer that also fails on the plain path raises again when the real model runs.
            return False

    return answer


def miniature(model: ModelConfig) -> ModelConfig:
    """Return the config with small sizes. A size that is None stays None, because a custom layer may read it."""
    return dataclasses.replace(
        model,
        n_layers=min(model.n_layers, 12),
        d_model=32,
        n_heads=4,
        n_kv_heads=model.n_kv_heads and (4 if model.kv_heads == model.n_heads else 2),
        head_dim=model.head_dim and 8,
        d_mlp=32 * model.experts_per_token if model.d_mlp or model.experts else None,
        experts=model.experts and min(model.experts, 2 * model.experts_per_token),
        vocab_size=VOCABULARY,
        max_positions=LENGTH,
        window=model.window and min(model.window, 16),
        activation_checkpointing=False,
    )


def small_model(config: ModelConfig, **changes: Any) -> Transformer:
    """Build the miniature with large random weights, so that even a zero-initialised layer affects the result."""
    if not (builder := builder_of(config)).is_resizable:
        raise NotImplementedError(f"{builder.name} has no miniature")
    small = dataclasses.replace(miniature(config), **changes)
    try:
        model = new_model(small)
    except Exception:  # A custom layer may need its real width.
        widths = ("d_model", "n_heads", "n_kv_heads", "head_dim", "d_mlp")
        real = {name: getattr(config, name) for name in widths}
        model = new_model(dataclasses.replace(small, n_layers=min(config.n_layers, 4), **real))
    for name, tensor in stored_tensors(model).items():
        if tensor.is_floating_point():
            noise = torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tensor.shape))
            gain = 1 if name.startswith("blocks.") else 4  # Stored logits depend on these, and on RandomState's stream.
            tensor.data.copy_(1 + 0.2 * noise if tensor.ndim < 2 else noise / tensor.shape[-1] ** 0.5 * gain)
    return model


def some_ids(rows: int, time: int = LENGTH) -> Tensor:
    return torch.randint(VOCABULARY, (rows, time))


def agree(found: list[Tensor], expected: list[Tensor], tolerance: float = TOLERANCE) -> bool:
    pairs = zip(found, expected, strict=True)
    return all(bool((ours - plain).norm() <= tolerance * (plain.norm() + 1)) for ours, plain in pairs)


def training_pass(model: nn.Module, ids: Tensor, targets: Tensor, **options: Any) -> list[Tensor]:
    """Return the log-probs of the targets, and then each auxiliary loss and statistic of the layers."""
    logp, extras = model(ids, targets, extras_over=torch.ones_like(ids, dtype=torch.bool), **options)
    return [logp, *(value for block in extras for value in block.values())]


def suspects(config: ModelConfig) -> str:
    """Name the code that an error or warning should point to when a probe fails."""
    return " or ".join([*config.named_layers.values(), builder_of(config).name])


@question
def mixes_packed_sequences(config: ModelConfig) -> bool:
    """Return True if a sequence's logits depend on the sequence that is packed before it."""
    model, ids, cut = small_model(config).eval(), some_ids(1), 100
    return not agree([model(ids, lengths=(cut, LENGTH - cut))[:, cut:]], [model(ids[:, cut:])])


class Recorder(TorchFunctionMode):
    """Records each torch call, with the shapes of its tensor arguments and the values of its numeric arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        arguments = [x for x in (*args, *(options or {}).values()) if isinstance(x, Tensor | int | float)]
        self.calls.append((function.__name__, *(x.shape if isinstance(x, Tensor) else x for x in arguments)))
        return function(*args, **options or {})


def random_state() -> Any:
    """Return something that changes whenever Python's or NumPy's generator is drawn from."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


def python_state(modules: list[Any]) -> list[Any]:
    """Return the numbers that these objects keep as plain attributes, and the `id` of each tensor attribute."""
    values = [value for module in modules for value in vars(module).values()]
    return [id(x) if isinstance(x, Tensor) else x for x in values if isinstance(x, Tensor | int | float)]


@question
def is_static(config: ModelConfig) -> bool:
    """Return True if every training forward pass makes the same torch calls, as a CUDA graph requires.

    The pass must not read a tensor on the host, draw from Python's or NumPy's generator, or change a plain attribute.
    """
    model, passes = small_model(config), []

    def host_state() -> Any:
        return python_state(list(model.modules())), random_state()

    before = host_state()
    for ids in some_ids(2, 32).split(1):
        with Recorder() as recorder:
            model(ids, extras_over=ids >= 0)
        passes.append(recorder.calls)
    return passes[0] == passes[1] and not HOST_READS & {call[0] for call in passes[0]} and host_state() == before


@question
def uses_every_parameter(config: ModelConfig) -> bool:
    """Return True if every backward pass reaches every parameter, so that DDP need not search for unused ones."""
    model, ids = small_model(config), some_ids(1, 32)
    model(ids, ids).sum().backward()
    return all(p.grad is not None for p in model.parameters() if p.requires_grad) and is_static(config)


@torch.no_grad()
def probe_logits(config: ModelConfig) -> list[list[float]] | None:
    """Return some of the miniature's logits for two fixed sequences, or None if it cannot be built or run."""
    ids = torch.from_numpy(np.random.RandomState(0).randint(VOCABULARY, size=(2, LENGTH)))
    try:
        with isolated_fp32(), torch.device("cpu"):
            logits = small_model(config).eval()(ids)[:, 15::16, :4].flatten(1)
    except Exception:  # A layer that cannot run at its real size either raises again when the real model runs.
        return None
    return [[float(f"{logit:.5g}") for logit in row] for row in logits.nan_to_num().tolist()]


def is_unchanged(stored: list[list[float]], config: ModelConfig) -> bool:
    """Return True if the code still gives the stored probe logits for at least one of the two sequences.

    One match is enough, because on another CPU, rounding may route a token to a different expert.
    """
    before, now = np.array(stored), probe_logits(config)
    return bool(now and abs(before - now).max(axis=1).min() <= STORED_TOLERANCE * abs(before).max())


def refuse_changed_export(stored: list[list[float]] | None, config: ModelConfig) -> None:
    if stored and not is_unchanged(stored, config):
        raise UserError(
            "the installed flatlm no longer computes the model in this export: its probe logits differ. "
            "Install the version or fork of flatlm that trained the model"
        )


def refuse_changed_model(saved: Checkpoint) -> None:
    config, stored = saved.config.model, saved.state["probe"]
    if not stored:  # Without probe logits, only the hashes of the custom layers' files can show a change.
        before = saved.state["circumstances"].get("files", {})
        for file, digest in provenance.named_files(config.named_layers.values()).items():
            if before.get(file, digest) != digest:
                warn(f"{file} has changed since {saved.folder} was saved, so the model may behave differently")
    elif not (os.environ.get(ALLOW_CHANGED) or is_unchanged(stored, config)):
        raise UserError(
            f"the model's code has changed since {saved.folder} was saved: its probe logits differ. "
            f"Undo the edit to {suspects(config)} or flatlm/layers. The run's summary.json names its commit, and "
            f"code.diff holds its uncommitted edits. Or set {ALLOW_CHANGED}=1 to load the weights anyway"
        )
