"""LoRA through `peft`. Adapters go into each block as it is built, and are merged when a checkpoint is opened."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import LoraConfig
from flatlm.common.errors import UserError
from flatlm.posttrain import nf4

Adapters = dict[str, nf4.Adapter]  # by the name of the weight that each is merged into
# lora.targets also takes Transformers' names for model.py's layers.
OUR_NAMES = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
OUR_NAMES |= {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # in which peft refuses to adapt out_proj


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UserError("LoRA needs `peft`: pip install peft") from None
    return peft


def linear_names(module: nn.Module) -> list[str]:
    names = (name.split(".")[-1] for name, layer in module.named_modules() if isinstance(layer, nn.Linear))
    return list(dict.fromkeys(names))


def add_adapters(block: nn.Module, config: LoraConfig, in_any_block: Sequence[str] = ()) -> nn.Module:
    """The blocks of a hybrid model differ, so a target need only be among `in_any_block`."""
    peft, linears = import_peft(), linear_names(block)
    known = list(in_any_block or linears)
    wanted = [name if name in known else OUR_NAMES.get(name, name) for name in config.targets or linears]
    if unknown := set(wanted) - {*linears, *known}:
        raise UserError(f"lora.targets names {', '.join(sorted(unknown))}, but a block has: {', '.join(known)}")
    if getattr(getattr(block, "config", None), "model_type", None) in MAMBAS and "out_proj" in wanted:
        if config.targets:
            raise UserError("Mamba's fused kernel would skip an adapter on out_proj. Remove it from lora.targets")
        wanted.remove("out_proj")
    for p in block.parameters():
        p.requires_grad_(False)
    if targets := [name for name in linears if name in wanted]:
        settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets)
        block = peft.inject_adapter_in_model(settings, block)
    return nf4.shrink(block) if config.quantize else block


def add_token_rows(model: Any, tokens: list[int]) -> None:
    """Train some rows of the frozen embedding and head: each gets `lora_rows`, added during a forward pass."""
    tables = [table for table in (model.embedding, model.head) if table is not None]
    is_tied = tables[0].weight is tables[-1].weight
    sharers = {tables[0]: tables} if is_tied else {table: [table] for table in tables}
    for owner in sharers:
        owner.lora_rows = nn.Parameter(owner.weight.new_zeros(len(tokens), owner.weight.shape[1]))
    forward, model.row_scale = model.forward, 1

    @functools.cache
    def index_on(device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # validation may be the first to ask
            return torch.tensor(tokens, device=device)

    def add_to_output(table: Any, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        is_row, row = (inputs[0][..., None] == table.trained_ids).max(-1)
        return x + F.embedding(row, table.lora_rows).type_as(x) * is_row[..., None] * model.row_scale

    if not is_tied and type(model.embedding) is nn.Embedding:  # this spares a copy of the table, and its gradient
        model.embedding.register_forward_hook(add_to_output)
        del sharers[model.embedding]

    def with_rows(ids: Tensor, *args: Any, **options: Any) -> Any:
        index = model.embedding.trained_ids = index_on(ids.device)
        for owner, users in sharers.items():
            weight = owner.weight.index_add(0, index, owner.lora_rows.type_as(owner.weight) * model.row_scale)
            for table in users:
                vars(table)["weight"] = weight  # which hides the parameter
        try:
            return forward(ids, *args, **options)
        finally:
            for table in tables:
                vars(table).pop("weight", None)

    model.forward = with_rows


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
        vars(model)["row_scale"] = scale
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


def stored_adapters(tensors: dict[str, Callable[[], Tensor]], scale: float = 1.0) -> Adapters:
    """Read a checkpoint's adapters, with `scale` multiplied in."""
    modules = (name.partition(".lora_A")[0] for name in tensors if ".lora_A" in name)
    return {
        f"{module}.weight": (
            tensors[f"{module}.lora_A.default.weight"](),
            scale * tensors[f"{module}.lora_B.default.weight"](),
        )
        for module in modules
    }


def summed(*stages: Adapters) -> Adapters:
    """Join each weight's adapters into one, whose update is the sum of theirs and whose rank is the sum of theirs."""
    joined: Adapters = {}
    for name in dict.fromkeys(name for stage in stages for name in stage):
        downs, ups = zip(*(stage[name] for stage in stages if name in stage), strict=True)
        joined[name] = torch.cat(downs), torch.cat(ups, dim=1)
    return joined
