"""An estimate of a process's memory, and the micro-batch and rollout sizes that fit it."""

import math
from typing import NamedTuple

import choices
import hardware
import ops
from config import Config
from engine import Engine
from optim import RULES, Group

USABLE = 0.7  # of the device's memory: the rest is for fragmentation, and for what this estimate misses
ENOUGH = {"cpu": 2048, "gpu": 65536}  # tokens in a micro-batch, beyond which nothing gets faster
LIBRARIES = {"cpu": 2**28, "gpu": 2**30}
LOGIT = {"cpu": 4, "gpu": 12}  # bytes for each one in the head's chunk


class Memory(NamedTuple):
    total: int  # bytes
    micro_batch_size: int
    chunk_size: int  # completions generated at once


def fit_memory(
    config: Config,
    engine: Engine,
    parameters: int,
    groups: list[tuple[Group, int]],
    tokens_per_row: float,
    frozen: int = 0,
) -> Memory:
    """`frozen` of the parameters are the blocks' frozen matrices."""
    model, length, vocab = config.model, config.data.row_length, config.model.vocab_size or 0
    kind = "cpu" if engine.device.type == "cpu" else "gpu"
    # Each trained parameter also has a gradient, its optimizer's tensors, and perhaps an average.
    state = sum(4 * n * (1 + len(RULES[group["rule"]][1]) + bool(config.optim.ema_decay)) for group, n in groups)
    fixed = (4 * (parameters - frozen) + engine.frozen_bytes() * frozen) / (
        engine.world if engine.shards_weights else 1
    )
    fixed += state / (engine.world if engine.shards_state else 1) + LIBRARIES[kind]
    fixed += 12 * vocab * model.d_model + LOGIT[kind] * ops.logits_at_once(engine.device)  # the head's working copies
    room = max(USABLE * hardware.total_memory(engine.device) - fixed, 0)

    size = 4 if engine.precision == "fp32" else 3  # of an activation: norms and the residual stream stay in fp32
    block = size * (14 * model.d_model + 3 * model.d_hidden)  # what one keeps of a token for backward
    device = hardware.features(engine.device)
    if model.attention != "standard" or choices.writes_out_attention(device, model.attention_dropout):
        block += size * 4 * model.n_heads * length
    per_token = block * (model.n_layers + 1)
    if model.activation_checkpointing:
        per_token = 2 * block + 4 * model.d_model * model.n_layers
    if not config.train.fast_paths:  # whole logits, their softmax, and the gradients of both
        per_token += 16 * vocab

    row = longest = tokens_per_row
    if config.objective.startswith("online"):
        answers = 2 if config.objective == "online_dpo" else config.rollout.group_size
        row, longest = answers * (tokens_per_row + config.rollout.max_tokens), answers * length
    elif config.objective != "pretrain" or config.data.layout == "documents":
        longest = max(length, 2 * tokens_per_row)
        row = length if config.objective == "pretrain" else row  # documents are padded; chats are not
    share = math.ceil(config.train.batch_size / engine.world)
    most = max(1, int(min(ENOUGH[kind] / row, room / per_token / min(longest, 3 * row))))
    micro = math.ceil(share / math.ceil(share / most))  # even micro-batches, not full ones and a remainder
    if config.train.micro_batch_size != "auto":
        micro = min(config.train.micro_batch_size, share)

    completion = length * (2 * size * model.n_layers * model.kv_heads * model.d_head + block) + 16 * vocab
    chunk = max(1, min(int(room / 2 / completion), 512))
    if config.rollout.chunk_size != "auto":
        chunk = config.rollout.chunk_size
    return Memory(int(fixed + micro * row * per_token), micro, chunk)
