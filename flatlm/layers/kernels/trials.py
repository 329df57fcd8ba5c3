"""A self-test of the GPU-only kernels, which compares each with the plain path, forward and backward.

A kernel that raises an error or gives other results is turned off. No collective is involved, so each rank decides for
itself.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from config import ModelConfig
from flatlm.common import hardware
from flatlm.common.console import warn
from flatlm.layers import fast, masks
from flatlm.layers.kernels.attention import attention

TOLERANCE = 0.05  # relative to a result's norm, and several times bf16's rounding error


def run(kernel: str, config: ModelConfig, device: torch.device, dtype: torch.dtype, time: int = 256) -> list[Tensor]:
    """Return the output and gradients of a call that needs this kernel. The global random generator is not used."""
    noise = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    if kernel == "grouped_mm":
        from flatlm.layers.kernels.grouped import each_expert  # Dense models never load this module.

        shapes = (1, time, 256), (8, 512, 256), (8, 256, 512)
        x, up, down = inputs = [noise(shape, requires_grad=True) for shape in shapes]
        chosen = torch.arange(2 * time, device=device).view(1, time, 2) % 7  # The last expert gets no token.
        y = each_expert(x, chosen, F.silu, None, up / 16, down / 16)
    else:
        heads = (config.n_heads, config.kv_heads, config.kv_heads)
        inputs = [noise(1, time, count, config.d_head, requires_grad=True) for count in heads]
        q, k, v = (x.transpose(1, 2) for x in inputs)
        cases = [masks.Visible()]
        if kernel == "varlen":  # Use packed documents with a shared prompt, with and without a sliding window.
            half, quarter = time // 2, time // 4
            shared = masks.shared_layout([half, half, quarter], [half, quarter, quarter], device)
            cases = [masks.Visible(window, masks.pack(shared, 1, device)) for window in (None, quarter)]
        y = torch.stack([attention(q, k, v, visible) for visible in cases])
    return [y.detach(), *torch.autograd.grad(y, inputs, noise(y.shape))]


@torch.enable_grad()
def try_gpu_paths(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
    for kernel in ["cudnn", "varlen", "grouped_mm"] if config.experts else ["cudnn", "varlen"]:
        if not getattr(hardware.features(device), kernel):
            continue
        try:
            found = run(kernel, config, device, dtype)
            with fast.plain():
                pairs = zip(found, run(kernel, config, device, dtype), strict=True)
            error = float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())
            fault = None if error <= TOLERANCE else f"differs from the plain path by {error:.0%}"
        except Exception as raised:  # A driver or a library may raise any type of error.
            fault = f"raised {type(raised).__name__}: {raised}"
        if fault:
            hardware.turn_off(device, kernel)
            warn(f"the {kernel} kernel is off, so training is slower. In a self-test on this GPU, it {fault}")
