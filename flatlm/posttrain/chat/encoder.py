"""What the core asks of chats: their encoder, their template and its special tokens, and the ids of a prompt."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from config import Config, DataConfig, Source
from flatlm.dataset.corpora import token_files
from flatlm.dataset.documents import Encoder
from flatlm.dataset.examples import Piece
from flatlm.posttrain.chat import columns, formats, loss_mask
from flatlm.posttrain.chat.conversations import Conversations
from flatlm.posttrain.chat.formats import Exchange
from flatlm.posttrain.chat.messages import REASONING, with_tools
from flatlm.posttrain.chat.template import DEFAULT_TEMPLATE, render, try_render
from flatlm.posttrain.chat.template_probe import QUESTION, REPLY, adapt
from flatlm.sources import sources
from flatlm.sources.records import Record
from flatlm.tokenizer import ESCAPE, Tokenizer, byte_tokenizer
from pretrained import Pretrained

HEADINGS = "System:\nUser:\nAssistant:\nTool:\n"  # what the default template writes around plain messages
MARKER = re.compile(r"<[|｜][^\s<>]+[|｜]>|<[a-z]+_of_[a-z]+>|\[/?[A-Z_]{3,}\]")  # <|im_end|>, <end_of_turn>, [INST]


class ChatEncoder(Encoder):
    """Turns one source's records into chats, pairs, groups or prompts."""

    own_characters = HEADINGS

    def __init__(self, source: Source, config: Config) -> None:
        assert config.form, "a named objective declares it when the run is set up"
        super().__init__(source, config)
        self.form = config.form
        self.conversations = Conversations(source, config, self.tally)
        columns.check_names(source, self.form)
        self.wanted = columns.wanted(source)

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        own = [*self.conversations.settings(), tokenizer.chat_template]
        return [self.form, tokenizer.identity, self.plain.literal, own]

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        return self.conversations.pieces(records, tokenizer)

    def exchanges(self, records: Iterable[Record]) -> Iterator[tuple[Exchange, Record]]:
        return self.conversations.exchanges(records)

    def vocabulary_pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        writer = byte_tokenizer()
        writer.chat_template = DEFAULT_TEMPLATE
        for exchange, record in self.exchanges(records):
            with self.conversations.dropping(record):
                text = "\n".join(spelled(part, writer) for part in (exchange.prompt, *exchange.answers))
                yield self.conversations.identified(np.frombuffer(text.encode(), np.uint8), exchange, record)


def spelled(part: Any, writer: Tokenizer) -> str:
    if isinstance(part, str):
        return part
    if any(message.get(name) for message in part for name in ("tools", "tool_calls", *REASONING)):
        return render(writer, adapt(writer, part)).replace(ESCAPE, "")
    return "\n".join(message["content"] for message in part)


def form_of(data: DataConfig) -> str:
    """Text if the first record has the text field, and otherwise what its columns suggest."""
    source, root = sources.training_sources(data)[0], sources.cache_folder(data)
    if token_files(source, root):
        return "text"
    first = next(sources.read_records(source, {*formats.COLUMNS, data.text_field.lower()}, root, sources.ignore), None)
    names = {name.lower() for name in first.fields} if first else set()
    if data.text_field.lower() in names or not names & formats.COLUMNS:
        return "text"
    return "pairs" if names & {"chosen", *(chosen for chosen, _ in formats.PAIRS)} else "chats"


def with_template(config: Config, tokenizer: Tokenizer, origin: Pretrained | None, is_new: bool) -> Tokenizer:
    """Give the tokenizer its chat template and, in a new run, that template's markers as special tokens."""
    loss_mask.set_template(tokenizer, config.data)
    if is_new:
        tokenizer = tokenizer.with_tokens(markers(config, tokenizer, origin))
        loss_mask.set_template(tokenizer, config.data)  # One of them may end a turn.
    return tokenizer


def markers(config: Config, tokenizer: Tokenizer, origin: Pretrained | None) -> list[str]:
    """What becomes a special token because the chat template frames its turns with it."""
    written = MARKER.findall(example_chats(tokenizer))
    end_of_turn = try_render(tokenizer, [QUESTION, REPLY]).rpartition(REPLY["content"])[2]
    found = [token for token in config.data.new_tokens if token in written or token in end_of_turn]
    if origin and not config.model.strict:
        found += [token for token in written if tokenizer.backend.token_to_id(token) is None]
    return found


def example_chats(tokenizer: Tokenizer) -> str:
    system = {"role": "system", "content": "a"}
    return try_render(tokenizer, [QUESTION, REPLY]) + try_render(tokenizer, [system, QUESTION, REPLY])


def encode_question(tokenizer: Tokenizer, text: str) -> list[int]:
    return loss_mask.encode_prompt(tokenizer, [{"role": "user", "content": text}])


def encode_chats(tokenizer: Tokenizer, chats: list[Any], tools: Any) -> list[list[int]]:
    """Return the prompt of each chat, which is a list of messages or the text of a first one."""
    loss_mask.set_template(tokenizer, DataConfig())
    messages = [[{"role": "user", "content": chat}] if isinstance(chat, str) else chat for chat in chats]
    return [loss_mask.encode_prompt(tokenizer, with_tools(chat, tools)) for chat in messages]
