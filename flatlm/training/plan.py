"""From a config to a plan: the model's shape, the number of steps and every `auto` setting. Allocates no weights."""

import dataclasses
import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import chat
import choices
import hardware
import hf
import lora
from checkpoint import Checkpoint
from config import TRAINING_KEYS, Config, ModelConfig
from config_io import updated
from console import UserError, say, table, warn
from corpora import make_tokenizer
from data import Data
from data_report import describe
from engine import Engine
from memory import Memory, fit_memory
from model import Transformer
from objectives import DPO, GRPO, NextToken, Objective
from online import Online, OnlineDPO, OnlineGRPO
from optim import Group, parameter_groups, warmup_steps
from pretrained import Pretrained, base_of, open_model
from tokenizer import Tokenizer, load_tokenizer

OBJECTIVES: dict[str, type[Objective]] = {
    "pretrain": NextToken,
    "sft": NextToken,
    "dpo": DPO,
    "grpo": GRPO,
    "online_grpo": OnlineGRPO,
    "online_dpo": OnlineDPO,
}
DERIVED = {"n_kv_heads": "kv_heads", "head_dim": "d_head", "d_mlp": "d_hidden"}


def adopt_shape(config: Config, shape: ModelConfig) -> None:
    """The checkpoint decides. A key that was given and says otherwise is an error."""
    for key in (field.name for field in dataclasses.fields(shape) if field.name not in TRAINING_KEYS | {"parameters"}):
        ours, theirs = getattr(config.model, key), getattr(shape, DERIVED.get(key, key))
        was_given = f"model.{key}" in config.given or ours != getattr(ModelConfig(), key)
        if key == "max_positions" and ours and shape.positions != "learned":
            continue  # no weights depend on it
        if was_given and ours is not None and ours != theirs:
            raise UserError(f"model.{key} is {ours}, but {config.model.init_from} has {theirs}. Remove that key")
        setattr(config.model, key, getattr(shape, key))


def resolve(config: Config, saved: Checkpoint | None = None) -> tuple[Config, Tokenizer, Pretrained | None]:
    """A copy of the config with nothing left open, its tokenizer, and the model that it starts from.

    A run that continues from `saved` takes what it can from there, so model.init_from need no longer exist.
    """
    config, origin = updated(config), None
    model, data = config.model, config.data
    if saved and saved.config.lora.rank:
        origin = base_of(saved)
    elif model.init_from and not saved:
        origin = open_model(model.init_from)
    if model.init_from:
        adopt_shape(config, saved.config.model if saved else origin.config)  # type: ignore[union-attr]
    data.seq_len = data.seq_len or min(model.max_positions or 128, 1024)
    if model.positions == "learned" and data.seq_len > (model.max_positions or data.seq_len):
        raise UserError(f"data.seq_len is {data.seq_len}, but the model has {model.max_positions} positions. Lower it")
    if saved and "model.max_positions" not in config.given:
        model.max_positions = saved.config.model.max_positions
    model.max_positions = max(model.max_positions or 0, data.seq_len)
    if data.stride and data.stride > data.seq_len:
        raise UserError(f"data.stride ({data.stride}) would skip text. Keep it within data.seq_len ({data.seq_len})")
    if issubclass(OBJECTIVES[config.objective], Online) and config.rollout.max_tokens >= data.seq_len:
        raise UserError(
            f"rollout.max_tokens ({config.rollout.max_tokens}) leaves no room for a prompt in data.seq_len "
            f"({data.seq_len}). Try --set rollout.max_tokens={data.seq_len // 2}, or a longer data.seq_len"
        )
    if OBJECTIVES[config.objective] is not NextToken and (model.dropout or model.attention_dropout):
        warn(f"dropout is off in {config.objective}, or the policy would differ from its own reference")
        model.dropout = model.attention_dropout = 0.0

    tokenizer = load_tokenizer(saved.folder) if saved else origin.tokenizer if origin else make_tokenizer(config)
    if origin and not saved and data.tokenizer not in (None, tokenizer.kind, model.init_from):
        if data.tokenizer in ("char", "byte", "bpe") or make_tokenizer(config).identity != tokenizer.identity:
            raise UserError(f"data.tokenizer is {data.tokenizer}, but {model.init_from} has its own. Remove that key")
    data.tokenizer = data.tokenizer or (None if model.init_from else "byte")
    if config.objective != "pretrain":
        chat.set_template(tokenizer, data)
    if data.document_attention and tokenizer.eos is None:
        raise UserError("data.document_attention needs an end token, and this tokenizer has none. Turn it off")
    model.vocab_size = model.vocab_size or tokenizer.size
    is_padded = model.vocab_size > tokenizer.size and (model.init_from or model.vocab_size % 64 == 0)
    if model.vocab_size != tokenizer.size and not is_padded:
        raise UserError(
            f"model.vocab_size is {model.vocab_size:,}, but the tokenizer has {tokenizer.size:,} tokens. "
            "Set model.vocab_size=null, or pad it to a multiple of 64"
        )
    count = sum(p.numel() for p in outline(model).parameters())
    if model.parameters not in (None, count):
        raise UserError(
            f"model.parameters says {model.parameters:,}, but this shape and tokenizer give {count:,}. "
            "If you meant to change them, set model.parameters=null"
        )
    return config, tokenizer, origin


