"""Transformers' GPT-2, Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, read as our own model. to_hf.py is the way back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common.errors import UserError
from flatlm.hf.hf_folder import Stored, their_config
from flatlm.layers.rope_scaling import SCALING_KEYS, TRAINED_WINDOW
from model import rotary_frequencies

CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",  # Mistral with full attention in some layers
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
GPT2_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
OUR_ACTIVATIONS: dict[str, Any] = {theirs: ours for ours, theirs in GPT2_ACTIVATIONS.items()}
OUR_ACTIVATIONS["gelu_pytorch_tanh"] = "gelu_tanh"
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
EXPERT_NAMES = {  # {} is an expert's number
    "router": "gate.weight",
    "gate": "experts.{}.gate_proj.weight",
    "up": "experts.{}.up_proj.weight",
    "down": "experts.{}.down_proj.weight",
}
THIRDS = ["query", "key", "value"]  # of GPT-2's fused c_attn


class InexpressibleError(UserError):
    """model.py and a stock class do not compute the same model."""


def their_name(name: str, family: str) -> str:
    names, layers = (GPT2_NAMES, "transformer.h") if family == "gpt2" else (LLAMA_NAMES, "model.layers")
    module, _, leaf = name.rpartition(".")
    index, _, part = module.removeprefix("blocks.").partition(".") if module.startswith("blocks.") else ("", "", module)
    if family == "qwen3_moe" and part == "mlp" and leaf in EXPERT_NAMES:
        return f"{layers}.{index}.mlp.{EXPERT_NAMES[leaf]}"
    if part not in names or leaf not in ("weight", "bias"):
        raise InexpressibleError(f"no stock Transformers class has a place for the parameter {name}")
    return f"{layers}.{index}.{names[part]}.{leaf}" if index else f"{names[part]}.{leaf}"


def read_config(stored: Stored) -> tuple[ModelConfig, str]:
    """Our config and the model's family. Transformers reads the file, so its defaults and older spellings hold."""
    theirs = their_config(stored.settings)
    family = theirs.model_type
    if family not in CLASSES:
        raise InexpressibleError(f"{stored.name} is a {family} model, which model.py does not implement")
    settings = theirs.to_dict()
    supported: dict[str, list[Any]] = {
        "add_cross_attention": [False],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "activation_function": list(OUR_ACTIVATIONS),
        "hidden_act": ["silu", "relu"],
        "use_sliding_window": [False, family != "qwen2"],  # with its biases, we could not export a stock class again
        "partial_rotary_factor": [1],
        "mlp_bias": [False, bool(settings.get("attention_bias"))],
        "decoder_sparse_step": [1],
        "mlp_only_layers": [[]],
    }
    for key, value in (settings | (settings.get("rope_parameters") or {})).items():
        if key in supported and value is not None and value not in supported[key]:
            raise InexpressibleError(f"{stored.name} has {key}={value!r:.60}, which model.py does not implement")
    model = read_gpt2(theirs) if family == "gpt2" else read_llama(theirs)
    model.vocab_size, model.tie_embeddings = theirs.vocab_size, theirs.tie_word_embeddings
    suit_weights(model, family, stored)
    return model, family


def read_gpt2(theirs: Any) -> ModelConfig:
    return ModelConfig(
        n_layers=theirs.n_layer,
        d_model=theirs.n_embd,
        n_heads=theirs.n_head,
        d_mlp=theirs.n_inner,
        max_positions=theirs.n_positions,
        positions="learned",
        norm="layernorm",
        norm_eps=theirs.layer_norm_epsilon,
        activation=OUR_ACTIVATIONS[theirs.activation_function],
        qk_norm=False,
        bias=True,
    )


