"""Estimates the memory of one process, and chooses the micro-batch size and the generation batch size that fit."""

import math
from typing import Any, NamedTuple

from torch import nn

from config import Config
from flatlm.common import hardware
from flatlm.distributed.engine import Engine
from flatlm.layers.head import logits_at_once
from flatlm.models.building import builder_of, layer_class, transform_of
from loss import objective_class
from model import Attention
from optim import ROLES, RULES, Group

USABLE_SHARE = 0.7  # of the device's memory. The rest covers fragmentation and what this estimate misses.
SATURATING_TOKENS = {"cpu": 2048, "gpu": 65536}  # A micro-batch with more tokens is no faster.
LIBRARY_BYTES = {"cpu": 3 * 2**27, "gpu": 2**30}  # memory that torch's allocator does not see
MALLOC_OVERHEAD = {"cpu": 1.4, "gpu": 1}  # scales activations and logits, since malloc keeps much freed memory


Groups = list[tuple[Group, int]]  # each optimizer group, with its number of weights


class Memory(NamedTuple):
    total: int  # bytes
    micro_batch_size: int
    chunk_size: int  # completions that can be generated at once
    available: int  # bytes


def fit_memory(config: Config, engine: Engine, built: nn.Module, groups: Groups, tokens_per_row: float) -> Memory:
    """Choose the micro-batch size and how many completions to generate at once, and estimate the peak memory.

    `built` is the model on the meta device.
    """
    model, length, vocab = config.model, config.data.row_length, config.model.vocab_size or 0
    kind = "cpu" if engine.device.type == "cpu" else "gpu"
    row, longest = row_lengths(config, tokens_per_row)
    share = math.ceil(config.train.largest_batch / engine.dp_size)
    logits = min(logits_at_once(engine.device), share * row * vocab) * (2 if model.logit_softcap else 1)
    fixed = LIBRARY_BYTES[kind] + MALLOC_OVERHEAD[kind] * engine.compute_bytes * logits
    fixed += weight_bytes(config, engine, built, groups)
    builder = builder_of(model)
    if kind == "cpu":  # Quantized weights need more libraries too.
        fixed += 2**28 if transform_of(config).packed_weights(built)[0] else builder.library_bytes
    available = int(2**30 * (config.train.memory_gb or 0)) or hardware.total_memory(engine.device)
    room = max(USABLE_SHARE * available - fixed, 0)

    block = block_bytes(config, engine)
    per_token = (model.n_layers + 0.5) * block  # The 0.5 covers the embedding, the last norm and gradients.
    if model.activation_checkpointing:
        per_token = block + 4 * model.d_model * model.n_layers
    per_token = builder.activation_bytes(per_token, config)
    if not (config.train.fast_paths and builder.chunks_logits()):
        per_token += 16 * vocab  # the full logits, their softmax, and the gradients of both
    per_token *= MALLOC_OVERHEAD[kind] / engine.cp_size  # A context-parallel rank holds part of a sequence.

    cached = sum(min(length, window or length) for window in model.windows)  # positions in a completion's KV cache
    cache_bytes = 2 * engine.compute_bytes * cached * model.kv_heads * model.d_head
    chunk = max(1, min(int(room / 2 / (cache_bytes + length * block + 16 * vocab)), 512))
    if keeps_decoder_graphs(config, engine):  # The graphs keep their KV cache and 16-bit weights during training.
        objective: Any = objective_class(config)
        kept = objective.completions_at_once(config, share, chunk) * cache_bytes + 2 * count_parameters(built)
        fixed, room = fixed + kept, max(room - kept, 0)

    most = max(1, int(min(SATURATING_TOKENS[kind] / row, room / per_token / min(longest, 3 * row))))
    micro = math.ceil(share / math.ceil(share / most))  # Make the micro-batches as equal in size as possible.
    if config.train.micro_batch_size != "auto":
        micro = min(config.train.micro_batch_size, share)

    return Memory(int(fixed + micro * row * per_token), micro, chunk, available)


def keeps_decoder_graphs(config: Config, engine: Engine) -> bool:
    """Tell whether the decoder's CUDA graphs are kept between steps, as they are if the objective generates text."""
    return objective_class(config).samples and engine.device.type == "cuda" and not engine.shards_weights