def build_model(config: Config, engine: Engine | None = None) -> Transformer:
    """With adapters if the config has them, and each block handed to the engine as it is built."""

    def place(block: nn.Module) -> nn.Module:
        block = lora.add_adapters(block, config.lora) if config.lora.rank else block
        return engine.place(block) if engine else block

    model = Transformer(config.model, place)
    for name, p in model.named_parameters():
        if config.lora.rank and not lora.is_adapter(name):
            p.requires_grad_(False)
    return model


def outline(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def total_steps(config: Config, data: Data) -> int:
    train = config.train
    if train.max_tokens:
        return math.ceil(train.max_tokens / (train.batch_size * data.tokens_per_row))
    return train.max_steps or math.ceil(round(steps_in(train.epochs or 0, config, data), 6))


def steps_in(epochs: float, config: Config, data: Data) -> float:
    if data.rows_per_epoch is None:
        raise UserError("the length of a stream is unknown, so nothing can be set in epochs. Use steps or tokens")
    return epochs * data.rows_per_epoch / config.train.batch_size


def flops_per_token(model: ModelConfig) -> float:
    """Of a training step: 6 for each weight in a matmul, and causal attention over a full window."""
    weights = sum(p.numel() for p in outline(model).blocks.parameters() if p.ndim == 2)
    attention = model.n_layers * model.n_heads * model.d_head
    return 6 * (weights + (model.vocab_size or 0) * model.d_model + attention * model.context)


class Plan(NamedTuple):
    steps: int
    tokens: int
    parameters: dict[str, int]  # by part
    groups: list[tuple[Group, int]]  # the optimizer's, each with its number of parameters
    memory: Memory
    compile: bool
    flops_per_token: float
    intervals: dict[str, float]  # steps between logs, validations, samples and checkpoints; 0 is only at the end
    compile_mode: str = "default"


def choose_compile(config: Config, device: torch.device, flops: float) -> bool:
    """`flops` is one process's work in the whole run.

    `auto` leaves chats eager, because their lengths vary, and CPUs, where ops.py is as fast without a compiler.
    """
    asked, missing = config.train.compile, hardware.missing_for_compile(device)
    if asked is True and missing:
        raise UserError(f"train.compile needs {missing}. Install that, or set train.compile=false")
    if asked != "auto":
        return asked
    repays = config.objective == "pretrain" and device.type not in ("cpu", "mps") and flops > 1e17
    if repays and missing:
        warn(f"training stays eager, which is slower: torch.compile needs {missing}")
    return repays and not missing


def choose_compile_mode(config: Config, engine: Engine, micro_batches: int) -> str:
    asked = config.train.compile_mode
    mode = choices.compile_mode(hardware.features(engine.device), asked, micro_batches)
    if mode != asked:
        warn(f"CUDA graphs cannot accumulate {micro_batches} micro-batches, so train.compile_mode is {mode}")
    return mode


def micro_batches(config: Config, engine: Engine, memory: Memory) -> int:
    return math.ceil(math.ceil(config.train.batch_size / engine.world) / memory.micro_batch_size)


def make_plan(config: Config, data: Data, engine: Engine) -> Plan:
    steps = total_steps(config, data)
    tokens = round(steps * config.train.batch_size * data.tokens_per_row)
    if (warmup := warmup_steps(config.schedule, steps)) > steps:
        warn(f"the warm-up ({warmup} steps) is longer than the run ({steps}), so the rate never reaches its peak")
    with torch.device("meta"):
        named = dict(build_model(config).named_parameters())
    parts: Counter[str] = Counter()
    for name, p in named.items():
        parts["adapters" if lora.is_adapter(name) else name.split(".")[0]] += p.numel()
    groups = [(g, sum(p.numel() for p in g["params"])) for g in parameter_groups(named.items(), config.optim)]
    copies = 2 if OBJECTIVES[config.objective].needs_reference(config) and not config.lora.rank else 1
    frozen = sum(p.numel() for n, p in named.items() if n.startswith("blocks.") and p.ndim > 1 and not p.requires_grad)
    memory = fit_memory(config, engine, copies * parts.total(), groups, data.tokens_per_row, frozen)
    flops = flops_per_token(dataclasses.replace(config.model, max_positions=config.data.seq_len))

    intervals: dict[str, float] = {"log": config.log.interval}
    for name, section in (("eval", config.eval), ("checkpoint", config.checkpoint)):
        epochs = section.interval_epochs
        intervals[name] = steps_in(epochs, config, data) if epochs else section.interval
    intervals["sample"] = config.log.sample_interval or intervals["eval"]
    compiles = choose_compile(config, engine.device, flops * tokens / engine.world)
    if compiles and not engine.can_compile:
        warn(f"training stays eager: {engine.name} cannot run compiled blocks")
        compiles = False
    mode = choose_compile_mode(config, engine, micro_batches(config, engine, memory)) if compiles else "default"
    return Plan(steps, tokens, dict(parts), groups, memory, compiles, flops, intervals, mode)


def describe_plan(plan: Plan, config: Config, data: Data, engine: Engine, folder: Path) -> None:
    micro, available = plan.memory.micro_batch_size, hardware.total_memory(engine.device)
    passes = micro_batches(config, engine, plan.memory)
    try:
        export = f"as {hf.CLASSES[hf.export_family(config.model)]}"
    except UserError as error:
        export = f"not possible: {error}"
    parts = ", ".join(f"{part} {count:,}" for part, count in plan.parameters.items())
    epochs = f", {plan.steps / steps_in(1, config, data):,.2f} epochs" if data.rows_per_epoch else ""
    lines = {
        "objective": config.objective + (f", from {config.model.init_from}" if config.model.init_from else ""),
        "parameters": f"{sum(plan.parameters.values()):,} ({parts})",
        "budget": f"{plan.steps:,} steps, {plan.tokens:,} tokens{epochs}",
        "batch": f"{config.train.batch_size} rows of up to {config.data.seq_len} tokens; "
        f"on each process, {passes} x micro-batch of {micro}",
        "engine": f"{engine.name} on {hardware.device_name(engine.device)}; processes {engine.world}, "
        f"threads {torch.get_num_threads()}, precision {engine.precision}, compile {'on' if plan.compile else 'off'}"
        + ("" if config.train.fast_paths else ", fast paths off"),
        "memory": f"about {plan.memory.total / 2**30:.1f} GB a process, of {available / 2**30:.0f} GB",
        "export": export,
        "output": folder,
        "optimizer": f"{config.optim.name}, on a {config.schedule.name} schedule",
    }
    groups = [
        [f"  {group['rule']}", group["role"], f"{count:,}", f"lr {group['peak_lr']:g}, decay {group['weight_decay']:g}"]
        for group, count in plan.groups
    ]
    say(f"{table(lines.items())}\n{table(groups)}\n{describe(data)}")
    for name, feed in data.feeds.items():
        if feed.rows.corpus.facts["counts"].get("long sequences cut", 0) > len(feed.rows) / 4:
            warn(f"much of {name} was cut to fit data.seq_len ({config.data.seq_len}). A longer one keeps more")
    if plan.memory.total > available:
        warn("that will not fit. Shard it with accelerate_configs/fsdp2.yaml, or use model.activation_checkpointing")
