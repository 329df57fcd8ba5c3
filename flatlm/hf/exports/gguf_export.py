"""A model as one GGUF file, for llama.cpp and Ollama."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common.errors import UserError
from flatlm.common.files import atomic_write
from flatlm.hf import to_hf
from flatlm.hf.exports.folder_export import why_not_stock
from flatlm.hf.exports.gguf_limits import architecture, spelled_in_bytes, stop_ids
from flatlm.layers.rope_scaling import TRAINED_WINDOW, scaling_kind
from flatlm.posttrain.chat.template import portable
from flatlm.tokenizer import Tokenizer
from model import rotary_frequencies
from pretrained import Pretrained

TYPES = {"fp32": ("F32", "ALL_F32"), "fp16": ("F16", "MOSTLY_F16"), "bf16": ("BF16", "MOSTLY_BF16")}


def add_settings(writer: Any, c: ModelConfig) -> None:
    writer.add_block_count(c.n_layers)
    writer.add_context_length(c.context)
    writer.add_embedding_length(c.d_model)
    writer.add_feed_forward_length(c.d_hidden)
    writer.add_head_count(c.n_heads)
    if writer.arch == "gpt2":
        writer.add_layer_norm_eps(c.norm_eps)
        return
    writer.add_head_count_kv(c.kv_heads)
    writer.add_key_length(c.d_head)
    writer.add_value_length(c.d_head)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_rope_dimension_count(c.d_head)
    writer.add_rope_freq_base(c.rope_theta)
    if (scaling := c.rope_scaling) and scaling_kind(scaling) != "llama3":
        is_yarn = scaling_kind(scaling) == "yarn"
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN if is_yarn else gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(scaling.get("factor", 1)))
        writer.add_rope_scaling_orig_ctx_len(scaling.get(TRAINED_WINDOW, c.context))
    if c.experts:
        writer.add_expert_count(c.experts)
        writer.add_expert_used_count(c.experts_per_token)
        writer.add_expert_feed_forward_length(c.d_hidden // c.experts_per_token)
    if writer.arch == "apertus":  # the alphas go through softplus, which makes these 1 and 0
        for name, value in {"alpha_p": math.log(math.e - 1), "alpha_n": -100.0, "beta": 0.0, "eps": 0.0}.items():
            getattr(writer, f"add_xielu_{name}")([value] * c.n_layers)


def add_tokenizer(writer: Any, tokenizer: Tokenizer, size: int) -> None:
    tokens, merges, splitter = spelled_in_bytes(tokenizer)
    types = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for i, token in tokenizer.backend.get_added_tokens_decoder().items():
        tokens[i] = token.content
        types[i] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([tokens.get(i, f"[PAD{i}]") for i in range(size)])
    writer.add_token_types([types.get(i, gguf.TokenType.UNUSED) for i in range(size)])
    writer.add_token_merges(merges)
    writer.add_add_bos_token(bool(tokenizer.bos))
    begin = tokenizer.backend.token_to_id(tokenizer.special.get("bos_token", ""))
    writer.add_bos_token_id(tokenizer.start()[0] if begin is None else begin)
    places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, stop in zip(places, stop_ids(tokenizer), strict=False):
        add(stop)
    if tokenizer.chats and tokenizer.chat_template:
        writer.add_chat_template(portable(tokenizer.chat_template))


def stock_weights(pretrained: Pretrained) -> dict[str, Tensor]:
    model, c = pretrained.load(), pretrained.config
    if reason := why_not_stock(pretrained, model):
        raise UserError(f"in llama.cpp this would be another model: {reason}. Leave out --gguf")
    return to_hf.export_weights(to_hf.inference_weights(model), c, to_hf.export_family(c))


def their_tensors(pretrained: Pretrained, arch: str, size: int) -> dict[str, Tensor]:
    """From the stock class's weights to llama.cpp's."""
    weights = stock_weights(pretrained)
    c = pretrained.config
    for name in [name for name in weights if ".experts.0." in name]:
        stack = [weights.pop(name.replace(".experts.0.", f".experts.{i}.")) for i in range(c.experts or 0)]
        weights[name.replace(".experts.0.", ".experts.")] = torch.stack(stack)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names, tensors = gguf.get_tensor_name_map(kind, c.n_layers), {}
    for name, value in weights.items():
        if c.activation == "relu2" and "gate_proj" in name:
            continue
        if arch in ("llama", "arcee") and re.search("[qk]_proj", name):  # their RoPE pairs adjacent channels
            value = value.unflatten(0, (-1, 2, c.d_head // 2)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = value.t() if ".c_" in name else value
    if arch == "apertus":  # which cannot tie its head
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if scaling_kind(c.rope_scaling or {}) == "llama3":
        unscaled = c.rope_theta ** (-torch.arange(0, c.d_head, 2) / c.d_head)
        tensors["rope_freqs.weight"] = unscaled / rotary_frequencies(c, torch.device("cpu"))[0]
    return {name: t[:size] if name in ("token_embd.weight", "output.weight") else t for name, t in tensors.items()}


def write_gguf(path: Path, pretrained: Pretrained, dtype: str) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Choose another name")
    writer = gguf.GGUFWriter(None, architecture(pretrained.config))
    size = min(pretrained.tokenizer.size, pretrained.config.vocab_size or 0)  # so padding is never sampled
    tensor_type, file_type = TYPES[dtype]
    writer.add_file_type(gguf.LlamaFileType[file_type])
    add_settings(writer, pretrained.config)
    add_tokenizer(writer, pretrained.tokenizer, size)
    for name, value in their_tensors(pretrained, writer.arch, size).items():
        stays_fp32 = value.ndim == 1 or "position_embd" in name or "gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if stays_fp32 else tensor_type]
        writer.add_tensor(name, gguf.quantize(value.contiguous().numpy(), kind), raw_dtype=kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as aside, contextlib.closing(writer):
        writer.write_header_to_file(aside)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
