"""From a config to a plan: the model's shape, the number of steps and every `auto` setting. Allocates no weights."""

import dataclasses
import math
import os
from typing import NamedTuple

import torch
from torch import nn

import chat
import hardware
import hf
import lora
from checkpoint import Checkpoint
from config import TRAINING_KEYS, Config, ModelConfig
from config_io import updated
from console import UserError, say, table, warn
from corpora import make_tokenizer
from data import Data, describe
from engine import Engine
from model import Transformer
from objectives import DPO, GRPO, NextToken, Objective
from online import Online, OnlineDPO, OnlineGRPO
from optim import RULES, parameter_groups, warmup_steps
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
        raise UserError(f"rollout.max_tokens leaves no room for a prompt in data.seq_len ({data.seq_len}). Lower it")
    if OBJECTIVES[config.objective] is not NextToken and (model.dropout or model.attention_dropout):
        warn(f"dropout is off in {config.objective}, or the policy would differ from its own reference")
        model.dropout = model.attention_dropout = 0.0

    tokenizer = load_tokenizer(saved.folder) if saved else origin.tokenizer if origin else make_tokenizer(config)
    if origin and not saved and data.tokenizer not in (None, tokenizer.kind, model.init_from):
        is_same = (
            data.tokenizer not in ("char", "byte", "bpe") and make_tokenizer(config).identity == tokenizer.identity
        )
        if not is_same:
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
    micro_batch_size: int
    chunk_size: int  # completions generated at once
    compile: bool
    parameters: dict[str, int]  # by part
    groups: list[list[str]]  # a line for each of the optimizer's groups
    memory: int  # estimated bytes for each process
    flops_per_token: float
    intervals: dict[str, float]  # steps between logs, validations and checkpoints; 0 is only at the end


def make_plan(config: Config, data: Data, engine: Engine) -> Plan:
    model, train, length, steps = config.model, config.train, config.data.row_length, total_steps(config, data)
    with torch.device("meta"):
        named = dict(build_model(config).named_parameters())
    parts: dict[str, int] = {}
    for name, p in named.items():
        part = "adapters" if lora.is_adapter(name) else name.split(".")[0]
        parts[part] = parts.get(part, 0) + p.numel()
    groups = [
        (group, sum(p.numel() for p in group["params"])) for group in parameter_groups(named.items(), config.optim)
    ]

    objective = OBJECTIVES[config.objective]
    weights = 4 * sum(parts.values()) * (1 + (objective.needs_reference(config) and not config.lora.rank))
    state = sum(4 * n * (1 + len(RULES[group["rule"]][1]) + bool(config.optim.ema_decay)) for group, n in groups)
    fixed = weights // (engine.world if engine.shards_weights else 1) + state // (
        engine.world if engine.expected else 1
    )
    fixed += 8 * (model.vocab_size or 0) * model.d_model + (2**29 if engine.device.type == "cpu" else 2**32)  # the head
    size = 4 if engine.precision == "fp32" else 3  # of an activation: norms and the residual stream stay in fp32
    block = size * (14 * model.d_model + 3 * model.d_hidden + 4 * model.n_heads * length * keeps_attention(model))
    per_token = (
        2 * block + 4 * model.d_model * model.n_layers
        if model.activation_checkpointing
        else block * (model.n_layers + 1)
    )
    sequences = {"online_dpo": 2, "online_grpo": config.rollout.group_size}.get(config.objective, 1)
    # Rows of chats vary, so a micro-batch is sized for rows half again as long as the mean.
    row = (
        min(1.5 * data.tokens_per_row + config.rollout.max_tokens, length) * sequences
        if issubclass(objective, Online)
        else data.tokens_per_row * (1.5 if config.objective != "pretrain" else 1)
    )
    room = max(0.7 * hardware.total_memory(engine.device) - fixed, 0)
    tokens = min(room / per_token, 2048 if engine.device.type == "cpu" else 2**16)  # more would not be faster
    share = math.ceil(train.batch_size / engine.world)
    passes = math.ceil(share / max(1, int(tokens / row)))
    micro = math.ceil(share / passes) if train.micro_batch_size == "auto" else min(train.micro_batch_size, share)
    completion = length * (2 * size * model.n_layers * model.kv_heads * model.d_head + block) + 16 * (
        model.vocab_size or 0
    )
    chunk = (
        max(1, min(int(room / 2 / completion), 512))
        if config.rollout.chunk_size == "auto"
        else config.rollout.chunk_size
    )

    flops = flops_per_token(dataclasses.replace(model, max_positions=length))
    work = flops * steps * share * data.tokens_per_row
    repays = config.objective == "pretrain" and work > (2e14 if engine.device.type == "cpu" else 1e17)
    if train.compile is True and not hardware.has_compiler(engine.device):
        raise UserError(
            "train.compile needs a C++ compiler, and Triton for a GPU. Install them, or set train.compile=false"
        )
    compiles = train.compile is True or (train.compile == "auto" and repays and hardware.has_compiler(engine.device))
    if warmup_steps(config.schedule, steps) > steps:
        warn(
            f"the warm-up ({config.schedule.warmup_steps} steps) is longer than the run ({steps}): the rate never peaks"
        )
    intervals: dict[str, float] = {"log": config.log.interval}
    for name, section in (("eval", config.eval), ("checkpoint", config.checkpoint)):
        intervals[name] = (
            steps_in(section.interval_epochs, config, data) if section.interval_epochs else section.interval
        )
    intervals["sample"] = config.log.sample_interval or intervals["eval"]
    lines = [
        [f"  {g['rule']}", g["role"], f"{n:,}", f"lr {g['peak_lr']:g}", f"decay {g['weight_decay']:g}"]
        for g, n in groups
    ]
    return Plan(steps, micro, chunk, compiles, parts, lines, int(fixed + micro * row * per_token), flops, intervals)


