"""Writes a model as one GGUF file for llama.cpp and Ollama, unless llama.cpp would compute it differently."""

import contextlib
import json
import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common.errors import UserError
from flatlm.hf import stock
from flatlm.hf.export_folder import why_not_stock
from flatlm.layers.rope_scaling import TRAINED_WINDOW, scaling_kind
from flatlm.posttrain.chat.template import portable
from flatlm.tokenizer import Tokenizer, byte_tokenizer
from model import rotary_frequencies
from pretrained import Pretrained

if find_spec("gguf"):  # A run's plan calls `can_hold`, which must work without this package.
    import gguf

TYPES = {"fp32": ("F32", "ALL_F32"), "fp16": ("F16", "MOSTLY_F16"), "bf16": ("BF16", "MOSTLY_BF16")}
# llama.cpp's architecture for each stock class and activation. An architecture there has a fixed activation.
ARCHITECTURES = {
    ("gpt2", "gelu_tanh"): "gpt2",
    ("llama", "swiglu"): "llama",
    ("llama", "relu2"): "arcee",
    ("qwen3", "swiglu"): "qwen3",
    ("qwen3", "relu2"): "apertus",  # whose activation, xIELU, has ReLU squared as a special case
    ("qwen3_moe", "swiglu"): "qwen3moe",
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_WORDS, LLAMA_WORDS = WORDS % r"\p{N}", WORDS % r"\p{N}{1,3}"
# llama.cpp's name for each pre-tokenizer. The name also decides `ignore_merges`: whether a word that is in the
# vocabulary is taken whole.
PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((QWEN_WORDS, "ByteLevel"), False): "qwen2",
    ((LLAMA_WORDS, "ByteLevel"), False): "dbrx",
    ((LLAMA_WORDS, "ByteLevel"), True): "llama-bpe",
}
KNOWN_STOPS = {"<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}  # to llama.cpp


def architecture(c: ModelConfig) -> str:
    if c.transformers:
        raise UserError("--gguf does not support model.transformers. Export a folder, and use llama.cpp's converter")
    found = ARCHITECTURES.get((stock.export_family(c), c.activation), "")
    scaling = c.rope_scaling or {}
    kinds = ["default", "linear", "yarn"] + ["llama3"] * (found == "llama")
    obstacles = {
        "window": any(c.windows),
        "activation": not (found or any(c.windows)),
        "bias": c.bias and found == "arcee",
        "qkv_bias": c.qkv_bias and found not in ("llama", "gpt2"),
        "rope_scaling": scaling_kind(scaling) not in kinds
        or {"beta_fast", "beta_slow", "attention_factor"} & {*scaling},
        "experts_per_token": c.experts and c.experts_per_token == 1,
        "args": c.experts and not c.args.get("normalize", True),
    }
    if named := [f"model.{key}={getattr(c, key)}" for key, is_in_the_way in obstacles.items() if is_in_the_way]:
        raise UserError(f"llama.cpp cannot compute a model with {' and '.join(named)}. Leave out --gguf")
    return found


def spelled_in_bytes(tokenizer: Tokenizer) -> tuple[dict[int, str], list[str], str]:
    """Return the vocabulary as byte-level BPE, its merges, and llama.cpp's name for its pre-tokenizer."""
    settings = json.loads(tokenizer.backend.to_str())
    tokens = {i: token for token, i in tokenizer.backend.get_vocab(with_added_tokens=False).items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in settings["model"].get("merges", [])]
    if tokenizer.kind == "char":
        symbol: Any = byte_tokenizer().backend.id_to_token
        tokens = {i: "".join(map(symbol, character.encode())) for i, character in tokens.items()}
        merges = sorted({f"{token[:end]} {token[end]}" for token in tokens.values() for end in range(1, len(token))})
    if tokenizer.kind != "pretrained":
        # llama.cpp needs at least one merge, and this one matches no bytes.
        return tokens, merges or ["\u2603 \u2603"], "gpt-2"
    splitter = settings["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = tuple(step.get("pattern", {}).get("Regex") or step.get("type") for step in steps)
    name = PRE_TOKENIZERS.get((kinds, settings["model"].get("ignore_merges", False)))
    normalizer = (settings["normalizer"] or {}).get("type", "NFC")
    if not name or normalizer != "NFC" or any(step.get("add_prefix_space") for step in steps):
        raise UserError("--gguf does not support this data.tokenizer. Export a folder, and use llama.cpp's converter")
    return tokens, merges, name


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Choose the stop tokens for a file's three places. llama.cpp also stops at some that it knows by their text."""
    if tokenizer.eos is None:
        raise UserError("llama.cpp needs an end-of-text token, which this tokenizer lacks. Use data.tokenizer=byte")
    others = {i: str(tokenizer.backend.id_to_token(i)) for i in sorted(tokenizer.stop_ids) if i != tokenizer.eos}
    unknown = [i for i, token in others.items() if token not in KNOWN_STOPS]
    if lost := ", ".join(others[i] for i in unknown[2:]):
        raise UserError(f"llama.cpp would not stop at {lost}. List at most 3 in generation_config.json's eos_token_id")
    return list(dict.fromkeys([tokenizer.eos, *unknown, *others]))[:3]


def can_hold(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    try:
        return all([architecture(model), spelled_in_bytes(tokenizer), stop_ids(tokenizer)])
    except UserError:
        return False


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
    if writer.arch == "apertus":  # llama.cpp applies softplus to the alphas, which makes them 1 and 0.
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


def their_tensors(pretrained: Pretrained, arch: str, size: int) -> dict[str, Tensor]:
    """Return the weights under llama.cpp's names, by way of the stock class's."""
    model, c = pretrained.load(), pretrained.config
    if reason := why_not_stock(pretrained, model):
        raise UserError(f"llama.cpp cannot compute this model, because {reason}. Leave out --gguf")
    weights = stock.export_weights(model)
    for name in [name for name in weights if ".experts.0." in name]:
        stack = [weights.pop(name.replace(".experts.0.", f".experts.{i}.")) for i in range(c.experts or 0)]
        weights[name.replace(".experts.0.", ".experts.")] = torch.stack(stack)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names, tensors = gguf.get_tensor_name_map(kind, c.n_layers), {}
    for name, value in weights.items():
        if c.activation == "relu2" and "gate_proj" in name:
            continue
        if arch in ("llama", "arcee") and re.search("[qk]_proj", name):  # Their RoPE pairs adjacent channels.
            value = value.unflatten(0, (-1, 2, c.d_head // 2)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = value.t() if ".c_" in name else value
    if arch == "apertus":  # This architecture cannot tie its head.
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if scaling_kind(c.rope_scaling or {}) == "llama3":
        unscaled = c.rope_theta ** (-torch.arange(0, c.d_head, 2) / c.d_head)
        tensors["rope_freqs.weight"] = unscaled / rotary_frequencies(c, torch.device("cpu"))[0]
    return {name: t[:size] if name in ("token_embd.weight", "output.weight") else t for name, t in tensors.items()}


def write(path: Path, pretrained: Pretrained, dtype: str) -> None:
    if not find_spec("gguf"):
        raise UserError("--gguf needs the package `gguf`. Install it: pip install gguf")
    if pretrained.is_reward_model:
        raise UserError("a reward model can be exported only for Transformers. Leave out --gguf")
    writer = gguf.GGUFWriter(None, architecture(pretrained.config))
    size = min(pretrained.tokenizer.size, pretrained.config.vocab_size or 0)  # Padding must never be sampled.
    tensor_type, file_type = TYPES[dtype]
    writer.add_file_type(gguf.LlamaFileType[file_type])
    add_settings(writer, pretrained.config)
    add_tokenizer(writer, pretrained.tokenizer, size)
    for name, value in their_tensors(pretrained, writer.arch, size).items():
        stays_fp32 = value.ndim == 1 or "position_embd" in name or "gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if stays_fp32 else tensor_type]
        writer.add_tensor(name, gguf.quantize(value.contiguous().numpy(), kind), raw_dtype=kind)
    with contextlib.closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
