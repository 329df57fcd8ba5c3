"""A LoRA checkpoint's adapters, under the names and in the files of PEFT."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common import hub
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.hf import from_hf, to_hf
from flatlm.hf.exports.folder_export import write_folder
from flatlm.hf.hf_folder import Adapted
from flatlm.models import surgery
from flatlm.models.building import outline
from flatlm.models.checkpoint import save_tensors
from pretrained import Pretrained

Pair = tuple[Tensor, Tensor]  # the adapter is the second times the first


def their_modules(config: ModelConfig, module: str) -> list[str]:
    """Where one of our modules is in the Transformers class. ReLU squared is both its gate and its up projection."""
    if config.transformers:
        model: Any = outline(config)
        return [next(name for name, found in model.body.named_modules() if found is model.get_submodule(module))]
    family = to_hf.export_family(config)
    theirs = from_hf.their_name(f"{module}.weight", family).removesuffix(".weight")
    return (
        [theirs, theirs.replace("up_proj", "gate_proj")]
        if config.activation == "relu2" and "up_proj" in theirs
        else [theirs]
    )


def fused(thirds: dict[str, Pair]) -> Pair:
    """GPT-2 has one matrix for queries, keys and values. Their adapters become one, of the sum of their ranks."""
    width = len(next(iter(thirds.values()))[1])
    ups = [thirds[third][1] if third in thirds else torch.zeros(width, 0) for third in from_hf.THIRDS]
    return torch.cat([thirds[third][0] for third in from_hf.THIRDS if third in thirds]), torch.block_diag(*ups)


def write_adapter(
    folder: Path, pretrained: Pretrained, weights: str | None, dtype: torch.dtype, base: Pretrained
) -> None:
    """A base that is not on the hub goes into base/, since a path would mean nothing to whoever gets the folder."""
    assert pretrained.saved
    config, lora = pretrained.config, pretrained.saved.config.lora
    fates = surgery.fates(base.config, config)
    if surgery.DROPPED in fates.values() or config.rope_scaling != base.config.rope_scaling:
        raise UserError("this model differs from its base in more than adapters and tokens. Leave out --adapter")
    base_name, revision = hub.locate(base.name)
    if Path(base.name).is_dir() or isinstance(base.stored, Adapted):
        base_name, revision = "base", None
        (folder / base_name).mkdir()
        is_half = base.read("embedding.weight").dtype == torch.bfloat16
        write_folder(folder / base_name, base, base.load(), "bf16" if is_half else "fp32")
    ours = pretrained.saved.tensors(pretrained.saved.weights_file(weights))
    parts: dict[str, dict[str, Pair]] = defaultdict(dict)
    for module in (name.partition(".lora_A")[0] for name in ours if ".lora_A" in name):
        down, up = (ours[f"{module}.lora_{letter}.default.weight"]() for letter in "AB")
        for theirs in their_modules(config, module):
            parts[theirs][module.rpartition(".")[2]] = down, to_hf.folded(module, up, config)
    is_gpt2 = not config.transformers and config.positions != "rotary"
    pairs = {name: fused(by) if is_gpt2 and "c_attn" in name else [*by.values()][0] for name, by in parts.items()}
    tensors = {
        f"{name}.lora_{letter}.weight": t for name, pair in pairs.items() for letter, t in zip("AB", pair, strict=True)
    }

    tables = [name.removesuffix(".lora_rows") for name in ours if name.endswith(".lora_rows")]
    for table in tables:
        [theirs] = their_modules(config, table)
        tensors[f"{theirs}.token_adapter.trainable_tokens_delta"] = pretrained.read(f"{table}.weight")[
            torch.tensor(lora.tokens)
        ]
    wider = {name: len(down) for name, (down, _) in pairs.items() if len(down) != lora.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted(pairs),
        "rank_pattern": wider,
        "alpha_pattern": {name: lora.alpha * rank / lora.rank for name, rank in wider.items()},
        "fan_in_fan_out": is_gpt2,
        "trainable_token_indices": {their_modules(config, table)[0]: lora.tokens for table in tables} or None,
    }
    stored = {f"base_model.model.{name}": tensor.to(dtype, copy=True).contiguous() for name, tensor in tensors.items()}
    save_tensors(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    write_text(folder / "adapter_config.json", json.dumps(settings, indent=2))
