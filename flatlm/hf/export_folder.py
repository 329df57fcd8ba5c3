"""Writes a model for Transformers or PEFT, and verifies the files by running them there.

A model is written as a stock class, as a classifier, as adapters, or as a fork: with a modelling file that runs flatlm.
Transformers is imported only where it is used, because a run's plan imports this file too.
"""

import copy
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Config, ModelConfig
from config_io import flatten, schema
from flatlm.common import hub, named
from flatlm.common.errors import RunError, UserError
from flatlm.common.files import ROOT, write_text
from flatlm.common.hardware import DTYPES
from flatlm.hf import stock
from flatlm.hf.hf_folder import EXTRAS, Adapted, Stored, open_stored, their_config
from flatlm.models.building import STANDARD, stored_shapes
from flatlm.models.checkpoint import NOTES, SCORE_ROW, save_tensors
from flatlm.models.probe import probe_logits
from flatlm.models.sampling import decodes_exactly
from flatlm.posttrain.chat.messages import split_tools, with_tools
from flatlm.posttrain.chat.template import ARGUMENTS, NAME, QUESTION, REPLY, adapt, calling, portable, try_render
from flatlm.posttrain.lora import four_bit_weights, in_four_bits, stored_adapters
from flatlm.tokenizer import Tokenizer
from model import Transformer
from pretrained import Pretrained

# Relative to the largest logit. The tolerances of fp16 and bf16 allow for the rounding of the weights.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
PROBE = "The quick  brown fox,\n\tjumps over 1,234 dogs' naïve Ёжик 你好 🙂 ."
LONG_PROBE_TOKENS, LONG_PROBE_FLOPS = 4096, 1e12  # These limit the length and the cost of the long test sequence.
BEAMS = 4
IMPORT = re.compile(r"^(\s*)(?:from \.?(\w+) import|(?:from \. )?import (\w+)(?: as (\w+))?\b(?![.,]))", re.MULTILINE)
MODELLING = '''"""This model runs on flatlm, which must be installed."""

from flatlm.hf import fork
{imports}

class FlatlmConfig(fork.Config):
    model_type = "flatlm"


class FlatlmForCausalLM(fork.CausalLM):
    config_class = FlatlmConfig
'''


