"""Checks that context and tensor parallelism can split the model, by comparing a split miniature with a whole one."""

import copy
import math

import torch
from torch import nn

from config import Config, ModelConfig
from flatlm.common.errors import UserError
from flatlm.distributed import context_parallel, tensor_parallel
from flatlm.distributed.engine import Engine
from flatlm.distributed.launch_config import divisors
from flatlm.models import probe
from flatlm.models.building import builder_of
from flatlm.optimizers.tensors import whole
from loss import NextToken, objective_class
from optim import rules_of

INSTEAD = "save memory with FSDP2 or model.activation_checkpointing=true"


def check_sizes(config: Config) -> None:
    """Reject a config that tensor or context parallelism cannot split, before any data is read."""
    model, tp_size, cp_size = config.model, config.train.tensor_parallel, config.train.context_parallel
    builder, is_next_token = builder_of(model), issubclass(objective_class(config), NextToken)
    for key, is_refused, what in [
        ("tensor_parallel" if tp_size > 1 else "context_parallel", not builder.is_resizable, builder.name),
        ("tensor_parallel", tp_size > 1 and "named" in rules_of(config.optim), f"the state of {config.optim.name}"),
        ("context_parallel", cp_size > 1 and model.experts, "a mixture of experts, which balances whole sequences"),
        ("context_parallel", cp_size > 1 and not is_next_token, f"{config.objective}, but only pretrain and sft"),
    ]:
        if is_refused:
            raise UserError(f"train.{key} cannot split {what}. Set train.{key}=1, and {INSTEAD}")
    if (common := math.gcd(model.kv_heads, model.d_hidden)) % tp_size:
        raise UserError(
            f"train.tensor_parallel is {tp_size}, and must divide the heads ({model.n_heads}), the key-value heads "
            f"({model.kv_heads}) and the MLP's width ({model.d_hidden}). Set it to one of: {divisors(common)}"
        )
    common = model.n_heads // tp_size
    must_divide = f"each rank's heads ({common})"
    if config.reads_text:  # Packed chats are padded to a multiple instead.
        length = config.schedule.short_len if config.schedule.short_steps else config.data.row_length
        common, must_divide = math.gcd(common, length), f"{must_divide} and the sequence length ({length})"
    if common % cp_size:
        raise UserError(
            f"train.context_parallel is {cp_size}, and must divide {must_divide}. Set it to one of: {divisors(common)}"
        )


@probe.question
def splits_exactly(config: ModelConfig, engine: Engine) -> bool:
    """Tell whether splitting leaves log-probs, auxiliary losses and gradients unchanged. Every rank must call this."""
    parts, device = engine.ranks_per_row, engine.device
    sizes = {"d_model": 16 * parts, "n_heads": 2 * parts, "d_mlp": 16 * parts * config.experts_per_token}
    sizes["n_kv_heads"] = (2 if config.kv_heads == config.n_heads else 1) * parts
    plain = probe.small_model(config, **sizes, dropout=0.0, attention_dropout=0.0).to(device)
    ids = probe.some_ids(2, probe.LENGTH - probe.LENGTH % engine.cp_size).to(device)
    with torch.no_grad():
        plain.train(probe.agree([plain(ids)], [plain(ids)]))  # Use eval mode if a layer draws random numbers.
    # An error on only one rank would leave the others waiting, so every rank first tries every part locally.
    split = copy.deepcopy(plain)
    if any(len(layer.weight) % engine.tp_size for layer in split.blocks.modules() if isinstance(layer, nn.Linear)):
        return False
    for part, some in enumerate(ids.chunk(engine.cp_size, dim=1)):
        split.row_part = (part, engine.cp_size)
        probe.training_pass(split, some, some)

    split = copy.deepcopy(plain)
    for block in split.blocks:
        engine.split(block)
    if engine.cp_size > 1:
        context_parallel.split(split, engine.mesh["cp"].get_group())

    found, expected = (probe.training_pass(model, ids, ids) for model in (split, plain))
    for results in (found, expected):
        torch.stack([result.sum() for result in results]).sum().backward()
    tensor_parallel.combine_gradients(dict(split.named_parameters()), engine.mesh["tp"], engine.replicas)
    for results, model in ((found, split), (expected, plain)):
        results += [whole(p.grad) for p in model.parameters() if p.grad is not None]
    return probe.agree(found, expected, tolerance=3e-4)  # Gradients have more rounding error than log-probs.


def refuse_other_results(config: ModelConfig, engine: Engine) -> None:
    needs = {}
    if engine.cp_size > 1:
        needs["train.context_parallel"] = "mix positions only in Attention.attend, with all heads treated alike"
    if engine.tp_size > 1:
        needs["train.tensor_parallel"] = "mix heads and hidden units only in attention.out and mlp.down"
    if not splits_exactly(config, engine):
        raise UserError(
            f"{' with '.join(needs)} cannot split this model: its results would change. The code in "
            f"{probe.suspects(config)} must {', and '.join(needs.values())}. Set {'=1 '.join(needs)}=1, and {INSTEAD}"
        )
