"""A self-test of the GPU-only kernels, which compares each with its fallback, forward and backward, before training.

A kernel that raises an error or gives other results is turned off. No collective is involved, so each rank decides for
itself.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from config import ModelConfig
from flatlm.common import hardware
from flatlm.common.console import warn
from flatlm.layers import masks
from flatlm.layers.kernels.attention import attention

TOLERANCE = 0.05  # relative to a result's norm, and several times bf16's rounding error
Draw = Callable[..., Tensor]  # takes a shape, and returns a random tensor that requires a gradient


def _attention(config: ModelConfig, draw: Draw, time: int, *cases: masks.Visible) -> Tensor:
    heads = (config.n_heads, config.kv_heads, config.kv_heads)
    q, k, v = (draw(1, time, count, config.d_head).transpose(1, 2) for count in heads)
    return torch.stack([attention(q, k, v, visible) for visible in cases])


def cudnn(config: ModelConfig, device: torch.device, draw: Draw, time: int) -> Tensor:
    return _attention(config, draw, time, masks.Visible())


def varlen(config: ModelConfig, device: torch.device, draw: Draw, time: int) -> Tensor:
    """Run attention on packed documents with a shared prompt, with and without a sliding window."""
    half, quarter = time // 2, time // 4
    shared = masks.shared_layout([half, half, quarter], [half, quarter, quarter], device)
    documents = masks.pack(shared, 1, device)
    return _attention(config, draw, time, masks.Visible(None, documents), masks.Visible(quarter, documents))


def grouped_mm(config: ModelConfig, device: torch.device, draw: Draw, time: int) -> Tensor:
    from flatlm.layers.kernels.grouped import each_expert  # Dense models never load this module.

    x, up, down = draw(1, time, 256), draw(8, 512, 256), draw(8, 256, 512)
    chosen = torch.arange(2 * time, device=device).view(1, time, 2) % 7  # the last expert gets no token
    return each_expert(x, chosen, F.silu, None, up / 16, down / 16)


# Each key is the name of a field of hardware.Features.
TRIALS = {"cudnn": cudnn, "varlen": varlen, "grouped_mm": grouped_mm}


def run(name: str, config: ModelConfig, device: torch.device, dtype: torch.dtype, time: int = 256) -> list[Tensor]:
    """Return a trial's output and gradients, on fixed random inputs. The global random generator is not used."""
    inputs: list[Tensor] = []
    noise = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)

    def draw(*shape: int) -> Tensor:
        inputs.append(noise(shape).requires_grad_())
        return inputs[-1]

    with torch.enable_grad():
        y = TRIALS[name](config, device, draw, time)
        return [y.detach(), *torch.autograd.grad(y, inputs, noise(y.shape))]


def difference(name: str, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> float:
    """Return the largest relative error between the results with the kernel and without it."""
    found = run(name, config, device, dtype)
    with hardware.without(device, name):
        expected = run(name, config, device, dtype)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def try_gpu_paths(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
    for name in TRIALS:
        is_used = name != "grouped_mm" or config.experts
        if not (is_used and getattr(hardware.features(device), name)):
            continue
        try:
            error = difference(name, config, device, dtype)
            fault = None if error <= TOLERANCE else f"differs from the fallback by {error:.0%}"
        except Exception as raised:  # A driver or a library may raise any type of error.
            fault = f"raised {type(raised).__name__}: {raised}"
        if fault:
            hardware.turn_off(device, name)
            warn(f"the {name} kernel is off, so training is slower. In a self-test on this GPU, it {fault}")