def as_exported(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer = tokenizer.with_tokens([])  # a copy
    # A pretrained tokenizer keeps its own pad token, or none.
    if tokenizer.eos is not None and tokenizer.kind != "pretrained":
        tokenizer.special.setdefault("pad_token", tokenizer.special["eos_token"])
    tokenizer.chat_template = tokenizer.chat_template and portable(tokenizer.chat_template)
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """Write the tokenizer and generation_config.json, and return the token ids that config.json also names."""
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
        file.chmod((folder / "config.json").stat().st_mode)  # safetensors ignores the umask.


def write_folder(folder: Path, pretrained: Pretrained, model: Any, dtype: str, as_fork: bool = False) -> None:
    """Write a causal language model. A fork, which no stock class computes, gets a modelling file."""
    import transformers

    if model.config.transformers:
        save_pretrained(folder, copy.deepcopy(model.body), dtype)
        settings = json.loads((folder / "config.json").read_bytes())
    else:
        settings = write_code(folder, model.config) if as_fork else stock.export_config(model.config)
        weights = stock.inference_weights(model) if as_fork else stock.export_weights(model)
        weights = {f"model.{name}": value.clone() for name, value in weights.items()} if as_fork else weights
        write_weights(folder / "model.safetensors", weights, dtype)
    settings |= {"dtype": str(DTYPES[dtype]).removeprefix("torch."), "transformers_version": transformers.__version__}
    ids = write_tokenizer(folder, pretrained.tokenizer, model.config.vocab_size or 0)
    write_text(folder / "config.json", json.dumps(ids | settings, indent=2))


def write_weights(path: Path, weights: dict[str, Tensor], dtype: str) -> None:
    weights = {name: t.to(DTYPES[dtype]) if t.is_floating_point() else t for name, t in weights.items()}
    save_tensors(weights, path, {"format": "pt"})


def write_extras(folder: Path, pretrained: Pretrained, tensors: dict[str, Tensor], as_fork: bool = False) -> None:
    """Write the `tensors` that only further training needs, with the adapters that the weights have merged in."""
    adapters = pretrained.adapters()
    for name, adapter in (adapters if as_fork else stock.export_adapters(adapters, pretrained.config)).items():
        for letter, matrix in zip("AB", adapter, strict=True):
            tensors[f"{name.removesuffix('.weight')}.lora_{letter}.default.weight"] = matrix
    if tensors:
        (folder / EXTRAS).parent.mkdir()
        save_tensors({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / EXTRAS)


def copy_code(file: Path, folder: Path, copied: dict[str, Path]) -> None:
    """Copy a file and the files beside it that it imports, and make those imports relative, as Transformers needs."""
    if copied.setdefault(file.stem, file) != file or not file.stem.isidentifier():
        raise UserError(f"rename {file}: each file of an export needs a name of its own that Python can import")
    if (target := folder / file.name).exists():
        return
    target.touch()

    def relative(found: re.Match[str]) -> str:
        indent, source, module, alias = found.groups()
        beside = file.with_name(f"{source or module}.py")
        if not beside.exists() or (ROOT / beside.name).exists():  # model.py and the other top files come with flatlm.
            return found[0]
        copy_code(beside, folder, copied)
        return f"{indent}from .{source} import" if source else f"{indent}from . import {module} as {alias or module}"

    write_text(target, IMPORT.sub(relative, file.read_text(encoding="utf-8-sig")))


def write_code(folder: Path, config: ModelConfig) -> dict[str, Any]:
    """Write the modelling file and the files of custom layers, and return the settings for config.json."""
    settings = dataclasses.asdict(dataclasses.replace(config, init_from=None, activation_checkpointing=False))
    copied: dict[str, Path] = {"modeling_flatlm": folder}
    for slot in STANDARD:
        if file := named.file_of(getattr(config, slot)):
            copy_code(file, folder, copied)
            settings[slot] = f".{file.stem}:{getattr(config, slot).rpartition(':')[2]}"
    # Transformers finds the files that it must fetch by these lines.
    imports = "".join(f"from .{stem} import __name__ as _\n" for stem in list(copied)[1:])
    write_text(folder / "modeling_flatlm.py", MODELLING.format(imports=imports))
    return {
        "model_type": "flatlm",
        "architectures": ["FlatlmForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_flatlm.FlatlmConfig",
            "AutoModelForCausalLM": "modeling_flatlm.FlatlmForCausalLM",
        },
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layers,
        "max_position_embeddings": config.context,
        "tie_word_embeddings": False,  # a tied model has no head of its own here
        "use_cache": decodes_exactly(config, "padded"),  # a layer may see earlier tokens without attention
        "flatlm": settings,
        "probe_logits": probe_logits(config),
    }


@torch.no_grad()
def make_classifier(folder: Path, tokenizer: Tokenizer, dtype: str) -> Tensor | None:
    """Turn the language model in `folder` into a classifier. Return the head that it loses, unless that is tied."""
    import transformers

    body = Stored(str(folder)).load()
    config, head = body.config, body.get_output_embeddings().weight
    lost = None if head is body.get_input_embeddings().weight else head.to(DTYPES[dtype])
    # Transformers scores the last token that is not padding, so padding must not be what ends a chat.
    pad = tokenizer.backend.token_to_id(tokenizer.special.get("pad_token", ""))
    pad = None if pad in (tokenizer.eos, *tokenizer.encode(try_render(tokenizer, [QUESTION, REPLY]))[-2:]) else pad
    config.num_labels, config.get_text_config().pad_token_id = 1, pad
    with torch.device("meta"):
        classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    setattr(classifier, classifier.base_model_prefix, body.base_model)
    classifier.score.weight = torch.nn.Parameter(head[SCORE_ROW, None].clone())
    for file in [*folder.glob("model*.safetensors*"), folder / "generation_config.json"]:
        file.unlink()
    save_pretrained(folder, classifier, dtype)
    return lost


def write_adapter(folder: Path, pretrained: Pretrained, dtype: str) -> None:
    """Write peft's files. A base that the hub lacks goes into base/, since a path would mean nothing to others."""
    assert pretrained.saved and pretrained.base
    config, lora, base = pretrained.config, pretrained.saved.config.lora, pretrained.base
    names = stock.their_names(config)
    notes: dict[str, Any] = {"score_token_id": SCORE_ROW} if pretrained.is_reward_model else {}
    base_name, revision = hub.locate(base.name)
    is_as_on_hub = not (isinstance(base.stored, Adapted) or base.is_reward_model or base.adapters())
    if Path(base.name).is_dir() or not is_as_on_hub:
        base_name, revision = "base", None
        base = in_four_bits(base) if lora.quantize else base
        is_half = all(base.read(name).dtype == torch.bfloat16 for name in stored_shapes(base.config))
        (folder / base_name).mkdir()
        write_folder(folder / base_name, base, base.load(), "bf16" if is_half else "fp32")  # Nothing is rounded.
        write_extras(folder / base_name, base, {})
    elif lora.quantize:
        notes["nf4_weights"] = sorted({names[name] for name in four_bit_weights(base)})

    ours = pretrained.saved.tensors(pretrained.file)
    theirs = stock.export_adapters(stored_adapters(ours), config)
    adapters = {name.removesuffix(".weight"): adapter for name, adapter in theirs.items()}
    tensors: dict[str, torch.Tensor] = {}
    for module, (down, up) in adapters.items():
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}

    trained = [name.replace("lora_rows", "weight") for name in ours if name.endswith(".lora_rows")]
    tables = {name: pretrained.read(name)[torch.tensor(lora.tokens)] for name in trained}
    tables = stock.with_embedding_scale(tables, config)
    as_classifier = pretrained.is_reward_model and stock.classifier_name(config)
    if as_classifier:  # A classifier has a score layer in place of the head.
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
    stored = {f"base_model.model.{name}": tensor.clone().contiguous() for name, tensor in tensors.items()}
    write_weights(folder / "adapter_model.safetensors", stored, dtype)
    write_tokenizer(folder, pretrained.tokenizer, config.vocab_size or 0)
    write_text(folder / "adapter_config.json", json.dumps(settings, indent=2, sort_keys=True))
    if notes:
        write_text(folder / NOTES, json.dumps(notes, indent=2))


def hyperparameters(config: Config) -> dict[str, Any]:
    """Return the numbers, fixed choices and class names in a config. Any other text could be a path or a secret."""
    fields, defaults, found = schema(), flatten(Config()), {}
    for name, value in flatten(config).items():
        section, annotation, when = name.partition(".")[0], str(fields[name].type), fields[name].metadata.get("when")
        is_shown = section in ("seed", "objective", "model", "data", "train", "optim", "schedule")
        is_shown |= section in ("loss", "rollout", "lora") and value != defaults[name]
        if is_shown and (not when or when.holds(config)):
            numbers = value if isinstance(value, list) and value else [value]
            if all(isinstance(number, int | float) for number in numbers) or f"'{value}'" in annotation:
                found[name] = value
            elif "Code" in annotation and ":" in str(value):  # file.py:Class
                found[name] = value.rpartition(":")[2]
    return found


def fenced(values: dict[str, Any]) -> str:
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items())
    return f"```yaml\n{lines}```\n"