def read_llama(theirs: Any) -> ModelConfig:
    """And its descendants."""
    family = theirs.model_type
    has_bias = family == "llama" and theirs.mlp_bias
    model = ModelConfig(
        n_layers=theirs.num_hidden_layers,
        d_model=theirs.hidden_size,
        n_heads=theirs.num_attention_heads,
        n_kv_heads=theirs.num_key_value_heads,
        head_dim=getattr(theirs, "head_dim", None),
        d_mlp=theirs.intermediate_size,
        max_positions=theirs.max_position_embeddings,
        positions="rotary",
        norm="rmsnorm",
        norm_eps=theirs.rms_norm_eps,
        activation="relu2" if theirs.hidden_act == "relu" else "swiglu",
        qk_norm=family.startswith("qwen3"),
        bias=has_bias,
        qkv_bias=family == "qwen2" or (getattr(theirs, "attention_bias", False) and not has_bias),
    )
    read_rope(model, theirs)
    read_windows(model, theirs)
    if family == "qwen3_moe":
        model.experts, model.experts_per_token = theirs.num_experts, theirs.num_experts_per_tok
        model.d_mlp = theirs.moe_intermediate_size * model.experts_per_token
        if theirs.norm_topk_prob and model.experts_per_token == 1:
            raise InexpressibleError("model.py does not normalise the weight of a single expert")
        model.args = {} if theirs.norm_topk_prob or model.experts_per_token == 1 else {"normalize": False}
    return model


def read_windows(model: ModelConfig, theirs: Any) -> None:
    if theirs.model_type == "llama" or not theirs.sliding_window:
        return
    has_types = theirs.model_type in ("ministral", "qwen3")  # the others slide in every layer
    pattern = "".join("S" if kind == "sliding_attention" else "L" for kind in theirs.layer_types) if has_types else "S"
    if "S" in pattern:
        model.window, model.window_pattern = theirs.sliding_window, pattern if "L" in pattern else None


def read_rope(model: ModelConfig, theirs: Any) -> None:
    theirs.standardize_rope_params()  # as its layers do: only now is a top-level original window taken in
    rope = theirs.rope_parameters
    model.rope_theta = float(rope["rope_theta"])
    if (kind := rope["rope_type"]) == "default":
        return
    keys = ["rope_type", "factor", *sorted(SCALING_KEYS.get(kind, ()))]
    model.rope_scaling = {key: rope[key] for key in keys if rope.get(key) is not None}
    if kind == "yarn":
        model.rope_scaling.setdefault("factor", model.context / rope[TRAINED_WINDOW])
    try:
        rotary_frequencies(model, torch.device("cpu"))
    except UserError as error:
        raise InexpressibleError(*error.args) from None


def suit_weights(model: ModelConfig, family: str, stored: Stored) -> None:
    """Three things that config.json does not settle."""

    def equal(first: str, second: str) -> bool:
        return torch.equal(stored.tensors[first](), stored.tensors[second]())

    embedding = their_name("embedding.weight", family)
    if model.tie_embeddings and {"lm_head.weight", embedding} <= stored.tensors.keys():
        model.tie_embeddings = equal("lm_head.weight", embedding)  # as in Transformers, a stored head counts
    if family != "gpt2" and model.activation == "relu2":
        ups = [key for key in stored.tensors if key.endswith("up_proj.weight")]
        if not ups or not all(equal(up, up.replace("up_proj", "gate_proj")) for up in ups):
            raise InexpressibleError(f"{stored.name} has hidden_act='relu' with a gate of its own")
    if model.qkv_bias and family != "qwen2":
        if any(read().any() for key, read in stored.tensors.items() if key.endswith("o_proj.bias")):
            raise InexpressibleError(f"{stored.name} has attention_bias without mlp_bias")


def read_weight(stored: Stored, family: str, config: ModelConfig) -> Callable[[str], Tensor]:
    """A function from one of our parameter names to its value. Nothing is fetched until it is called."""

    def tensor(theirs: str) -> Tensor:
        if theirs not in stored.tensors:
            raise UserError(f"{stored.name} has no tensor {theirs}. Is it a causal language model?")
        return stored.tensors[theirs]()

    def stack(theirs: str) -> Tensor:
        """Files hold experts one by one, or else as Transformers does in memory."""
        if theirs.format(0) in stored.tensors:
            return torch.stack([tensor(theirs.format(expert)) for expert in range(config.experts or 0)])
        experts, _, part = theirs.removesuffix(".weight").partition(".{}.")
        if part == "down_proj":
            return tensor(f"{experts}.down_proj")
        return tensor(f"{experts}.gate_up_proj").chunk(2, dim=1)[part == "up_proj"]

    def read(ours: str) -> Tensor:
        theirs = their_name(ours, family)
        value = stack(theirs) if "{}" in theirs else tensor(theirs)
        if family == "gpt2" and ".c_" in theirs:  # GPT-2 stores these transposed
            value = value.t().chunk(3)[THIRDS.index(ours.split(".")[-2])] if "c_attn" in theirs else value.t()
        return value

    return read
