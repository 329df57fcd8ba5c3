"""Writes a model as a Transformers folder, and checks it by opening it in Transformers."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flatlm.common.errors import RunError
from flatlm.common.files import write_text
from flatlm.hf import to_hf
from flatlm.hf.exports.fork_export import write_code
from flatlm.hf.hf_folder import EXTRAS, open_stored, their_config
from flatlm.hf.wrapper import Foreign
from flatlm.models.checkpoint import SCORE_ROW, save_tensors
from flatlm.posttrain.chat.messages import split_tools, with_tools
from flatlm.posttrain.chat.template import ARGUMENTS, NAME, REPLY, adapt, calling, portable, try_render
from flatlm.tokenizer import Tokenizer
from model import Transformer
from pretrained import DTYPES, Pretrained

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}  # of the largest logit; the half types round the weights
PROBE = "The quick  brown fox,\n\tjumps over 1,234 dogs' naïve Ёжик 你好 🙂 ."
LONG_PROBE_TOKENS, LONG_PROBE_FLOPS = 4096, 1e12  # the most that the second, long sequence may have and cost


class LogitsDifferError(RunError):
    """The export is another model than the original."""


def as_exported(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer = tokenizer.with_tokens([])
    if tokenizer.eos is not None and tokenizer.kind != "pretrained":  # another's pads as it did, or not at all
        tokenizer.special.setdefault("pad_token", tokenizer.special["eos_token"])
    tokenizer.chat_template = tokenizer.chat_template and portable(tokenizer.chat_template)
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """With generation_config.json, which has its stop tokens. Returns the ids that config.json also names."""
    tokenizer = as_exported(tokenizer)
    tokenizer.save(folder, for_export=True)
    ids = {
        f"{role}_id": tokenizer.backend.token_to_id(tokenizer.special[role]) if role in tokenizer.special else None
        for role in ("bos_token", "eos_token", "pad_token")
    }
    generation = tokenizer.sampling | ids | {"eos_token_id": sorted(tokenizer.stop_ids) or None}
    if vocab_size > tokenizer.size:
        generation["suppress_tokens"] = list(range(tokenizer.size, vocab_size))
    write_text(folder / "generation_config.json", json.dumps(generation, indent=2))
    return ids


def save_pretrained(folder: Path, body: Any, dtype: str) -> None:
    body.to(DTYPES[dtype]).save_pretrained(folder)
    for file in folder.glob("*.safetensors"):
        file.chmod((folder / "config.json").stat().st_mode)  # as the umask has it


def write_weights(folder: Path, model: Transformer, dtype: str, as_fork: bool) -> dict[str, Any]:
    """Returns their config.json."""
    if isinstance(model, Foreign):
        save_pretrained(folder, copy.deepcopy(model.body), dtype)
        return json.loads((folder / "config.json").read_bytes())
    if as_fork:
        weights = {f"model.{name}": value.clone() for name, value in to_hf.inference_weights(model).items()}
        settings = write_code(folder, model.config)
    else:
        family = to_hf.export_family(model.config)
        weights = to_hf.export_weights(to_hf.inference_weights(model), model.config, family)
        settings = to_hf.export_config(model.config, family)
    weights = {name: t.to(DTYPES[dtype]) if t.is_floating_point() else t for name, t in weights.items()}
    save_tensors(weights, folder / "model.safetensors", {"format": "pt"})
    return settings


def write_folder(folder: Path, pretrained: Pretrained, model: Transformer, dtype: str, as_fork: bool = False) -> None:
    import transformers

    settings = write_weights(folder, model, dtype, as_fork)
    settings |= {"dtype": str(DTYPES[dtype]).removeprefix("torch."), "transformers_version": transformers.__version__}
    ids = write_tokenizer(folder, pretrained.tokenizer, model.config.vocab_size or 0)
    write_text(folder / "config.json", json.dumps(ids | settings, indent=2))


def write_extras(folder: Path, pretrained: Pretrained, tensors: dict[str, Tensor], as_fork: bool = False) -> None:
    """Write the `tensors` that only further training needs, with the adapters that the weights have merged in."""
    adapters = pretrained.adapters()
    for name, adapter in (adapters if as_fork else to_hf.export_adapters(adapters, pretrained.config)).items():
        for letter, matrix in zip("AB", adapter, strict=True):
            tensors[f"{name.removesuffix('.weight')}.lora_{letter}.default.weight"] = matrix
    if tensors:
        (folder / EXTRAS).parent.mkdir()
        save_tensors({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / EXTRAS)


def renders_alike(ours: Tokenizer, theirs: Any, text: str) -> bool:
    """On a plain chat and on one with tools and reasoning, as far as the template takes them."""
    question = {"role": "user", "content": text}
    tool = {"name": NAME, "description": text, "parameters": {"type": "object", "properties": {}}}
    steps = [question, calling(ARGUMENTS), {"role": "tool", "content": text}, REPLY | {"reasoning_content": text}]
    for chat in ([question, REPLY], adapt(ours, with_tools(steps, [tool]))):
        messages, tools = split_tools(chat)
        if any(message["content"] is None for message in messages):  # Transformers would delete the key
            continue
        expected = try_render(ours, chat)
        if expected and theirs.apply_chat_template(messages, tools=tools, tokenize=False) != expected:
            return False
    return True


def probe_text(tokenizer: Tokenizer) -> str:
    known = [c for c in PROBE if tokenizer.kind != "char" or tokenizer.backend.token_to_id(c) is not None]
    return "".join(known) or tokenizer.decode([0])


def probe_ids(tokenizer: Tokenizer, model: Transformer) -> Tensor:
    newest = min(tokenizer.size, model.config.vocab_size or 0) - 1
    text = tokenizer.bos + tokenizer.encode(probe_text(tokenizer))
    ids = text + ([] if tokenizer.eos is None else [tokenizer.eos]) + text
    return torch.tensor([[*ids[: model.config.context - 1], newest]]).clamp(max=newest)


def long_probe_ids(pretrained: Pretrained, model: Transformer) -> Tensor:
    """Draw a sequence as long as those of training, if that is cheap. An edit such as a window shows only on those."""
    trained = pretrained.saved.config.data.row_length if pretrained.saved else model.config.context
    affordable = int(LONG_PROBE_FLOPS / sum(p.numel() for p in model.parameters()))
    length = max(1, min(trained, affordable, LONG_PROBE_TOKENS))
    return torch.randint(model.config.vocab_size or 1, (1, length), generator=torch.Generator().manual_seed(0))


def compare(found: Tensor, expected: Tensor, dtype: str) -> float:
    """The largest difference, relative to the largest logit."""
    difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-9))
    if not difference <= TOLERANCES[dtype]:
        raise LogitsDifferError(
            f"Transformers' logits differ from ours by {difference:.1e} of their scale, so nothing was written"
        )
    return difference


@torch.no_grad()
def why_not_stock(pretrained: Pretrained, model: Transformer) -> str:
    """Say why no stock class computes this model, or return nothing if one does.

    The logits decide, so it does not matter whether the code is model.py's, an edit of it or a custom layer. They are
    compared in fp32, since a half type's rounding would hide a small edit. The class is given our tensors, and no file.
    """
    import transformers

    if reason := to_hf.why_no_stock_class(model.config):
        return reason
    if pretrained.stored or model.config.transformers:  # no code of ours has trained these weights
        return ""
    transformers.logging.disable_progress_bar()
    family = to_hf.export_family(model.config)
    config = their_config(to_hf.export_config(model.config, family))
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    reason = f"model.py or a custom layer does not compute what {kind.__name__} does"
    try:
        weights = to_hf.export_weights(to_hf.inference_weights(model), model.config, family)
        options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
        stock, found = kind.from_pretrained(None, state_dict=weights, **options)
    except (KeyError, RuntimeError):  # a weight is absent, or has another shape
        return reason
    if found["missing_keys"] or found["unexpected_keys"]:
        return reason
    short, long = probe_ids(pretrained.tokenizer, model), long_probe_ids(pretrained, model)
    try:
        compare(stock(short).logits, model(short), "fp32")
        compare(stock(long, logits_to_keep=1, use_cache=False).logits, model(long)[:, -1:], "fp32")
    except LogitsDifferError:
        return reason
    return ""


@torch.no_grad()
def verify(folder: Path, pretrained: Pretrained, model: Transformer, dtype: str, as_fork: bool = False) -> float:
    """Opens the export in Transformers, and returns how far its logits are from the original's.

    The original of a Transformers model is that model as Transformers loads it, not our reading of it.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    ours, theirs = as_exported(pretrained.tokenizer), AutoTokenizer.from_pretrained(folder, trust_remote_code=as_fork)
    text = probe_text(ours)
    ids = ours.bos + ours.encode(text)
    if theirs(text).input_ids[: len(ids)] != ids or theirs.decode(ids) != ours.decode(ids, special=True):
        raise RunError("Transformers tokenizes differently with the exported files, so nothing was written")
    if ours.chat_template and not renders_alike(ours, theirs, text):
        raise RunError("Transformers renders the exported chat template differently, so nothing was written")
    batch = probe_ids(ours, model)
    expected = pretrained.stored.load()(batch).logits if pretrained.stored else model(batch)
    if as_fork:  # whose code is what we have just run ourselves
        exported = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=True)
        return compare(exported(batch).logits, expected, dtype)
    stored = open_stored(str(folder))
    outputs = SCORE_ROW if stored.is_classifier else slice(None)  # a classifier's adapters hold only that row
    return compare(stored.load()(batch).logits[..., outputs], expected[..., outputs], dtype)