def model_card(pretrained: Pretrained, parameters: int, as_fork: bool, as_classifier: bool) -> str:
    """Return the export's README.md, which is meant to be uploaded."""
    kind = "reward" if pretrained.is_reward_model else "language"
    task = "text-classification" if as_classifier else "text-generation"
    card = f"---\nlibrary_name: transformers\npipeline_tag: {task}\ntags: [flatlm]\n---\n\n"
    card += f"# A {kind} model of {parameters:,} parameters\n\nExported by flatlm.\n"
    if pretrained.is_reward_model and not as_classifier:
        card += f"Its score for a chat is `logits[:, -1, {SCORE_ROW}]`.\n"
    if as_fork:
        card += "To open it, install flatlm and pass `trust_remote_code=True`.\n"
    if pretrained.averaged:  # An average has no scores of its own.
        return f"{card}These weights are the average of {pretrained.averaged} checkpoints.\n"
    if not (saved := pretrained.saved):
        return card
    if saved.config.lora.rank and saved.config.lora.quantize:
        card += "The adapters are merged into the base as it was in training: rounded to NF4, and then dequantised.\n"
    progress = saved.state["progress"]
    kind = next(kind for kind, name in saved.state["weights"].items() if name == pretrained.file)
    card += f"These are its {kind} weights after {saved.step:,} steps and {progress['tokens']:,} tokens.\n"
    # A score of one source or reward carries its name, which may have been taken from a path.
    public = re.compile(r"\w+|task/[\w-]+/[\w,-]+")
    if scores := {name: round(value, 4) for name, value in progress["latest"].items() if public.fullmatch(name)}:
        scored = "average" if "average" in saved.state["weights"] else "raw"
        card += f"\n## Scores\n\nOf the {scored} weights, at the last validation up to that step.\n\n{fenced(scores)}"
    return f"{card}\n## Hyperparameters\n\n{fenced(hyperparameters(saved.config))}"


