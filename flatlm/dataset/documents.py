"""Tokenize a source's records into documents. The time is linear in a document's length, however long it is.

flatlm/posttrain/chat/encoder.py does the same for chats.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from config import Config, Source
from flatlm import extensions
from flatlm.common.console import invocation
from flatlm.common.errors import UserError
from flatlm.dataset import stats
from flatlm.dataset.token_cache import Piece
from flatlm.sources.readers import COMPRESSED
from flatlm.sources.records import MissingColumnError, Record, listed, setting
from flatlm.tokenizer import END, Tokenizer, byte_tokenizer, escape, utf8

PIECE = 2**14  # the approximate number of characters in each text passed to the tokenizer
BATCH = 256  # texts in one parallel call
FILE_PIECE = 2**20  # ids of a pre-tokenized file that are validated at a time
NEAR = 64  # characters on each side of a cut that are tokenized to check that the cut is safe
BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)|(?<=\w)(?=[^\w\s'])")
ANYWHERE = re.compile("")


class Encoder:
    """Tokenizes one source's plain text into Pieces. Afterwards, `tally` says which records were dropped or cut."""

    form = "text"
    own_characters = ""  # characters that the encoder adds to the data, which a character vocabulary must include

    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.tally = source, stats.Tally()
        self.literal = config.data.control_tokens == "text"  # whether markers such as <|endoftext|> stay text
        must_fit = config.data.layout == "documents" and stats.too_long(source, config.data) != "cut"
        self.longest_text = config.data.row_length if must_fit else None
        self.wanted = {str(source.text_field).lower()}  # readers use these columns to find a header or a record

    @staticmethod
    def prepare_tokenizer(config: Config, tokenizer: Tokenizer, init_model: Any, is_new: bool) -> Tokenizer:
        """Return the tokenizer with whatever this data needs, such as a chat template. `is_new` is False on resume."""
        if init_model:
            init_model.require_language_model()
        return tokenizer

    @staticmethod
    def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
        """Encode a prompt in the way that the training examples begin."""
        return tokenizer.encode_prompt(text)

    @staticmethod
    def warnings(counts: dict[str, int], tokenizer: Tokenizer) -> list[str]:
        """Return warnings about a tokenized training source, given its tally's counts."""
        return []

    @staticmethod
    def next_command(config: Config, tokenizer: Tokenizer, run: str, word: str) -> str:
        """Return a command that tries out the finished run. `word` is text that the tokenizer can encode, or empty."""
        return f"{invocation('generate')} {run}" + (f" --prompt {word}" if word else "")

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        """Return the settings, other than the source, that determine the tokens. They go into the cache key."""
        return [self.form, tokenizer.identity, self.literal, self.longest_text]

    def text_of(self, record: Record) -> str:
        if record.problem:
            raise UserError(record.problem)
        name = str(self.source.text_field)
        found = [name] if name in record.fields else [n for n in record.fields if n.strip().lower() == name.lower()]
        if len(found) > 1:
            raise UserError(f"two fields are named {name}. Rename one")
        if not found:
            longest = max(record.fields, key=lambda own: len(str(record.fields[own])), default=name)
            raise MissingColumnError(
                f"there is no field {name}, only: {listed(record.fields)}. Exclude the file with a glob, or set "
                "objective=sft to train on chats. If every record has its text in another field, name that field, as "
                f"in {setting(self.source, 'text_field', longest)} (in eval.py, --text-field)"
            )
        text = record.fields[found[0]]
        if not isinstance(text, str | None):
            raise UserError(f"{name} is {text!r:.40}, not text. Fix the record, or set data.text_field")
        self.tally.unused |= record.fields.keys() - {found[0], ""}
        utf8(text or "")  # raises an error on an unpaired surrogate
        return text or ""

    def texts(self, records: Iterable[Record]) -> Iterator[tuple[str, bool, str]]:
        """Yield (chunk of text, whether the chunk ends a document, the file and line where that document starts)."""
        join = self.source.join
        inside, where = False, ""
        for record in records:
            self.tally.rows += not record.continues
            try:
                text = self.text_of(record)
            except UserError as error:
                self.tally.fail(error, record)
                self.tally.refuse_if_hopeless(self.source)
                continue
            where = where if inside else record.where
            if join is not None and not record.continues:
                yield join + text if inside else text, False, where
                inside = True
            elif inside or (text and not text.isspace()):
                self.tally.keep(record)
                yield text, not record.continues, where
                inside = record.continues
            elif not record.continues:
                self.tally.skip(stats.EMPTY, record)
        if inside:
            yield "", True, where

    def vocabulary_pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        """Yield all the text that a learned vocabulary must be able to encode, as UTF-8 bytes."""
        return self.byte_pieces(records, byte_tokenizer())

    def byte_pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        """Split the text into pieces that can be tokenized independently. Each piece's `ids` are its UTF-8 bytes."""
        texts = self.texts(records)
        for first in texts:
            uncut = bytearray()  # text in which no cut was found, set aside so that it is not searched again
            rest, size = "", 0
            key, fingerprint = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
            for text, ends, where in itertools.chain([first], texts):
                key.update(encoded := text.encode())
                fingerprint.update(without_spaces(encoded))
                size += len(encoded)
                *parts, rest = cut(rest + text, tokenizer)
                for part in parts:
                    yield Piece(np.frombuffer(uncut + part.encode(), np.uint8), 0, None, where=where)
                    uncut.clear()
                if ends:
                    break
                if len(rest) > PIECE + 2 * NEAR:
                    uncut += rest[: -PIECE - NEAR].encode()
                    rest = rest[-PIECE - NEAR :]
            yield Piece(np.frombuffer(uncut + rest.encode(), np.uint8), size, key.digest(), fingerprint.digest(), where)

    def tokenized(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        """Yield the pieces as token ids. BOS and EOS are added to each document, unless its text already has them."""
        starts_document, pieces = True, self.byte_pieces(records, tokenizer)
        while batch := list(itertools.islice(pieces, BATCH)):
            texts = [piece.ids.tobytes().decode() for piece in batch]
            texts = [escape(text, tokenizer.markers) for text in texts] if self.literal else texts
            encoded = tokenizer.encode_batch(texts, [piece.where for piece in batch])
            for piece, text, ids in zip(batch, texts, encoded, strict=True):
                if markers := tokenizer.markers.findall(text):
                    self.tally.add(stats.MARKERS, piece.where, len(markers))
                if starts_document and ids[: len(tokenizer.bos)].tolist() != tokenizer.bos:
                    ids = np.append(tokenizer.bos, ids)
                if piece.key and tokenizer.eos is not None and ids[-1:].tolist() != [tokenizer.eos]:
                    ids = np.append(ids, tokenizer.eos)
                yield piece._replace(ids=ids)
                starts_document = bool(piece.key)

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        """Yield the tokenized pieces. If each document must fit in one sequence, drop those that are too long."""
        if not self.longest_text:
            yield from self.tokenized(records, tokenizer)
            return
        document: list[Piece] = []
        length = -1  # a document's last token is a target but not an input
        for piece in self.tokenized(records, tokenizer):
            length += len(piece.ids)
            document = [*document, piece] if length <= self.longest_text else []
            if piece.key:
                yield from document
                if not document:
                    self.tally.add_long(piece.where, length)
                document, length = [], -1


def encoder_class(config: Config) -> type[Encoder]:
    return extensions.encoder(config) or Encoder


def make_encoder(source: Source, config: Config) -> Encoder:
    return encoder_class(config)(source, config)


def without_spaces(text: bytes) -> bytes:
    return text.translate(None, b" \t\r\n\v\f")


def can_cut(left: str, right: str, skip: int, tokenizer: Tokenizer) -> bool:
    if tokenizer.kind in ("char", "byte"):
        return not skip and END not in left[-len(END) :] + right[: len(END)]
    return tokenizer.encode(left) + tokenizer.encode(right[skip:]) == tokenizer.encode(left + right)


def cut(text: str, tokenizer: Tokenizer) -> list[str]:
    """Split a long text into parts, only at points where splitting is checked not to change the token ids."""
    boundary = ANYWHERE if tokenizer.kind in ("char", "byte") else BOUNDARY
    parts, start, at = [], 0, PIECE
    while (found := boundary.search(text, at)) and found.start() < len(text) - NEAR:
        at = found.start()
        left, right = text[at - NEAR : at], text[at : at + NEAR]
        for skip in [0, 1] if right.startswith(" ") else [0]:  # SentencePiece puts the space back by itself
            if can_cut(left, right, skip, tokenizer):
                parts.append(text[start:at])
                start, at = at + skip, at + PIECE
                break
        at += NEAR
    return [*parts, text[start:]]


def token_file_pieces(path: Path, source: Source, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yield the ids of a pre-tokenized file: a .bin from nanoGPT or llm.c, or a .npy."""
    if path.suffix.lower() in COMPRESSED:
        raise UserError(f"{path} is compressed, but a file of token ids must be memory-mapped. Decompress it")
    try:
        if path.suffix.lower() == ".npy":
            ids = np.load(path, mmap_mode="r", allow_pickle=False).reshape(-1)
        else:
            header = 1024 * (np.fromfile(path, "<i4", count=1).tolist() in ([20240520], [20240801]))
            ids = np.memmap(path, source.dtype or ("uint16" if tokenizer.size <= 2**16 else "uint32"), "r", header)
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not an array of token ids ({error}). Check the source's `dtype`") from None
    hasher = hashlib.blake2b(digest_size=8)
    for start in range(0, len(ids), FILE_PIECE):
        part = ids[start : start + FILE_PIECE]
        if ids.dtype.kind not in "iu" or part.min() < 0 or part.max() >= tokenizer.size:
            raise UserError(
                f"{path} holds {ids.dtype} values up to {part.max()}, but the tokenizer has {tokenizer.size} ids. "
                "Set data.tokenizer to the one that made the file"
            )
        if ids.dtype == np.uint16 and not source.dtype and len(part) > 64 and not part[1::2].any():
            advice = setting(source, "dtype", "uint32")
            raise UserError(f"every second id in {path} is 0, so the file probably holds uint32. Add {advice}")
        hasher.update(part := part.astype(np.int32))
        key = hasher.digest() if start + FILE_PIECE >= len(ids) else None
        yield Piece(part, len(part), key, hasher.digest(), str(path))
