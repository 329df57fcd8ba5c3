"""Resolves what a config leaves open: the model's shape, the sequence length and the tokenizer."""

from typing import TYPE_CHECKING

import torch

from config import Config, ModelConfig, check_combinations
from config_io import updated
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError
from flatlm.dataset.corpora import make_tokenizer
from flatlm.dataset.documents import encoder_class
from flatlm.layers.rope_scaling import check_scaling
from flatlm.models.building import builder_of, check_layer_arguments, outline, refuse_untrusted, transform_of
from flatlm.models.checkpoint import Checkpoint
from flatlm.setup import dial
from flatlm.tokenizer import Tokenizer, load_tokenizer
from loss import objective_class
from model import rotary_frequencies

if TYPE_CHECKING:
    from pretrained import Pretrained


def trusted(config: Config) -> bool | list[str]:
    """Return the code that a checkpoint may run: any with --trust-code, or else the user's own custom layers."""
    return config.trust_code or config.model.layer_names


def resolve(config: Config, saved: Checkpoint | None = None) -> tuple[Config, Tokenizer, "Pretrained | None"]:
    """Return a fully resolved copy of the config, its tokenizer, and the model that the run starts from.

    A resume or a branch takes what it can from the checkpoint `saved`, so model.init_from need no longer exist.
    """
    config = updated(config)
    init_model = None
    if saved:
        refuse_untrusted(saved.folder, saved.config.model, trusted(config))
        config.data.tokenizer = config.data.tokenizer or saved.config.data.tokenizer  # It may have come from a teacher.
    shape = None if config.model.init_from else builder_of(config.model).shape(None)
    if shape or config.model.init_from:
        from flatlm.setup import starting_model

        if shape:  # A Transformers class is trained from scratch.
            starting_model.adopt_shape(config, shape)
        else:
            init_model = starting_model.open_init_model(config, saved, trusted(config))
    resolve_lengths(config, saved)
    check_rope(config)
    adapt_to_objective(config)
    tokenizer = choose_tokenizer(config, saved, init_model)
    objective_class(config).check_setup(config, tokenizer)
    resolve_model_size(config.model, tokenizer)
    dial.apply(config)
    if init_model:
        transform_of(config).settle(tokenizer, init_model, saved)
    return config, tokenizer, init_model


def resolve_lengths(config: Config, saved: Checkpoint | None) -> None:
    model, data = config.model, config.data
    data.seq_len = data.seq_len or min(model.max_positions or 128, 1024)
    if model.positions == "learned" and data.seq_len > (model.max_positions or data.seq_len):
        raise UserError(
            f"data.seq_len is {data.seq_len}, but the model has {model.max_positions} positions. Lower data.seq_len, "
            "or raise model.max_positions and set model.strict=false"
        )
    if saved and "model.max_positions" not in config.given:
        model.max_positions = saved.config.model.max_positions
    model.max_positions = max(model.max_positions or 0, data.seq_len)
    if config.schedule.short_steps and (data.seq_len % config.schedule.short_len or data.document_attention):
        raise UserError(
            f"schedule.short_steps needs a schedule.short_len that divides data.seq_len ({data.seq_len}), "
            "and data.document_attention=false"
        )
    if data.stride and data.stride > data.seq_len:
        raise UserError(f"data.stride ({data.stride}) would skip text. Keep it within data.seq_len ({data.seq_len})")


def check_rope(config: Config) -> None:
    model = config.model
    if "model.rope_scaling" in config.given.keys() - config.inherited:
        check_scaling(model.rope_scaling)
    if model.positions == "rotary":
        rotary_frequencies(model, torch.device("cpu"))  # This raises an error for an unknown kind of RoPE scaling.


def adapt_to_objective(config: Config) -> None:
    kind, model = objective_class(config), config.model
    kind.settle_config(config)
    config.settle_rollouts()
    check_combinations(config)  # Check again, now that a custom objective's data format is known.
    if not kind.allows_dropout and (model.dropout or model.attention_dropout):
        warn(f"dropout is turned off for {config.objective}, since it would make the policy differ from its reference")
        model.dropout = model.attention_dropout = 0.0


def choose_tokenizer(config: Config, saved: Checkpoint | None, init_model: "Pretrained | None") -> Tokenizer:
    model, data = config.model, config.data
    if saved:
        tokenizer = load_tokenizer(saved.folder)
    else:
        tokenizer = from_init_model(config, init_model) if init_model else make_tokenizer(config)
        tokenizer = tokenizer.with_tokens(data.new_tokens, special=False)
    data.tokenizer = data.tokenizer or (None if model.init_from else "byte")
    tokenizer = encoder_class(config).prepare_tokenizer(config, tokenizer, init_model, is_new=not saved)
    if data.document_attention and tokenizer.eos is None:
        raise UserError(
            "data.document_attention needs an end-of-sequence token, but this tokenizer has none. Set "
            "data.document_attention=false"
        )
    model.new_rows = saved.config.model.new_rows if saved else None
    if init_model and not saved and (new := range(init_model.tokenizer.size, tokenizer.size)):
        model.new_rows = [new.start, new.stop]
        say(f"{len(new):,} new tokens: {' '.join(tokenizer.decode([i], special=True) for i in new[:20])}")
    return tokenizer


def from_init_model(config: Config, init_model: "Pretrained") -> Tokenizer:
    """Return the tokenizer of model.init_from, or data.tokenizer if that one only adds tokens to it."""
    name, own = config.data.tokenizer, init_model.tokenizer.with_tokens([])
    if name in (None, own.kind, config.model.init_from):
        return own
    if name not in ("char", "byte", "bpe"):
        if (other := make_tokenizer(config)).identity == own.identity:
            return own
        if not config.model.strict and own.backend.get_vocab().items() <= other.backend.get_vocab().items():
            return other
    raise UserError(
        f"data.tokenizer is {name}, but {config.model.init_from} has its own tokenizer. Remove data.tokenizer. With "
        "model.strict=false, you may give a tokenizer that only adds tokens to the model's"
    )


def resolve_model_size(model: ModelConfig, tokenizer: Tokenizer) -> None:
    model.vocab_size = model.vocab_size or tokenizer.size
    if model.init_from and model.vocab_size < tokenizer.size:
        if model.strict:
            raise UserError(
                f"the tokenizer has {tokenizer.size:,} tokens, but {model.init_from} has embeddings for only "
                f"{model.vocab_size:,}. Set model.strict=false to add the missing embeddings"
            )
        model.vocab_size = tokenizer.size
    is_padded = model.vocab_size > tokenizer.size and (model.init_from or model.vocab_size % 64 == 0)
    if model.vocab_size != tokenizer.size and not is_padded:
        raise UserError(
            f"model.vocab_size is {model.vocab_size:,}, but the tokenizer has {tokenizer.size:,} tokens. "
            "Set model.vocab_size=null, or pad it to a multiple of 64"
        )
    check_layer_arguments(model)
    count = sum(p.numel() for p in outline(model).parameters())
    if model.parameters not in (None, count):
        raise UserError(
            f"model.parameters says {model.parameters:,}, but this shape and tokenizer give {count:,}. "
            "If you meant to change them, set model.parameters=null"
        )
