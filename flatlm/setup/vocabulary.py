"""A run's tokenizer: where it comes from, the tokens that are added to it, and which of them LoRA trains."""

import re

from config import Config
from flatlm.common.console import say
from flatlm.common.errors import UserError
from flatlm.dataset.corpora import make_tokenizer
from flatlm.models import surgery
from flatlm.models.checkpoint import SCORE_ROW, Checkpoint
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.template import try_render
from flatlm.posttrain.chat.template_probe import QUESTION, REPLY
from flatlm.tokenizer import Tokenizer, load_tokenizer
from pretrained import Pretrained

MARKER = re.compile(r"<[|｜][^\s<>]+[|｜]>|<[a-z]+_of_[a-z]+>|\[/?[A-Z_]{3,}\]")  # <|im_end|>, <end_of_turn>, [INST]


def choose_tokenizer(config: Config, saved: Checkpoint | None, origin: Pretrained | None) -> Tokenizer:
    model, data = config.model, config.data
    if origin and config.form != "ranked":
        origin.require_language_model()
    if saved:
        tokenizer = load_tokenizer(saved.folder)
    else:
        tokenizer = from_origin(config, origin) if origin else make_tokenizer(config)
        tokenizer = tokenizer.with_tokens(data.new_tokens, special=False)
    data.tokenizer = data.tokenizer or (None if model.init_from else "byte")
    if config.form != "text":
        loss_mask.set_template(tokenizer, data)
        if not saved:
            tokenizer = tokenizer.with_tokens(markers(config, tokenizer, origin))
            loss_mask.set_template(tokenizer, data)  # one of them may end a turn
    if data.document_attention and tokenizer.eos is None:
        raise UserError("data.document_attention needs an end token, and this tokenizer has none. Turn it off")
    model.new_rows = saved.config.model.new_rows if saved else None
    if origin and not saved and (new := range(origin.tokenizer.size, tokenizer.size)):
        model.new_rows = [new.start, new.stop]
        say(f"{len(new):,} new tokens: {' '.join(tokenizer.decode([i], special=True) for i in new[:20])}")
    return tokenizer


def markers(config: Config, tokenizer: Tokenizer, origin: Pretrained | None) -> list[str]:
    """What becomes a special token because the chat template frames its turns with it."""
    written = MARKER.findall(probe(tokenizer))
    end_of_turn = try_render(tokenizer, [QUESTION, REPLY]).rpartition(REPLY["content"])[2]
    found = [token for token in config.data.new_tokens if token in written or token in end_of_turn]
    if origin and not config.model.strict:
        found += [token for token in written if tokenizer.backend.token_to_id(token) is None]
    return found


def from_origin(config: Config, origin: Pretrained) -> Tokenizer:
    """Its own, or the one that data.tokenizer names if that only adds to it."""
    name, own = config.data.tokenizer, origin.tokenizer.with_tokens([])
    if name in (None, own.kind, config.model.init_from):
        return own
    if name not in ("char", "byte", "bpe"):
        if (other := make_tokenizer(config)).identity == own.identity:
            return own
        if not config.model.strict and own.backend.get_vocab().items() <= other.backend.get_vocab().items():
            return other
    raise UserError(
        f"data.tokenizer is {name}, but {config.model.init_from} has its own. Remove that key. "
        "With model.strict=false, a tokenizer that only adds tokens will do"
    )


def probe(tokenizer: Tokenizer) -> str:
    system = {"role": "system", "content": "a"}
    return try_render(tokenizer, [QUESTION, REPLY]) + try_render(tokenizer, [system, QUESTION, REPLY])


def settle_adapted_tokens(config: Config, tokenizer: Tokenizer, origin: Pretrained, saved: Checkpoint | None) -> None:
    """lora.tokens becomes the ids whose rows of the embedding and head are trained with the adapters."""
    fates = {} if config.model.strict else surgery.fates(origin.config, config.model)
    for name, fate in fates.items():
        if fate == surgery.NEW or (fate == surgery.GROWN and name not in surgery.BY_TOKEN):
            raise UserError(f"LoRA would leave the new {name} untrained. Set lora.rank=0, and use model.freeze")
    ids = set(map(int, saved.config.lora.tokens or [])) if saved else untrained_tokens(config, tokenizer, origin)
    for token in config.lora.tokens or []:
        number = token if isinstance(token, int) else tokenizer.backend.token_to_id(token)
        if number is None or not 0 <= number < tokenizer.size:
            raise UserError(f"lora.tokens has {token!r}, which is not a token. Add it with data.new_tokens")
        ids.add(number)
    config.lora.tokens = [*sorted(ids)] or None


def untrained_tokens(config: Config, tokenizer: Tokenizer, origin: Pretrained) -> set[int]:
    """Find the new tokens, the special tokens of a chat template that the base was not trained on, and a reward's head.

    Their rows are alike, or were never a target. With those frozen, a model may never learn to end its turn.
    """
    ids = set(range(min(origin.tokenizer.size, origin.config.vocab_size or 0), tokenizer.size))
    ids |= {tokenizer.added[token] for token in config.data.new_tokens if token in tokenizer.added}
    if config.form == "ranked":
        ids.add(SCORE_ROW)
    if config.form != "text":
        written = tokenizer.special_ids & {*tokenizer.encode(probe(tokenizer))}
        taught = origin.tokenizer.encode(probe(origin.tokenizer)) if origin.tokenizer.chats else []
        ids |= written - {*taught} - ({*tokenizer.bos} - tokenizer.stop_ids)
    return ids
