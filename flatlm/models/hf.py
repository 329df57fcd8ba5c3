"""Our model and Transformers' GPT-2, Llama, Qwen2 and Qwen3, translated both ways: settings and weights."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common.console import UserError
from flatlm.common.hub import doubt, find_file, read_json
from flatlm.layers.positions import rotary_frequencies, sinusoids
from flatlm.models.checkpoint import lazy_tensors
from model import layer_class

Readers = dict[str, Callable[[], Tensor]]
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
GPT2_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
GPT2_NAMES = {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "attention_norm": "ln_1",
    "attention.query": "attn.c_attn",
    "attention.key": "attn.c_attn",
    "attention.value": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
THIRDS = ["query", "key", "value"]  # of GPT-2's fused c_attn


def their_name(name: str, family: str) -> str:
    names, layers = (GPT2_NAMES, "transformer.h") if family == "gpt2" else (LLAMA_NAMES, "model.layers")
    module, _, leaf = name.rpartition(".")
    index, _, part = module.removeprefix("blocks.").partition(".") if module.startswith("blocks.") else ("", "", module)
    if part not in names:
        raise UserError(f"no Transformers class has a place for the parameter {name}")
    return f"{layers}.{index}.{names[part]}.{leaf}" if index else f"{names[part]}.{leaf}"


def read_config(name: str) -> tuple[ModelConfig, str]:
    c = read_json(name, "config.json")
    family = c.get("model_type")
    if family not in CLASSES:
        raise UserError(
            f"{name} is {f'a {family} model' if family else 'not a run, a checkpoint or a Transformers model'}. "
            "flatlm reads its own runs, and GPT-2, Llama, Qwen2 and Qwen3"
        )
    rope = {"rope_theta": c.get("rope_theta", 10000.0)} | (c.get("rope_scaling") or c.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    activations = {theirs: ours for ours, theirs in GPT2_ACTIVATIONS.items()} | {"gelu_pytorch_tanh": "gelu_tanh"}
    supported: dict[str, list[Any]] = {
        "quantization_config": [],
        "add_cross_attention": [False],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "activation_function": list(activations),
        "hidden_act": ["silu", "relu"],
        "use_sliding_window": [False],
        "partial_rotary_factor": [1],
        "mlp_bias": [bool(c.get("attention_bias"))],
        "attention_bias": [True, False] if family == "qwen2" else [bool(c.get("mlp_bias"))],
    }
    for setting, values in supported.items():
        if (value := (c | rope).get(setting)) is not None and value not in values:
            raise UserError(f"{name} has {setting}={value!r:.60}, which model.py does not implement")
    try:
        if family == "gpt2":
            model = ModelConfig(n_layers=c["n_layer"], d_model=c["n_embd"], n_heads=c["n_head"], d_mlp=c.get("n_inner"))
            model.max_positions, model.norm_eps = c["n_positions"], c.get("layer_norm_epsilon", 1e-5)
            model.positions, model.norm, model.bias = "learned", "layernorm", True
            model.activation = activations[c.get("activation_function", "gelu_new")]  # type: ignore[assignment]
        else:
            model = ModelConfig(
                n_layers=c["num_hidden_layers"], d_model=c["hidden_size"], n_heads=c["num_attention_heads"]
            )
            model.n_kv_heads, model.head_dim = c.get("num_key_value_heads"), c.get("head_dim")
            model.d_mlp = c["intermediate_size"]
            model.max_positions, model.norm_eps = c["max_position_embeddings"], c.get("rms_norm_eps", 1e-6)
            model.positions, model.norm, model.bias = "rotary", "rmsnorm", bool(c.get("mlp_bias"))
            model.activation = "relu2" if c.get("hidden_act") == "relu" else "swiglu"
            model.rope_theta = float(rope.pop("rope_theta"))
            model.rope_scaling = None if rope["rope_type"] == "default" else rope
            rotary_frequencies(model, torch.device("cpu"))  # refuses a scaling that it does not know
        model.vocab_size, model.tie_embeddings = c["vocab_size"], c.get("tie_word_embeddings", family == "gpt2")
    except KeyError as missing:
        raise UserError(f"the config.json of {name} has no {missing}. Save the model again with Transformers") from None
    model.qk_norm, model.qkv_bias = family == "qwen3", family == "qwen2"
    return model, family


def weight_files(name: str) -> list[Path]:
    if single := find_file(name, "model.safetensors"):
        return [single]
    shards = sorted(set(read_json(name, "model.safetensors.index.json").get("weight_map", {}).values()))
    files = []
    for shard in shards or ["model.safetensors"]:
        if not (path := find_file(name, shard)):
            advice = "Only safetensors weights are opened, never pickles: fetch it, or convert it with Transformers"
            raise UserError(doubt(name, shard) or f"{name} lacks {shard}. {advice}")
        files.append(path)
    return files


def read_weight(name: str, family: str, config: ModelConfig) -> Callable[[str], Tensor]:
    """A function from one of our parameter names to its value. Nothing is fetched until it is called."""

    @functools.cache
    def stored() -> Readers:
        found = {key: read for file in weight_files(name) for key, read in lazy_tensors(file).items()}
        return {f"{prefix}{key}": read for prefix in ("transformer.", "model.", "") for key, read in found.items()}

    def read(ours: str) -> Tensor:
        theirs = their_name(ours, family)
        if theirs not in stored():
            raise UserError(f"{name} has no tensor {theirs}. Is it a causal language model?")
        value = stored()[theirs]()
        if family != "gpt2" and config.activation == "relu2" and "up_proj" in theirs:
            if not torch.equal(value, stored()[theirs.replace("up_proj", "gate_proj")]()):
                raise UserError(
                    f"{name} has hidden_act='relu' with a gate of its own, which model.py does not implement"
                )
        elif family == "gpt2" and ".c_" in theirs:  # GPT-2 stores these transposed
            value = value.t().chunk(3)[THIRDS.index(ours.split(".")[-2])] if "c_attn" in theirs else value.t()
        return value

    return read


def export_family(c: ModelConfig) -> str:
    """The stock class that expresses this model. If none does, the error names the switches in the way."""
    if c.positions == "rotary":
        family = "qwen3" if c.qk_norm else "llama"  # never qwen2, under which AutoTokenizer replaces our tokenizer
        obstacles = {
            "norm": c.norm != "rmsnorm",
            "activation": c.activation not in ("swiglu", "relu2"),
            "bias": c.bias and c.qk_norm,
            "head_dim": family == "llama" and c.d_model % c.n_heads != 0,
        }
    else:
        family = "gpt2"
        obstacles = {
            "norm": c.norm != "layernorm",
            "activation": c.activation not in GPT2_ACTIVATIONS,
            "qk_norm": c.qk_norm,
            "n_kv_heads": c.kv_heads != c.n_heads,
            "head_dim": c.d_head * c.n_heads != c.d_model,
        }
    obstacles |= {slot: not getattr(layer_class(c, slot), "exportable", False) for slot in c.named_layers}
    if found := [f"model.{key}={getattr(c, key)}" for key, is_in_the_way in obstacles.items() if is_in_the_way]:
        raise UserError(f"no stock Transformers class has {' and '.join(found)} with model.positions={c.positions}")
    return family


def export_config(c: ModelConfig, family: str) -> dict[str, Any]:
    common = {"model_type": family, "architectures": [CLASSES[family]], "vocab_size": c.vocab_size}
    common["tie_word_embeddings"] = c.tie_embeddings and not c.scale_embeddings
    if family == "gpt2":
        return common | {
            "n_layer": c.n_layers,
            "n_embd": c.d_model,
            "n_head": c.n_heads,
            "n_inner": c.d_hidden,
            "n_positions": c.context,
            "layer_norm_epsilon": c.norm_eps,
            "activation_function": GPT2_ACTIVATIONS[c.activation],
            "embd_pdrop": c.dropout,
            "resid_pdrop": c.dropout,
            "attn_pdrop": c.attention_dropout,
        }
    if family == "llama":
        common["mlp_bias"] = c.bias
    return common | {
        "num_hidden_layers": c.n_layers,
        "hidden_size": c.d_model,
        "num_attention_heads": c.n_heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.d_head,
        "intermediate_size": c.d_hidden,
        "max_position_embeddings": c.context,
        "rms_norm_eps": c.norm_eps,
        "hidden_act": "silu" if c.activation == "swiglu" else "relu",  # relu(x) * x is ReLU squared
        "attention_bias": c.bias or c.qkv_bias,
        "rope_theta": c.rope_theta,  # Transformers 4 and 5 both read these two
        "rope_scaling": c.rope_scaling,
    }


def export_weights(weights: dict[str, Tensor], c: ModelConfig, family: str) -> dict[str, Tensor]:
    weights = dict(weights)
    if c.scale_embeddings:  # folded in, which unties the head
        weights.setdefault("head.weight", weights["embedding.weight"])
        weights["embedding.weight"] = weights["embedding.weight"] * math.sqrt(c.d_model)
    if c.positions == "sinusoidal":
        weights["position_embedding.weight"] = sinusoids(torch.arange(c.context), c.d_model)
    for name, value in list(weights.items()):
        if family == "gpt2":  # which has biases throughout: zeros stand in for those that we lack
            needs_bias = "embedding" not in name and name != "head.weight"
        else:
            needs_bias = c.qkv_bias and ".out." in name
        if needs_bias and name.endswith(".weight"):
            weights.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(value)))
        if family != "gpt2" and c.activation == "relu2" and ".up." in name:
            weights[name.replace(".up.", ".gate.")] = value.clone()
    theirs = {}
    for name, value in weights.items():
        key, (module, _, leaf) = their_name(name, family), name.rpartition(".")
        if "c_attn" in key:
            value = torch.cat([weights[f"{module.rpartition('.')[0]}.{third}.{leaf}"] for third in THIRDS])
        theirs[key] = (value.t() if ".c_" in key else value).contiguous()
    return theirs
