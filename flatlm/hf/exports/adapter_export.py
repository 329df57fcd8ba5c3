"""A LoRA checkpoint's adapters, under the names and in the files of PEFT."""

import json
from pathlib import Path
from typing import Any

import torch

from flatlm.common import hub
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.hf import to_hf
from flatlm.hf.exports.folder_export import write_extras, write_folder
from flatlm.hf.hf_folder import Adapted
from flatlm.models import surgery
from flatlm.models.building import outline, stored_tensors
from flatlm.models.checkpoint import NOTES, SCORE_ROW, save_tensors
from flatlm.posttrain.lora import four_bit_weights, in_four_bits, stored_adapters
from pretrained import Pretrained


def write_base(folder: Path, base: Pretrained) -> None:
    """Write the base exactly, in bf16 if all of its weights are stored so."""
    folder.mkdir()
    is_half = all(base.read(name).dtype == torch.bfloat16 for name in stored_tensors(outline(base.config)))
    write_folder(folder, base, base.load(), "bf16" if is_half else "fp32")
    write_extras(folder, base, {})


def write_adapter(folder: Path, pretrained: Pretrained, dtype: torch.dtype) -> None:
    """Name the base if the hub has it. Any other goes into base/, since a path would mean nothing to other people."""
    assert pretrained.saved and pretrained.base
    config, lora, base = pretrained.config, pretrained.saved.config.lora, pretrained.base
    if surgery.changes_more_than_tokens(base.config, config):
        raise UserError("this model differs from its base in more than adapters and tokens. Leave out --adapter")
    names = to_hf.their_names(config)
    notes: dict[str, Any] = {"score_token_id": SCORE_ROW} if pretrained.is_reward_model else {}
    base_name, revision = hub.locate(base.name)
    is_as_on_hub = not (isinstance(base.stored, Adapted) or base.is_reward_model or base.adapters())
    if Path(base.name).is_dir() or not is_as_on_hub:
        base_name, revision = "base", None
        write_base(folder / base_name, in_four_bits(base) if lora.quantize else base)
    elif lora.quantize:
        notes["nf4_weights"] = sorted({names[name] for name in four_bit_weights(base)})

    ours = pretrained.saved.tensors(pretrained.file)
    theirs = to_hf.export_adapters(stored_adapters(ours), config)
    adapters = {name.removesuffix(".weight"): adapter for name, adapter in theirs.items()}
    tensors: dict[str, torch.Tensor] = {}
    for module, (down, up) in adapters.items():
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}

    trained = [name.replace("lora_rows", "weight") for name in ours if name.endswith(".lora_rows")]
    tables = {name: pretrained.read(name)[torch.tensor(lora.tokens)] for name in trained}
    tables = to_hf.with_embedding_scale(tables, config)
    as_classifier = pretrained.is_reward_model and to_hf.classifier_name(config)
    if as_classifier:  # which has a score in place of the head
        head = "head.weight" if "head.weight" in names else "embedding.weight"
        tensors["score.weight"] = pretrained.read(head)[SCORE_ROW, None]
        tables.pop("head.weight", None)
    rows = {names.get(table, "lm_head").removesuffix(".weight"): values for table, values in tables.items()}
    tensors |= {f"{module}.token_adapter.trainable_tokens_delta": values for module, values in rows.items()}

    wider = {name: len(down) for name, (down, _) in adapters.items() if len(down) != lora.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if as_classifier else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted(adapters),
        "rank_pattern": wider,
        "alpha_pattern": {name: lora.alpha * rank / lora.rank for name, rank in wider.items()},
        "fan_in_fan_out": not config.transformers and config.positions != "rotary",  # GPT-2
        "trainable_token_indices": dict.fromkeys(rows, lora.tokens) or None,
    }
    stored = {f"base_model.model.{name}": tensor.to(dtype, copy=True).contiguous() for name, tensor in tensors.items()}
    save_tensors(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    write_text(folder / "adapter_config.json", json.dumps(settings, indent=2, sort_keys=True))
    if notes:
        write_text(folder / NOTES, json.dumps(notes, indent=2))
