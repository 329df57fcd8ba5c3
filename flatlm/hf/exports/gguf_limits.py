"""Which models and tokenizers a GGUF file can hold. What llama.cpp would compute differently is refused."""

import json
from typing import Any

from config import ModelConfig
from flatlm.common.errors import UserError
from flatlm.hf import to_hf
from flatlm.layers.rope_scaling import scaling_kind
from flatlm.tokenizer import Tokenizer, byte_tokenizer

# For each stock class and activation, the architecture in llama.cpp. The activation is no setting there.
ARCHITECTURES = {
    ("gpt2", "gelu_tanh"): "gpt2",
    ("llama", "swiglu"): "llama",
    ("llama", "relu2"): "arcee",
    ("qwen3", "swiglu"): "qwen3",
    ("qwen3", "relu2"): "apertus",  # whose activation, xIELU, has ReLU squared as a special case
    ("qwen3_moe", "swiglu"): "qwen3moe",
}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS, LLAMA_WORDS = (WORDS.replace("DIGITS", digits) for digits in (r"\p{N}", r"\p{N}{1,3}"))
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
        raise UserError(
            "--gguf covers model.py, not model.transformers. Export a folder, and use llama.cpp's converter"
        )
    found = ARCHITECTURES.get((to_hf.export_family(c), c.activation), "")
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
        raise UserError(f"in llama.cpp this would be another model, because of {' and '.join(named)}")
    return found


def spelled_in_bytes(tokenizer: Tokenizer) -> tuple[dict[int, str], list[str], str]:
    """The tokens as byte-level BPE, its merges, and the name of its pre-tokenizer."""
    settings = json.loads(tokenizer.backend.to_str())
    tokens = {i: token for token, i in tokenizer.backend.get_vocab(with_added_tokens=False).items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in settings["model"].get("merges", [])]
    if tokenizer.kind == "char":
        symbol: Any = byte_tokenizer().backend.id_to_token
        tokens = {i: "".join(map(symbol, character.encode())) for i, character in tokens.items()}
        merges = sorted({f"{token[:end]} {token[end]}" for token in tokens.values() for end in range(1, len(token))})
    if tokenizer.kind != "pretrained":
        return tokens, merges or ["\u2603 \u2603"], "gpt-2"  # llama.cpp needs a merge. No bytes are spelled so
    splitter = settings["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = tuple(step.get("pattern", {}).get("Regex") or step.get("type") for step in steps)
    name = PRE_TOKENIZERS.get((kinds, settings["model"].get("ignore_merges", False)))
    normalizer = (settings["normalizer"] or {}).get("type", "NFC")
    if not name or normalizer != "NFC" or any(step.get("add_prefix_space") for step in steps):
        raise UserError("--gguf does not cover this data.tokenizer. Export a folder, and use llama.cpp's converter")
    return tokens, merges, name


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Choose the stop tokens for a file's three places. llama.cpp also stops at some that it knows by their text."""
    if tokenizer.eos is None:
        raise UserError("llama.cpp needs an end token, which data.tokenizer=char lacks after training on one document")
    others = {i: str(tokenizer.backend.id_to_token(i)) for i in sorted(tokenizer.stop_ids) if i != tokenizer.eos}
    unknown = [i for i, token in others.items() if token not in KNOWN_STOPS]
    if len(unknown) > 2:
        raise UserError(
            f"llama.cpp would not stop at {', '.join(others[i] for i in unknown[2:])}, since a GGUF file holds three "
            "stop tokens. Export a folder, shorten eos_token_id in its generation_config.json, and export that"
        )
    return list(dict.fromkeys([tokenizer.eos, *unknown, *others]))[:3]
