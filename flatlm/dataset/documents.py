"""A source's records to tokenized documents: plain text for pretraining, conversations for the other objectives."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from config import Config, Source
from flatlm.common.errors import UserError
from flatlm.dataset import stats
from flatlm.dataset.examples import Piece
from flatlm.dataset.plain_text import BATCH, PlainText, within
from flatlm.posttrain.chat import columns
from flatlm.posttrain.chat.conversations import Conversations
from flatlm.posttrain.chat.formats import Exchange
from flatlm.posttrain.chat.messages import REASONING
from flatlm.posttrain.chat.template import DEFAULT_TEMPLATE, render
from flatlm.posttrain.chat.template_probe import adapt
from flatlm.sources.records import Record, setting
from flatlm.tokenizer import ESCAPE, Tokenizer, byte_tokenizer

HEADINGS = "System:\nUser:\nAssistant:\nTool:\n"  # what the default template writes around plain messages


class Encoder:
    """Turns one source's records into pieces. Once those are spent, `tally` says what it dropped or cut."""

    def __init__(self, source: Source, config: Config) -> None:
        assert config.form, "a named objective declares it when the run is set up"
        self.form = config.form
        self.tally = stats.Tally()
        self.plain = PlainText(source, config.data.control_tokens == "text", self.tally)
        self.conversations = Conversations(source, config, self.tally)
        must_fit = config.data.layout == "documents" and stats.too_long(source, config.data) != "cut"
        self.longest_text = config.data.row_length if must_fit else None
        self.wanted = {str(source.text_field).lower()}  # the columns by which a reader knows a header or a row
        if self.form != "text":
            columns.check_names(source, self.form)
            self.wanted = columns.wanted(source)

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        """All that decides the result, besides the source."""
        own = [self.longest_text] if self.form == "text" else [*self.conversations.settings(), tokenizer.chat_template]
        return [self.form, tokenizer.identity, self.plain.literal, own]

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        if self.form != "text":
            return self.conversations.pieces(records, tokenizer)
        pieces = self.plain.pieces(records, tokenizer)
        return within(pieces, self.longest_text, self.tally) if self.longest_text else pieces

    def exchanges(self, records: Iterable[Record]) -> Iterator[tuple[Exchange, Record]]:
        return self.conversations.exchanges(records)

    def vocabulary_pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        """All that a vocabulary must be able to spell. A piece's ids are its text's UTF-8 bytes."""
        writer = byte_tokenizer()
        if self.form == "text":
            for text, where, size, key, fingerprint in self.plain.stretches(records, writer):
                yield Piece(np.frombuffer(text.encode(), np.uint8), size, key, fingerprint, where)
            return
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


def token_file_pieces(path: Path, source: Source, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Ids that were tokenized elsewhere: nanoGPT's and llm.c's .bin, or .npy."""
    try:
        if path.suffix.lower() == ".npy":
            ids = np.load(path, mmap_mode="r", allow_pickle=False).reshape(-1)
        else:
            header = 1024 * (np.fromfile(path, "<i4", count=1).tolist() in ([20240520], [20240801]))
            ids = np.memmap(path, source.dtype or ("uint16" if tokenizer.size <= 2**16 else "uint32"), "r", header)
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not an array of token ids ({error}). Check the source's `dtype`") from None
    hasher = hashlib.blake2b(digest_size=8)
    for start in range(0, len(ids), BATCH):
        part = ids[start : start + BATCH]
        if ids.dtype.kind not in "iu" or part.min() < 0 or part.max() >= tokenizer.size:
            raise UserError(
                f"{path} holds {ids.dtype} values up to {part.max()}, but the tokenizer has {tokenizer.size} ids. "
                "Set data.tokenizer to the one that made the file"
            )
        if ids.dtype == np.uint16 and not source.dtype and len(part) > 64 and not part[1::2].any():
            advice = setting(source, "dtype", "uint32")
            raise UserError(f"every second id in {path} is 0, as if it held uint32. Say so: {advice}")
        hasher.update(part := part.astype(np.int32))
        key = hasher.digest() if start + BATCH >= len(ids) else None
        yield Piece(part, len(part), key, hasher.digest(), str(path))