# Verification


def renders_alike(ours: Tokenizer, theirs: Any, text: str) -> bool:
    """Compare the two chat templates on a plain chat, and on one with tools and reasoning if ours can render it."""
    question = {"role": "user", "content": text}
    tool = {"name": NAME, "description": text, "parameters": {"type": "object", "properties": {}}}
    steps = [question, calling(ARGUMENTS), {"role": "tool", "content": text}, REPLY | {"reasoning_content": text}]
    for chat in ([question, REPLY], adapt(ours, with_tools(steps, [tool]))):
        messages, tools = split_tools(chat)
        if any(message["content"] is None for message in messages):  # Transformers would delete that key.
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


def compare(found: Tensor, expected: Tensor, dtype: str, fault: str = "its logits differ from ours") -> float:
    """Return the largest difference, relative to the largest logit, or raise if rounding cannot explain it."""
    difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-9))
    if not difference <= TOLERANCES[dtype]:
        raise RunError(f"nothing was written, because in Transformers {fault} (relative difference: {difference:.1e})")
    return difference


@torch.no_grad()
def why_not_stock(pretrained: Pretrained, model: Transformer) -> str | None:
    """Say why no stock class computes this model, or return None if one does.

    The logits decide, so it does not matter whether the code is model.py's, an edit of it or a custom layer. They are
    compared in fp32, since a half type's rounding would hide a small edit. The class is given our tensors, and no file.
    """
    import transformers

    reason = stock.why_no_stock_class(model.config)
    # In the last two cases, the model was not trained with model.py.
    if reason or pretrained.stored or model.config.transformers:
        return reason
    # An edit such as a sliding window shows only on a sequence as long as those of training.
    trained = pretrained.saved.config.data.row_length if pretrained.saved else model.config.context
    length = min(trained, LONG_PROBE_TOKENS, 1 + int(LONG_PROBE_FLOPS / sum(p.numel() for p in model.parameters())))
    long = torch.randint(model.config.vocab_size or 1, (1, length), generator=torch.Generator().manual_seed(0))
    short, config = probe_ids(pretrained.tokenizer, model), their_config(stock.export_config(model.config))
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    reason = f"model.py or a custom layer does not compute what {kind.__name__} does"
    transformers.logging.disable_progress_bar()
    try:
        options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
        theirs, found = kind.from_pretrained(None, state_dict=stock.export_weights(model), **options)
        compare(theirs(short).logits, model(short), "fp32")
        compare(theirs(long, logits_to_keep=1, use_cache=False).logits, model(long)[:, -1:], "fp32")
    except (KeyError, RuntimeError, RunError):  # A weight is absent or has another shape, or the logits differ.
        return reason
    return reason if found["missing_keys"] or found["unexpected_keys"] else None


