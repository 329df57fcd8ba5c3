"""Converts configs, weights and adapters between model.py and the equivalent stock classes of Transformers.

A stock class is one that comes with Transformers, such as LlamaForCausalLM or GPT2LMHeadModel.
"""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common.errors import UserError
from flatlm.hf.hf_folder import Stored, their_config
from flatlm.hf.wrapper import has_plain_head, to_model_config
from flatlm.layers.rope_scaling import SCALING_KEYS, TRAINED_WINDOW, scaling_kind
from flatlm.models.building import outline, training_only
from flatlm.posttrain.lora import Adapters
from model import Transformer, rotary_frequencies, sinusoids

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
NAMES = {  # Our modules, with their names in Llama's family and in GPT-2.
    "embedding": ("model.embed_tokens", "transformer.wte"),
    "position_embedding": (None, "transformer.wpe"),
    "norm": ("model.norm", "transformer.ln_f"),
    "head": ("lm_head", "lm_head"),
    "attention_norm": ("input_layernorm", "ln_1"),
    "attention.query": ("self_attn.q_proj", "attn.c_attn"),
    "attention.key": ("self_attn.k_proj", "attn.c_attn"),
    "attention.value": ("self_attn.v_proj", "attn.c_attn"),
    "attention.out": ("self_attn.o_proj", "attn.c_proj"),
    "attention.query_norm": ("self_attn.q_norm", None),
    "attention.key_norm": ("self_attn.k_norm", None),
    "mlp_norm": ("post_attention_layernorm", "ln_2"),
    "mlp.gate": ("mlp.gate_proj", None),
    "mlp.up": ("mlp.up_proj", "mlp.c_fc"),
    "mlp.down": ("mlp.down_proj", "mlp.c_proj"),
}
THIRDS = ["query", "key", "value"]  # These are the three parts of GPT-2's fused c_attn.


def their_name(name: str, family: str) -> str:
    """Return a stock class's name for one of our parameters. In a stack of experts, {} stands for each one's number."""
    layers = "transformer.h" if family == "gpt2" else "model.layers"
    module, _, leaf = name.rpartition(".")
    index, _, part = module.removeprefix("blocks.").partition(".") if module.startswith("blocks.") else ("", "", module)
    if family == "qwen3_moe" and part == "mlp" and leaf in ("router", "gate", "up", "down"):
        return f"{layers}.{index}.mlp.{'gate' if leaf == 'router' else f'experts.{{}}.{leaf}_proj'}.weight"
    if part not in NAMES or not (theirs := NAMES[part][family == "gpt2"]) or leaf not in ("weight", "bias"):
        raise UserError(f"no stock Transformers class has a place for the parameter {name}")
    return f"{layers}.{index}.{theirs}.{leaf}" if index else f"{theirs}.{leaf}"


def third_of(fused: Tensor, name: str) -> Tensor:
    """Return the rows of GPT-2's c_attn that belong to our query, key or value of this name."""
    return fused.chunk(3)[THIRDS.index(name.split(".")[-2])]


# From Transformers


def read_config(stored: Stored) -> ModelConfig | None:
    """Return the config under which model.py computes this model, or None if there is none.

    Transformers reads the file, so its defaults and older spellings hold.
    """
    theirs = their_config(stored.settings)
    family, settings = theirs.model_type, theirs.to_dict()
    settings |= settings.get("rope_parameters") or {}
    supported: dict[str, list[Any]] = {
        "add_cross_attention": [False],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "activation_function": list(OUR_ACTIVATIONS),
        "hidden_act": ["silu", "relu"],
        # A Qwen2 with a sliding window could not be exported as a stock class again, because of its biases.
        "use_sliding_window": [False, family != "qwen2"],
        "partial_rotary_factor": [1],
        "mlp_bias": [False, bool(settings.get("attention_bias"))],
        "decoder_sparse_step": [1],
        "mlp_only_layers": [[]],
        "norm_topk_prob": [False, settings.get("num_experts_per_tok") != 1],
    }
    if family not in CLASSES or any(settings.get(key) not in [None, *values] for key, values in supported.items()):
        return None
    model = dataclasses.replace(
        to_model_config(stored.settings), transformers=None, tie_embeddings=theirs.tie_word_embeddings
    )
    model.qk_norm = family.startswith("qwen3")
    if family == "gpt2":
        model.positions, model.norm, model.norm_eps = "learned", "layernorm", theirs.layer_norm_epsilon
        model.d_mlp, model.activation, model.bias = theirs.n_inner, OUR_ACTIVATIONS[theirs.activation_function], True
        return model
    model.positions, model.norm, model.norm_eps = "rotary", "rmsnorm", theirs.rms_norm_eps
    model.activation = "relu2" if theirs.hidden_act == "relu" else "swiglu"
    model.bias = family == "llama" and theirs.mlp_bias
    model.qkv_bias = family == "qwen2" or (getattr(theirs, "attention_bias", False) and not model.bias)
    if family != "llama" and theirs.sliding_window:
        kinds = theirs.layer_types if family in ("ministral", "qwen3") else ["sliding_attention"]  # in every layer
        if "S" in (pattern := "".join("S" if kind == "sliding_attention" else "L" for kind in kinds)):
            model.window, model.window_pattern = theirs.sliding_window, pattern if "L" in pattern else None
    if family == "qwen3_moe":
        model.experts, model.experts_per_token = theirs.num_experts, theirs.num_experts_per_tok
        model.d_mlp = theirs.moe_intermediate_size * model.experts_per_token
        model.args = {} if theirs.norm_topk_prob or model.experts_per_token == 1 else {"normalize": False}
    return model if read_rope(model, theirs) and has_our_weights(model, family, stored) else None


