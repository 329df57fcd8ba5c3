"""LoRA through `peft`. Adapters go into each block as it is built, and are merged when a checkpoint is opened."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from config import LoraConfig
from flatlm.common.console import UserError


def add_adapters(block: nn.Module, config: LoraConfig) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise UserError("lora.rank needs `peft`: pip install peft") from None
    linears = [name.split(".")[-1] for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    if unknown := set(config.targets or []) - set(linears):
        raise UserError(f"lora.targets names {', '.join(unknown)}, but a block has: {', '.join(linears)}")
    settings: Any = {"r": config.rank, "lora_alpha": config.alpha, "target_modules": config.targets or linears}
    return peft.inject_adapter_in_model(peft.LoraConfig(**settings), block)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def is_base(name: str, tensor: Tensor) -> bool:
    """Whether this is a weight under the adapters, which checkpoints leave out."""
    return isinstance(tensor, nn.Parameter) and not is_adapter(name)


def plain_name(name: str) -> str:
    """A parameter's name as it would be without adapters."""
    return name.replace(".base_layer.", ".")


def without_adapters(model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The starting model. By the adapters' scale: peft's own switch also freezes them, which confuses FSDP."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    others = {buffer: buffer.clone() for buffer in model.buffers()}  # as they were at the start

    def switch(scale: int) -> None:
        for layer in layers:
            layer.set_scale("default", scale)
        for buffer, other in others.items():
            buffer.data, other.data = other.data, buffer.data

    def reference(*args: Any, **kwargs: Any) -> Any:
        switch(0)
        try:
            return forward(*args, **kwargs)
        finally:
            switch(1)

    return reference


def merged(name: str, base: Tensor, adapters: dict[str, Callable[[], Tensor]], config: LoraConfig) -> Tensor:
    down, up = (name.removesuffix(".weight") + f".lora_{part}.default.weight" for part in "AB")
    if down not in adapters:
        return base
    return base.float() + config.alpha / config.rank * adapters[up]() @ adapters[down]()