def verify_generation(exported: Any, ids: Tensor, context: int) -> None:
    """Compare a beam search through the KV cache, on two prompts padded on the left, with plain forward passes."""
    import transformers

    new = min(6, context // 2)
    prompts = ids[:, : min(8, context - new)].repeat(2, 1)
    width, padding = prompts.shape[1], [0, prompts.shape[1] // 2]
    real = torch.arange(width) >= torch.tensor(padding)[:, None]
    exported.generation_config = transformers.GenerationConfig()  # This drops its stop tokens and sampling settings.
    options = {"num_beams": BEAMS, "num_return_sequences": BEAMS, "max_new_tokens": new, "output_logits": True}
    output = exported.generate(prompts, attention_mask=real.long(), return_dict_in_generate=True, **options)
    found = torch.stack(output.logits)[torch.arange(new), output.beam_indices]  # (sequences, new, vocabulary)
    rows = [row[None, padding[number // BEAMS] : -1] for number, row in enumerate(output.sequences)]
    expected = torch.cat([exported(row, use_cache=False).logits[:, -new:] for row in rows])
    advice = "A custom layer must keep its state in cache.state, batch first, and reset it where `where.positions` is 0"
    compare(found, expected, "fp32", f"the KV cache changes the logits. {advice}")


@torch.no_grad()
def verify(folder: Path, pretrained: Pretrained, model: Transformer, dtype: str, as_fork: bool = False) -> float:
    """Open the export in Transformers, and return how far its logits, or a classifier's scores, are from the original.

    The original of a Transformers model is that model as Transformers loads it, not our reading of it.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    options = {"trust_remote_code": as_fork}  # Trusting the export's code is safe, since it has just been run here.
    ours, theirs = as_exported(pretrained.tokenizer), transformers.AutoTokenizer.from_pretrained(folder, **options)
    text = probe_text(ours)
    ids = ours.bos + ours.encode(text)
    if theirs(text).input_ids[: len(ids)] != ids or theirs.decode(ids) != ours.decode(ids, special=True):
        raise RunError("Transformers tokenizes differently with the exported files, so nothing was written")
    if ours.chat_template and not renders_alike(ours, theirs, text):
        raise RunError("Transformers renders the exported chat template differently, so nothing was written")
    batch, stored = probe_ids(ours, model), open_stored(str(folder))
    original = (lambda ids: pretrained.stored.load()(ids).logits) if pretrained.stored else model
    if as_fork:
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
        difference = compare(exported(batch).logits, original(batch), dtype)
        if exported.config.use_cache:
            verify_generation(exported, batch, model.config.context)
        return difference
    if stored.is_whole and stored.is_classifier:  # It scores the last token that is not padding, so try some prefixes.
        exported = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
        pad = exported.config.get_text_config().pad_token_id
        batch = batch if pad is None else batch[batch != pad][None]
        found = torch.cat([exported(batch[:, :end]).logits[0] for end in range(1, batch.shape[1] + 1, 8)])
        return compare(found, original(batch)[0, ::8, SCORE_ROW], dtype)
    outputs = SCORE_ROW if stored.is_classifier else slice(None)  # A classifier's adapters hold only that row.
    return compare(stored.load()(batch).logits[..., outputs], original(batch)[..., outputs], dtype)