def read_rope(model: ModelConfig, theirs: Any) -> bool:
    """Fill in the RoPE settings, and tell whether model.py implements them."""
    theirs.standardize_rope_params()  # This also reads a top-level original_max_position_embeddings.
    rope = theirs.rope_parameters
    model.rope_theta = float(rope["rope_theta"])
    if (kind := rope["rope_type"]) != "default":
        keys = ["rope_type", "factor", *sorted(SCALING_KEYS.get(kind, ()))]
        model.rope_scaling = {key: rope[key] for key in keys if rope.get(key) is not None}
        if kind == "yarn":
            model.rope_scaling.setdefault("factor", model.context / rope[TRAINED_WINDOW])
    try:
        rotary_frequencies(model, torch.device("cpu"))
    except UserError:
        return False
    return True


def has_our_weights(model: ModelConfig, family: str, stored: Stored) -> bool:
    """A ReLU gate is our ReLU squared only if it equals the up projection, and qkv_bias has no bias on the output."""
    if model.activation == "relu2":
        ups = [key for key in stored.tensors if key.endswith("up_proj.weight")]
        if not ups or not all(stored.read(up).equal(stored.read(up.replace("up_proj", "gate_proj"))) for up in ups):
            return False
    may_have_bias = model.qkv_bias and family != "qwen2"
    return not (may_have_bias and any(stored.read(key).any() for key in stored.tensors if key.endswith("o_proj.bias")))


def read_weight(stored: Stored, config: ModelConfig, name: str) -> Tensor:
    """Fetch the value of one of our parameters."""
    theirs = their_name(name, stored.settings["model_type"])
    if ".c_" in theirs:  # GPT-2 stores these transposed.
        return third_of(stored.read(theirs).t(), name) if "c_attn" in theirs else stored.read(theirs).t()
    if "{}" not in theirs:
        return stored.read(theirs)
    if theirs.format(0) in stored.tensors:  # Files hold experts one by one, or else as Transformers does in memory.
        return torch.stack([stored.read(theirs.format(expert)) for expert in range(config.experts or 0)])
    experts, _, part = theirs.removesuffix(".weight").partition(".{}.")
    if part == "down_proj":
        return stored.read(f"{experts}.down_proj")
    return stored.read(f"{experts}.gate_up_proj").chunk(2, dim=1)[part == "up_proj"]


# To Transformers


def class_name(c: ModelConfig) -> str:
    """Return the name of the stock class that has a place for each of this model's weights."""
    if c.transformers:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        return MODEL_FOR_CAUSAL_LM_MAPPING[type(their_config(c.transformers))].__name__
    return CLASSES[export_family(c)]


def classifier_name(c: ModelConfig) -> str | None:
    """Return the name of the sequence classifier that scores as one row of this model's head does, if there is one."""
    if not c.transformers:
        return re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", class_name(c))
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS

    config = their_config(c.transformers)
    if type(config) not in CLASSIFIERS or not has_plain_head(c):
        return None
    with torch.device("meta"):
        classifier = CLASSIFIERS[type(config)](config)
    score = getattr(classifier, "score", None)
    return type(classifier).__name__ if isinstance(score, torch.nn.Linear) and score.bias is None else None


def why_no_stock_class(c: ModelConfig) -> str | None:
    try:
        for name in [] if c.transformers else inference_weights(outline(c)):
            their_name(name, export_family(c))
    except UserError as error:
        return str(error)
    return None


