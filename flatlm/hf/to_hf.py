"""Our model as a stock class of Transformers: which one, its settings and its weights."""

import re
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.hf.from_hf import CLASSES, GPT2_ACTIVATIONS, THIRDS, InexpressibleError, their_name
from flatlm.hf.hf_folder import their_config
from flatlm.hf.wrapper import has_plain_head
from flatlm.layers.rope_scaling import SCALING_KEYS, TRAINED_WINDOW, scaling_kind
from flatlm.models.building import outline, training_only
from flatlm.posttrain.lora import Adapters
from model import Transformer, sinusoids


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
    """Return the stock family that has this model's switches. If none has, the error names those in the way.

    Whether the model's code computes what that family does is another question, which only its logits answer.
    """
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


def with_embedding_scale(weights: dict[str, Tensor], c: ModelConfig) -> dict[str, Tensor]:
    """Multiply the scale into the embedding, since no stock class has one. That unties the head."""
    if not c.scale_embeddings or (embedding := weights.get("embedding.weight")) is None:
        return weights
    return {"head.weight": embedding} | weights | {"embedding.weight": embedding * c.embedding_scale}


def export_weights(weights: dict[str, Tensor], c: ModelConfig, family: str) -> dict[str, Tensor]:
    weights = {name: folded(name, value, c) for name, value in with_embedding_scale(weights, c).items()}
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
        if "c_attn" in names[name] and not c.transformers:  # three adapters become one, of the sum of their ranks
            absent = down[:0], up[:, :0]
            parts = (adapters.get(re.sub("|".join(THIRDS), third, name), absent) for third in THIRDS)
            downs, ups = zip(*parts, strict=True)
            down, up = torch.cat(downs), torch.block_diag(*ups)
        theirs[names[name]] = down, folded(name, up, c)
        if c.activation == "relu2" and not c.transformers:  # its up projection is also the gate
            theirs[names[name].replace("up_proj", "gate_proj")] = theirs[names[name]]
    return theirs


def import_adapters(theirs: Adapters, c: ModelConfig) -> Adapters:
    """Return a stock class's adapters under our names."""
    ours: Adapters = {}
    for name, their in their_names(c).items() if theirs else []:
        if their in theirs:
            down, up = theirs[their]
            is_third = "c_attn" in their and not c.transformers
            ours[name] = down, up.chunk(3)[THIRDS.index(name.split(".")[-2])] if is_third else up
    return ours
