"""A source's records to tokenized documents. flatlm/posttrain/chat/encoder.py does the same for conversations."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from config import Config, Source
from flatlm import extensions
from flatlm.common.errors import UserError
from flatlm.dataset import stats
from flatlm.dataset.examples import Piece
from flatlm.dataset.plain_text import BATCH, PlainText, within
from flatlm.sources.records import Record, setting
from flatlm.tokenizer import Tokenizer, byte_tokenizer


class Encoder:
    """Turns one source's plain text into pieces. Once those are spent, `tally` says what it dropped or cut."""

    form = "text"
    own_characters = ""  # that it writes around the data, and that a character vocabulary must therefore have

    def __init__(self, source: Source, config: Config) -> None:
        self.tally = stats.Tally()
        self.plain = PlainText(source, config.data.control_tokens == "text", self.tally)
        must_fit = config.data.layout == "documents" and stats.too_long(source, config.data) != "cut"
        self.longest_text = config.data.row_length if must_fit else None
        self.wanted = {str(source.text_field).lower()}  # the columns by which a reader knows a header or a row

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        """All that decides the result, besides the source."""
        return [self.form, tokenizer.identity, self.plain.literal, [self.longest_text]]

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        pieces = self.plain.pieces(records, tokenizer)
        return within(pieces, self.longest_text, self.tally) if self.longest_text else pieces

    def vocabulary_pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        """All that a vocabulary must be able to spell. A piece's ids are its text's UTF-8 bytes."""
        for text, where, size, key, fingerprint in self.plain.stretches(records, byte_tokenizer()):
            yield Piece(np.frombuffer(text.encode(), np.uint8), size, key, fingerprint, where)


def make_encoder(source: Source, config: Config) -> Encoder:
    chats = extensions.chats(config)
    return (chats.ChatEncoder if chats else Encoder)(source, config)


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
