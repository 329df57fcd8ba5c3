"""A run's tokenizer: where it comes from, and the tokens that are added to it."""

from config import Config
from flatlm import extensions
from flatlm.common.console import say
from flatlm.common.errors import UserError
from flatlm.dataset.corpora import make_tokenizer
from flatlm.models.checkpoint import Checkpoint
from flatlm.tokenizer import Tokenizer, load_tokenizer
from pretrained import Pretrained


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
    if chats := extensions.chats(config):
        tokenizer = chats.with_template(config, tokenizer, origin, is_new=not saved)
    if data.document_attention and tokenizer.eos is None:
        raise UserError("data.document_attention needs an end token, and this tokenizer has none. Turn it off")
    model.new_rows = saved.config.model.new_rows if saved else None
    if origin and not saved and (new := range(origin.tokenizer.size, tokenizer.size)):
        model.new_rows = [new.start, new.stop]
        say(f"{len(new):,} new tokens: {' '.join(tokenizer.decode([i], special=True) for i in new[:20])}")
    return tokenizer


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
