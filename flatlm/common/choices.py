"""Which precision, kernel and padding suit a device. Plain functions of its features, so any machine can test them."""

from typing import Literal, NamedTuple

import torch


class Features(NamedTuple):
    """What a device and this build of torch can do. hardware.features finds them."""

    kind: str  # cpu, cuda, mps or xpu
    generation: tuple[int, int] = (0, 0)  # NVIDIA's compute capability
    bf16: bool = False  # in hardware
    flash: bool = False  # torch was built with CUDA's flash attention
    varlen: bool = False  # torch has torch.nn.attention.varlen


VOLTA, AMPERE = (7, 0), (8, 0)
NO_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def precision(device: Features) -> str:
    """A T4 or V100 has no bf16, but is several times as fast in fp16 as in fp32."""
    if device.bf16:
        return "bf16"
    return "fp16" if device.generation >= VOLTA else "fp32"


def runs_flash(device: Features, dtype: torch.dtype, head_width: int) -> bool:
    """Heads wider than 192 have no backward on some GPUs."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return device.flash and device.generation >= AMPERE and is_half and head_width % 8 == 0 and head_width <= 192


def repeats_keys(device: Features, dtype: torch.dtype, head_width: int, masked: bool) -> bool:
    """Of CUDA's fused kernels only flash shares keys among heads, and it takes no mask. Repeated keys suit the rest."""
    return device.kind == "cuda" and (masked or not runs_flash(device, dtype, head_width))


def eager_documents(device: Features, dtype: torch.dtype, head_width: int, dropout: float) -> Literal["varlen", "each"]:
    """Attention within documents: one call for them all, which has no dropout, or a call for each."""
    return "varlen" if device.varlen and runs_flash(device, dtype, head_width) and not dropout else "each"


def compiled_documents(device: Features, dropout: float) -> Literal["flex", "mask"]:
    """The same in a compiled block, where lengths as Python numbers would recompile it for every batch."""
    is_too_old = (0, 0) < device.generation < AMPERE
    return "flex" if device.kind == "cuda" and not is_too_old and not dropout else "mask"


def writes_out_attention(device: Features, dropout: float) -> bool:
    """Whether training keeps a weight for every query and key, for want of a fused kernel."""
    return device.kind == "mps" or (device.kind == "cpu" and dropout > 0)


def head_rows(device: Features, vocab: int) -> int:
    """Rows of the head's working copy. A GPU's fast matmuls need aligned sizes, which 50,257 is not."""
    return vocab if device.kind == "cpu" else -(-vocab // 64) * 64


def groups_matmuls(device: Features, dtype: torch.dtype, widths: tuple[int, ...]) -> bool:
    """One product for all experts, for which the host need not wait. Its rows must be a multiple of 16 bytes."""
    return device.generation >= AMPERE and dtype == torch.bfloat16 and all(width % 8 == 0 for width in widths)


def copies_in_background(kind: str) -> bool:
    """On MPS such a copy can outlive the temporary that it reads."""
    return kind == "cuda"


def compile_mode(device: Features, asked: str, micro_batches: int) -> str:
    """A CUDA graph's next replay overwrites the gradients of the last, so they cannot be accumulated."""
    return NO_CUDA_GRAPHS.get(asked, asked) if device.kind == "cuda" and micro_batches > 1 else asked