def inference_weights(model: Transformer) -> dict[str, Tensor]:
    left_out = training_only(model)
    return {name: value for name, value in model.state_dict().items() if name not in left_out}


def export_family(c: ModelConfig) -> str:
    """Return the stock family that has this model's switches. If none has, the error names those in the way.

    Whether the model's code computes what that family does is another question, which only its logits answer.
    """
    has_window, has_both = any(c.windows), len(set(c.windows)) > 1
    if c.positions == "rotary":
        # Qwen2 is never chosen, because AutoTokenizer would then replace our tokenizer.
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
    if found := [f"model.{key}={getattr(c, key)}" for key, is_in_the_way in obstacles.items() if is_in_the_way]:
        raise UserError(f"no stock Transformers class has {' and '.join(found)} with model.positions={c.positions}")
    return family


def export_config(c: ModelConfig) -> dict[str, Any]:
    family = export_family(c)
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
    """Return the RoPE scaling with our defaults written out, and without the keys that we ignore."""
    if not (scaling := c.rope_scaling):
        return None
    kind = scaling_kind(scaling)
    defaults = {"factor": 1.0, TRAINED_WINDOW: c.context, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    keys = {"factor", *SCALING_KEYS.get(kind, ())}
    values = {key: value for key, value in (defaults | scaling).items() if key in keys}
    return {"rope_type": "linear" if kind == "default" else kind} | values


def folded(name: str, value: Tensor, c: ModelConfig) -> Tensor:
    """Multiply in the muP multiplier that follows a weight, since no stock class has one."""
    if name.startswith("norm.") and c.width_ratio != 1:
        return value / c.width_ratio
    if re.fullmatch(r"blocks\.\d+\.(attention\.out|mlp\.down)(\.weight|\.bias)?", name) and c.depth_ratio != 1:
        return value / c.depth_ratio
    return value


def with_embedding_scale(weights: dict[str, Tensor], c: ModelConfig) -> dict[str, Tensor]:
    """Multiply the scale into the embedding, since no stock class has one. That unties the head."""
    if not c.scale_embeddings or (embedding := weights.get("embedding.weight")) is None:
        return weights
    return {"head.weight": embedding} | weights | {"embedding.weight": embedding * c.embedding_scale}


def export_weights(model: Transformer) -> dict[str, Tensor]:
    c, family = model.config, export_family(model.config)
    weights = {name: folded(name, t, c) for name, t in with_embedding_scale(inference_weights(model), c).items()}
    if c.positions == "sinusoidal":
        weights["position_embedding.weight"] = sinusoids(torch.arange(c.context), c.d_model)
    for name, value in list(weights.items()):
        if family == "gpt2":  # GPT-2 has biases throughout, so zeros stand in for those that we lack.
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


def their_names(c: ModelConfig) -> dict[str, str]:
    """Return Transformers' name for each of the model's matrices, by our name."""
    model: Any = outline(c)
    if c.transformers:
        theirs = {p: name for name, p in model.body.named_parameters()}
        return {name: theirs[p] for name, p in model.named_parameters() if p.ndim == 2}
    family = "gpt2" if c.positions != "rotary" else "qwen3_moe" if c.experts else "llama"
    return {name: their_name(name, family) for name, p in inference_weights(model).items() if p.ndim == 2}


def export_adapters(adapters: Adapters, c: ModelConfig) -> Adapters:
    """Return the adapters of the weights that `export_weights` gives."""
    names = their_names(c)
    theirs: Adapters = {}
    for name in adapters.keys() & names.keys():
        down, up = adapters[name]
        if "c_attn" in names[name] and not c.transformers:  # Three adapters become one, and their ranks add up.
            absent = down[:0], up[:, :0]
            parts = (adapters.get(re.sub("|".join(THIRDS), third, name), absent) for third in THIRDS)
            downs, ups = zip(*parts, strict=True)
            down, up = torch.cat(downs), torch.block_diag(*ups)
        theirs[names[name]] = down, folded(name, up, c)
        if c.activation == "relu2" and not c.transformers:  # The up projection is also the gate.
            theirs[names[name].replace("up_proj", "gate_proj")] = theirs[names[name]]
    return theirs


def import_adapters(theirs: Adapters, c: ModelConfig) -> Adapters:
    """Return a stock class's adapters under our names."""
    ours: Adapters = {}
    for name, their in their_names(c).items() if theirs else []:
        if their in theirs:
            down, up = theirs[their]
            ours[name] = down, third_of(up, name) if "c_attn" in their and not c.transformers else up
    return ours
