"""Stores QLoRA's frozen base model: the blocks' linear layers in 4-bit NormalFloat (NF4), using `bitsandbytes`.

Each group of 64 weights shares a scale, and the scales are quantized too, as in the paper and in Transformers'
`bnb_4bit_use_double_quant`. A block's matrices are dropped as soon as it is built, and each is quantized as it is
loaded, so the whole unquantized model is never in memory. The packed weights are neither parameters nor buffers. No
optimizer, engine or checkpoint sees them, and a resumed run quantizes the base model again.

Rounding to four bits would erase most of what an adapter has learned. So the adapters of earlier training stages, which
arrive merged into the weights, are subtracted before rounding and kept frozen beside the packed weights.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatlm.common.errors import UserError
from flatlm.layers import fast
from flatlm.layers.kernels import cpu

BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / (64 * 256)
Adapter = tuple[Tensor, Tensor]  # `down` is (rank, in) and `up` is (out, rank). A weight gains up @ down


def required(package: str) -> Any:
    """Import a package that is installed only for LoRA or QLoRA."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(f"LoRA needs `peft`, and weights in nf4 need `bitsandbytes`: pip install {package}") from None


def update_of(adapter: Adapter | None, device: torch.device) -> Tensor | float:
    return adapter[1].to(device) @ adapter[0].to(device) if adapter else 0.0


def pack(weight: Tensor, adapter: Adapter | None = None) -> tuple[Tensor, Any]:
    """Quantize the weight without the `adapter` that is merged into it. Return the 4-bit codes and their scales."""
    base = (weight.float() - update_of(adapter, weight.device)).contiguous()
    quantize = required("bitsandbytes").functional.quantize_4bit
    return quantize(base, blocksize=64, compress_statistics=True, quant_type="nf4")


def rounded(weight: Tensor, adapter: Adapter | None = None) -> Tensor:
    """Return the values that an NF4Linear computes with, once it is filled with this weight."""
    device = "cuda" if torch.cuda.is_available() else weight.device
    base = required("bitsandbytes").functional.dequantize_4bit(*pack(weight.to(device), adapter))
    return base.to(weight.device) + update_of(adapter, weight.device)


def unpack_saved(name: str, tensors: dict[str, Callable[[], Tensor]]) -> Tensor:
    """Read, in fp32, a weight that Transformers saved in four bits. Its scales are the tensors under its name."""
    functional = required("bitsandbytes").functional
    scales = {key: read() for key, read in tensors.items() if key.startswith(f"{name}.")}
    state = functional.QuantState.from_dict(scales, torch.device("cpu"))
    state.dtype = torch.float32
    return functional.dequantize_4bit(tensors[name]().view(torch.uint8).view(-1, 1), state)


class _CpuMatmul(torch.autograd.Function):
    """Does what bitsandbytes' matmul_4bit does on a CPU, but through `cpu.linear`, which is faster on AMD processors.

    The weight is unpacked again in the backward pass, so that only its four bits are kept until then.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, unpack: Callable[[], Tensor]) -> Tensor:
        ctx.unpack = unpack
        return cpu.linear(x, unpack().type_as(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return cpu.linear(grad, ctx.unpack().type_as(grad).T), None


class NF4Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self.matmul = required("bitsandbytes").matmul_4bit
        self.packed: Any = None
        self.state: Any = None  # the scales
        self.earlier: Adapter | None = None  # the frozen adapters of earlier stages

    @property
    def weight(self) -> Tensor:
        """Return the unpacked weight, (out, in), for a model that multiplies by it directly, as Mamba does."""
        if self.packed is None:
            return torch.empty(self.out_features, self.in_features, device="meta")
        base = self.unpack()
        return (base + update_of(self.earlier, base.device)).type_as(base)

    def unpack(self) -> Tensor:
        return required("bitsandbytes").functional.dequantize_4bit(self.packed, self.state)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):  # Autocast does not apply to bitsandbytes' kernel.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        self.state.dtype = x.dtype  # The backward pass unpacks the weight to this dtype.
        bias = None if self.bias is None else self.bias.type_as(x)
        if x.is_cpu and fast.enabled:
            y = _CpuMatmul.apply(x, self.unpack)
            y = y if bias is None else y + bias
        else:
            y = self.matmul(x, self.packed.t(), quant_state=self.state, bias=bias)
        if self.earlier:
            down, up = self.earlier
            y = y + F.linear(F.linear(x, down.type_as(x)), up.type_as(x))
        return y


def linears(module: nn.Module) -> dict[str, nn.Linear]:
    """Return the plain linear layers to quantize. Adapters and special subclasses, such as a router, are left out."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if type(layer).__name__ == "Linear" and isinstance(layer, nn.Linear) and "lora_" not in name
    }


def shrink(block: nn.Module) -> nn.Module:
    """Replace the block's linear layers with empty NF4Linear layers, whose weights `fill` then loads."""
    for name, layer in linears(block).items():
        block.set_submodule(name, NF4Linear(layer))
    return block


def fill(model: nn.Module, read: Callable[..., Tensor], adapters: dict[str, Adapter], device: Any) -> None:
    """Load each NF4Linear's weight with `read(name, shape)` and quantize it. `adapters` are those merged into it."""
    for path, layer in model.named_modules():
        if isinstance(layer, NF4Linear):
            name = f"{path.removesuffix('.base_layer')}.weight"
            if name in adapters:
                layer.earlier = adapters[name][0].to(device), adapters[name][1].to(device)
            layer.packed, layer.state = pack(read(name, layer.weight.shape).to(device), layer.earlier)


def count(model: nn.Module) -> int:
    """Count the weights that are held in four bits, and so are not among its parameters."""
    return sum(layer.in_features * layer.out_features for layer in model.modules() if isinstance(layer, NF4Linear))