def count_parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def weight_bytes(config: Config, engine: Engine, built: Any, groups: Groups) -> float:
    """Count the bytes that do not grow with the batch: weights, gradients, optimizer state, and their copies."""
    model, shards = config.model, engine.dp_size * engine.cp_size
    parameters, trained = count_parameters(built), sum(count for _, count in groups)
    frozen = sum(p.numel() for p in built.blocks.parameters() if p.ndim > 1 and not p.requires_grad)
    matrices = sum(count for group, count in groups if group["role"] == ROLES["matrix"])
    held = 1 - (1 - 1 / engine.tp_size) * (frozen + matrices) / (frozen + trained)  # one tensor-parallel rank's share
    frozen_bytes = 4 if engine.shards_frozen_models else engine.compute_bytes  # FSDP2's shards stay in fp32.
    weights = 4 * (parameters - frozen) + frozen_bytes * frozen
    state = sum(4 * count * tensors_per_parameter(group, config) for group, count in groups)
    total = held * weights / (shards if engine.shards_weights and engine.shards_state else 1)
    total += held * state / (shards if engine.shards_state else 1)
    total += frozen_model_bytes(config, engine, parameters, held)
    if engine.precision != "fp32" and not engine.shards_state:  # Autocast keeps 16-bit copies of the matrices.
        total += 2 * matrices / engine.tp_size
    if packed := transform_of(config).packed_weights(built)[1]:  # They are not sharded, and are unpacked one at a time.
        total += packed + 4 * model.d_hidden * model.d_model
    total += engine.bucket_bytes(trained)
    trains_head = any(group["role"] == ROLES["embedding"] for group, _ in groups)
    head_copies = 4 * trains_head + 2 * (engine.precision != "fp32")  # its accumulated gradient and its 16-bit copy
    return total + head_copies * (model.vocab_size or 0) * model.d_model


def block_bytes(config: Config, engine: Engine) -> float:
    """Count the bytes of activations per token that a block saves for backward. A compiled block saves fewer."""
    model, size = config.model, engine.compute_bytes
    is_gated = model.activation == "swiglu"
    queries, keys = model.n_heads * model.d_head, model.kv_heads * model.d_head
    inputs = 4 + is_gated if size < 4 else 2  # Autocast copies a norm's output for each matrix that reads it.
    whole = (2 * 4 + size * inputs) * model.d_model  # The norms' inputs stay in fp32.
    if model.experts:  # Each of a token's experts has its own copy of the input, and its own output.
        whole += 2 * size * model.experts_per_token * model.d_model
    split = 2 * size * (queries + keys) + 4 * (queries + keys) * model.qk_norm
    split += size * (4 if is_gated else 2) * model.d_hidden
    has_own_attention = getattr(layer_class(model, "attention"), "attend", None) is not Attention.attend
    is_plain = has_own_attention or not config.train.fast_paths
    kind = hardware.features(engine.device).kind
    if is_plain or kind == "mps" or (kind == "cpu" and model.attention_dropout):  # No fused kernel applies.
        split += 3 * 4 * model.n_heads * config.data.row_length  # the attention scores, their softmax and its dropout
    return whole + split / engine.tp_size


def frozen_model_bytes(config: Config, engine: Engine, parameters: int, held: float) -> float:
    """Count the bytes of the reference model and the teacher. `held` is a tensor-parallel rank's share of a model."""
    objective = objective_class(config)
    shards = engine.dp_size * engine.cp_size if engine.shards_frozen_models else 1
    reference = parameters if objective.needs_reference(config) and transform_of(config).is_identity else 0
    reference_bytes = (engine.compute_bytes if engine.casts_reference else 4) * held / shards
    # A 4-bit teacher is not sharded.
    teacher_bytes = engine.compute_bytes / (1 if config.loss.teacher_quantize else shards)
    return reference * reference_bytes + objective.other_parameters(config) * teacher_bytes


def tensors_per_parameter(group: Group, config: Config) -> int:
    """Count the tensors that each trained parameter has: its gradient, its optimizer state, and its EMA if any."""
    _, optimizers = RULES.get(group["rule"], RULES["adamw"])  # Assume that a custom optimizer keeps as many as AdamW.
    return 1 + len(optimizers) + bool(config.optim.ema_decay)


def row_lengths(config: Config, tokens_per_row: float) -> tuple[float, float]:
    """Return how many tokens the model reads for a typical example, and for a long one."""
    objective: Any = objective_class(config)
    length = config.data.row_length
    if objective.samples:
        return objective.row_lengths(config, tokens_per_row)
    if not config.reads_text:
        return tokens_per_row, max(length, 2 * tokens_per_row)
    if config.data.layout == "documents":  # Documents are padded to the sequence length.
        return length, max(length, 2 * tokens_per_row)
    return tokens_per_row, tokens_per_row
