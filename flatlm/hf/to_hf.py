"""Our model as a stock class of Transformers: which one, its settings and its weights."""

import re
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.hf.from_hf import CLASSES, GPT2_ACTIVATIONS, THIRDS, InexpressibleError, their_name
from flatlm.hf.hf_folder import their_config
from flatlm.layers.rope_scaling import SCALING_KEYS, TRAINED_WINDOW, scaling_kind
from flatlm.models.building import STANDARD, layer_class, outline, training_only
from model import Transformer, sinusoids


def class_name(c: ModelConfig) -> str:
    """What the model is exported as."""
    if c.transformers:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        return MODEL_FOR_CAUSAL_LM_MAPPING[type(their_config(c.transformers))].__name__
    if reason := why_no_stock_class(c):
        return f"FlatlmForCausalLM, for trust_remote_code=True: {reason}"
    return CLASSES[export_family(c)]


def why_no_stock_class(c: ModelConfig) -> str | None:
    try:
        family = export_family(c)
        for name in [] if c.transformers else inference_weights(outline(c)):
            their_name(name, family)
    except InexpressibleError as error:
        return str(error)
    return None


def inference_weights(model: Transformer) -> dict[str, Tensor]:
    left_out = training_only(model)
    return {name: value for name, value in model.state_dict().items() if name not in left_out}


def export_family(c: ModelConfig) -> str:
    """The stock class that expresses this model. If none does, the error names the switches in the way."""
    if c.transformers:
        return c.transformers["model_type"]
    has_window, has_both = any(c.windows), len(set(c.windows)) > 1
    if c.positions == "rotary":
        # Never qwen2, under which AutoTokenizer replaces our tokenizer.
        plain = "ministral" if has_both else "mistral" if has_window else "llama"
        family = "qwen3_moe" if c.experts else "qwen3" if c.qk_norm else plain
        obstacles = {
            "norm": c.norm != "rmsnorm",
            "activation": c.activation not in ("swiglu", "relu2"),
            "bias": c.bias and family != "llama",
            "qkv_bias": c.qkv_bias and family in ("mistral", "ministral"),
            "qk_norm": bool(c.experts) and not c.qk_norm,
            "args": bool(c.experts and c.args.get("bias_rate")),
            "head_dim": family == "llama" and c.d_model % c.n_heads != 0,
            "window_pattern": family == "qwen3_moe" and has_both,
        }
    else:
        family = "gpt2"
        obstacles = {
            "norm": c.norm != "layernorm",
            "activation": c.activation not in GPT2_ACTIVATIONS,
            "qk_norm": c.qk_norm,
            "experts": bool(c.experts),
            "n_kv_heads": c.kv_heads != c.n_heads,
            "head_dim": c.d_head * c.n_heads != c.d_model,
            "window": has_window,
        }
    obstacles["logit_softcap"] = bool(c.logit_softcap)
    for slot in STANDARD:
        obstacles[slot] = getattr(c, slot) != "standard" and not getattr(layer_class(c, slot), "exportable", False)
    if found := [f"model.{key}={getattr(c, key)}" for key, is_in_the_way in obstacles.items() if is_in_the_way]:
        raise InexpressibleError(
            f"no stock Transformers class has {' and '.join(found)} with model.positions={c.positions}"
        )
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
    if any(c.windows):
        common["sliding_window"] = c.window
        if family.startswith("qwen3"):
            common["use_sliding_window"] = True
        if family in ("qwen3", "ministral"):
            common["layer_types"] = ["sliding_attention" if window else "full_attention" for window in c.windows]
    if family == "qwen3_moe":
        common |= {"num_experts": c.experts, "num_experts_per_tok": c.experts_per_token}
        common["moe_intermediate_size"] = c.d_hidden // c.experts_per_token
        common["norm_topk_prob"] = c.args.get("normalize", True) and c.experts_per_token > 1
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
        "rope_scaling": export_scaling(c),
    }


def export_scaling(c: ModelConfig) -> dict[str, Any] | None:
    """With our defaults written out, and without keys that we ignore."""
    if not (scaling := c.rope_scaling):
        return None
    kind = scaling_kind(scaling)
    defaults = {"factor": 1.0, TRAINED_WINDOW: c.context, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    keys = {"factor", *SCALING_KEYS.get(kind, ())}
    values = {key: value for key, value in (defaults | scaling).items() if key in keys}
    return {"rope_type": "linear" if kind == "default" else kind} | values


def folded(name: str, value: Tensor, c: ModelConfig) -> Tensor:
    """With the muP multiplier that follows it multiplied in, since no stock class has one."""
    if name.startswith("norm.") and c.width_ratio != 1:
        return value / c.width_ratio
    if re.fullmatch(r"blocks\.\d+\.(attention\.out|mlp\.down)(\.weight|\.bias)?", name) and c.depth_ratio != 1:
        return value / c.depth_ratio
    return value


def export_weights(weights: dict[str, Tensor], c: ModelConfig, family: str) -> dict[str, Tensor]:
    weights = {name: folded(name, value, c) for name, value in weights.items()}
    if c.scale_embeddings:  # folded in, which unties the head
        weights.setdefault("head.weight", weights["embedding.weight"])
        weights["embedding.weight"] = weights["embedding.weight"] * c.embedding_scale
    if c.positions == "sinusoidal":
        weights["position_embedding.weight"] = sinusoids(torch.arange(c.context), c.d_model)
    for name, value in list(weights.items()):
        if family == "gpt2":  # which has biases throughout: zeros stand in for those that we lack
            needs_bias = "embedding" not in name and name != "head.weight"
        else:
            needs_bias = c.qkv_bias and ".out." in name
        if needs_bias and name.endswith(".weight"):
            weights.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(value)))
        if family != "gpt2" and c.activation == "relu2" and ".mlp.up" in name:
            weights[name.replace(".mlp.up", ".mlp.gate")] = value.clone()
    theirs: dict[str, Tensor] = {}
    for name, value in weights.items():
        key, (module, _, leaf) = their_name(name, family), name.rpartition(".")
        if "c_attn" in key:
            value = torch.cat([weights[f"{module.rpartition('.')[0]}.{third}.{leaf}"] for third in THIRDS])
        if "{}" in key:
            theirs |= {key.format(expert): matrix.clone() for expert, matrix in enumerate(value)}
        else:
            theirs[key] = (value.t() if ".c_" in key else value).contiguous()
    return theirs
