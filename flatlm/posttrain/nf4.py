"""QLoRA's frozen base: the blocks' linear layers in 4-bit NormalFloat, through `bitsandbytes`.

Blocks of 64 weights share a scale, and the scales are quantised in turn, as in the paper and in Transformers'
`bnb_4bit_use_double_quant`. A block sheds its matrices as soon as it is built, and each is quantised as it is read,
so the model is never whole in memory. The packed weights are neither parameters nor buffers: no optimizer, engine or
checkpoint sees them, and a resumed run packs the same base again.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flatlm.common.errors import UserError

BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / (64 * 256)


def import_bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise UserError("weights in nf4 need `bitsandbytes`: pip install bitsandbytes") from None
    return bitsandbytes


def pack(weight: Tensor) -> tuple[Tensor, Any]:
    functional = import_bitsandbytes().functional
    return functional.quantize_4bit(
        weight.float().contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4"
    )


def rounded(weight: Tensor) -> Tensor:
    """The values that four bits keep."""
    device = "cuda" if torch.cuda.is_available() else weight.device
    return import_bitsandbytes().functional.dequantize_4bit(*pack(weight.to(device))).to(weight.device)


class NF4Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self.matmul = import_bitsandbytes().matmul_4bit
        self.packed: Any = None
        self.state: Any = None  # the scales

    @property
    def weight(self) -> Tensor:
        """For a model that multiplies by it itself, as Mamba does."""
        if self.packed is None:
            return torch.empty(self.out_features, self.in_features, device="meta")
        return import_bitsandbytes().functional.dequantize_4bit(self.packed, self.state)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):  # which does not reach this kernel
            x = x.to(torch.get_autocast_dtype(x.device.type))
        self.state.dtype = x.dtype  # what the backward pass unpacks to
        bias = None if self.bias is None else self.bias.type_as(x)
        return self.matmul(x, self.packed.t(), quant_state=self.state, bias=bias)


def linears(module: nn.Module) -> dict[str, nn.Linear]:
    """Those that are quantised. Not an adapter's, nor a subclass that does more than ours, such as a router."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if type(layer).__name__ == "Linear" and isinstance(layer, nn.Linear) and "lora_" not in name
    }


def shrink(block: nn.Module) -> nn.Module:
    """Its linear layers become empty ones, for `fill`."""
    for name, layer in linears(block).items():
        block.set_submodule(name, NF4Linear(layer))
    return block


def return_freed_memory() -> None:
    """glibc's heap fragments by about a gigabyte in a step, which is what four bits save. This costs some speed."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**20)


def fill(model: nn.Module, read: Callable[[str, torch.Size], Tensor], device: torch.device | str) -> None:
    """`read` takes a weight's name and shape."""
    if count(model) and torch.device(device).type == "cpu":
        return_freed_memory()
    for name, layer in model.named_modules():
        if isinstance(layer, NF4Linear):
            weight = read(f"{name.removesuffix('.base_layer')}.weight", layer.weight.shape)
            layer.packed, layer.state = pack(weight.to(device))


def count(model: nn.Module) -> int:
    """The weights that are held in four bits, and so are not among its parameters."""
    return sum(layer.in_features * layer.out_features for layer in model.modules() if isinstance(layer, NF4Linear))