def keeps_attention(model: ModelConfig) -> bool:
    """Whether the attention weights are written out, because no fused kernel applies."""
    return model.attention != "standard" or model.attention_dropout > 0


def describe_plan(plan: Plan, config: Config, data: Data, engine: Engine, folder: os.PathLike[str]) -> None:
    train, tokens = config.train, plan.steps * config.train.batch_size * data.tokens_per_row
    passes = math.ceil(math.ceil(train.batch_size / engine.world) / plan.micro_batch_size)
    try:
        export = f"as {hf.CLASSES[hf.export_family(config.model)]}"
    except UserError as error:
        export = f"not possible: {error}"
    parts = ", ".join(f"{part} {count:,}" for part, count in plan.parameters.items())
    available = hardware.total_memory(engine.device)
    lines = {
        "objective": config.objective + f", from {config.model.init_from}" * bool(config.model.init_from),
        "parameters": f"{sum(plan.parameters.values()):,} ({parts})",
        "budget": f"{plan.steps:,} steps, {tokens:,.0f} tokens",
        "batch": f"{train.batch_size} rows of up to {config.data.seq_len} tokens: "
        f"{engine.world} x {passes} micro-batches of {plan.micro_batch_size}",
        "engine": f"{engine.name} on {hardware.device_name(engine.device)}; processes {engine.world}, "
        f"threads {torch.get_num_threads()}, precision {engine.precision}, compile {'on' if plan.compile else 'off'}",
        "memory": f"about {plan.memory / 2**30:.1f} GB a process, of {available / 2**30:.0f} GB",
        "export": export,
        "output": folder,
    }
    say(
        f"{table(lines.items())}\noptimizer, on a {config.schedule.name} schedule\n{table(plan.groups)}\n{describe(data)}"
    )
    if plan.memory > available:
        warn(
            "that will not fit. Shard it with accelerate_configs/fsdp2.yaml, or set model.activation_checkpointing=true"
        )
