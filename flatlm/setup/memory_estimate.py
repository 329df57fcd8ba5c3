"""An estimate of a process's memory, and the micro-batch and rollout sizes that fit it."""

import math
from typing import Any, NamedTuple

from config import Config
from flatlm import extensions
from flatlm.common import choices, hardware
from flatlm.distributed.engine import Engine
from flatlm.distributed.fsdp2 import FSDP2
from flatlm.distributed.zero import DeepSpeed
from flatlm.layers.head import logits_at_once
from loss import objective_class
from optim import ROLES, RULES, Group

USABLE = 0.7  # of the device's memory: the rest is for fragmentation, and for what this estimate misses
ENOUGH = {"cpu": 2048, "gpu": 65536}  # tokens in a micro-batch, beyond which nothing gets faster
LIBRARIES = {"cpu": 3 * 2**27, "gpu": 2**30}
LOGIT = {"cpu": 4, "gpu": 12}  # bytes for each one in the head's chunk


class Memory(NamedTuple):
    total: int  # bytes
    micro_batch_size: int
    chunk_size: int  # completions generated at once
    available: int  # bytes


def fit_memory(
    config: Config,
    engine: Engine,
    parameters: int,
    groups: list[tuple[Group, int]],
    tokens_per_row: float,
    frozen: int,
    quantized: int,
) -> Memory:
    """`frozen` of the parameters are the blocks' frozen matrices. `quantized` weights come on top of the parameters."""
    model, length, vocab = config.model, config.data.row_length, config.model.vocab_size or 0
    kind = "cpu" if engine.device.type == "cpu" else "gpu"
    weights = 4 * (parameters - frozen) + engine.frozen_bytes() * frozen
    state = sum(4 * count * tensors_kept(group, config) for group, count in groups)
    matrices = frozen + sum(count for group, count in groups if group["role"] == ROLES["matrix"])
    elsewhere = (1 - 1 / engine.tp_size) * matrices / (frozen + sum(count for _, count in groups))  # in its group
    shards = engine.dp_size * engine.cp_size
    fixed = (1 - elsewhere) * weights / (shards if engine.shards_weights and engine.shards_state else 1)
    fixed += (1 - elsewhere) * state / (shards if engine.shards_state else 1) + LIBRARIES[kind]
    if kind == "cpu" and (quantized or model.transformers):  # more libraries
        fixed += 2**28
    if quantized:  # never sharded, and unpacked one matrix at a time
        fixed += extensions.adapters(config).nf4.BYTES_PER_WEIGHT * quantized + 4 * model.d_hidden * model.d_model
    fixed += frozen_models(config, engine, parameters, 1 - elsewhere)
    trains_head = not config.lora.rank or config.lora.tokens
    fixed += (8 * bool(trains_head) + 4 * (engine.precision != "fp32")) * vocab * model.d_model  # its working copies
    fixed += LOGIT[kind] * min(logits_at_once(engine.device), config.train.batch_size * length * vocab)
    available = int(2**30 * (config.train.memory_gb or 0)) or hardware.total_memory(engine.device)
    room = max(USABLE * available - fixed, 0)

    size = 4 if engine.precision == "fp32" else 3  # of an activation: norms and the residual stream stay in fp32
    block = size * (4 * model.d_model + (6 * model.d_model + 3 * model.d_hidden) // engine.tp_size)  # kept of a token
    if model.experts:  # each of its experts gets a copy of a token, and gives one back
        block += size * 3 * model.experts_per_token * model.d_model
    is_plain = model.attention != "standard" or not config.train.fast_paths
    if is_plain or choices.writes_out_attention(hardware.features(engine.device), model.attention_dropout):
        block += size * 4 * model.n_heads * length
    per_token: float = block * (model.n_layers + 1)
    if model.activation_checkpointing:
        per_token = 2 * block + 4 * model.d_model * model.n_layers
    if model.transformers:  # its layers keep more than ours, and chats are padded
        per_token *= 1.5 if config.form == "text" else 3
    if not config.train.fast_paths or (model.transformers and not extensions.transformers(model).has_plain_head(model)):
        per_token += 16 * vocab  # whole logits, their softmax, and the gradients of both

    per_token /= engine.cp_size  # each of those ranks holds its part of a row

    row, longest = row_lengths(config, tokens_per_row)
    share = math.ceil(config.train.batch_size / engine.dp_size)
    most = max(1, int(min(ENOUGH[kind] / row, room / per_token / min(longest, 3 * row))))
    micro = math.ceil(share / math.ceil(share / most))  # even micro-batches, not full ones and a remainder
    if config.train.micro_batch_size != "auto":
        micro = min(config.train.micro_batch_size, share)

    cached = sum(min(length, window or length) for window in model.windows)  # positions in a completion's KV cache
    completion = 2 * size * cached * model.kv_heads * model.d_head + length * block + 16 * vocab
    chunk = max(1, min(int(room / 2 / completion), 512))
    if config.rollout.chunk_size != "auto":
        chunk = config.rollout.chunk_size
    return Memory(int(fixed + micro * row * per_token), micro, chunk, available)


def frozen_models(config: Config, engine: Engine, parameters: int, held: float) -> float:
    """The bytes of a reference and a teacher. Tensor parallelism leaves a process `held` of the reference."""
    objective = objective_class(config)
    shards = engine.dp_size * engine.cp_size if isinstance(engine, FSDP2) else 1  # ZeRO-3 shards only the trained model
    reference = parameters if objective.needs_reference(config) and not config.lora.rank else 0
    reference_bytes = engine.compute_bytes if isinstance(engine, DeepSpeed) else 4 * held / shards
    is_packed = config.loss.teacher_quantize or config.lora.quantize  # and then the teacher is not sharded
    teacher_bytes = engine.compute_bytes / (1 if is_packed else shards)
    return reference * reference_bytes + objective.other_parameters(config) * teacher_bytes


def tensors_kept(group: Group, config: Config) -> int:
    """For each trained parameter: a gradient, its optimizer's tensors, and perhaps an average."""
    _, optimizers = RULES.get(group["rule"], RULES["adamw"])  # a named optimizer is taken to keep as many as AdamW
    return 1 + len(optimizers) + bool(config.optim.ema_decay)


def row_lengths(config: Config, tokens_per_row: float) -> tuple[float, float]:
    """The tokens that the model reads for a usual row, and for a long one."""
    objective: Any = objective_class(config)
    length = config.data.row_length
    if objective.samples:
        answers = objective.answers_trained(config)
        return answers * (tokens_per_row + config.rollout.max_tokens), answers * length
    if config.form != "text":
        return tokens_per_row, max(length, 2 * tokens_per_row)
    if config.data.layout == "documents":  # which are padded
        return length, max(length, 2 * tokens_per_row)
    return tokens_per_row, tokens_per_row
