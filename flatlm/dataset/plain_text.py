"""Records to documents of plain text, for pretraining. A document of any length is read in linear time."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from config import Source
from flatlm.common.errors import UserError
from flatlm.dataset import stats
from flatlm.dataset.examples import Piece, without_spaces
from flatlm.dataset.stats import Tally
from flatlm.sources.records import MissingColumnError, Record, listed, setting
from flatlm.tokenizer import END, Tokenizer, escape, utf8

PIECE = 2**14  # characters in one text given to the tokenizer
BATCH = 2**20  # characters in one parallel call
NEAR = 64  # characters on each side of a cut that are looked at
BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)|(?<=\w)(?=[^\w\s'])")
ANYWHERE = re.compile("")


class Stretch(NamedTuple):
    """Text that can be tokenized alone. A document's last stretch carries its size, key and fingerprint."""

    text: str
    where: str
    size: int = 0
    key: bytes | None = None
    fingerprint: bytes = b""


@dataclasses.dataclass
class PlainText:
    source: Source
    literal: bool  # whether markers such as <|endoftext|> stay text
    tally: Tally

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
                f"there is no field {name}, only: {listed(record.fields)}. Leave the file out with a glob, or to train "
                "on chats set objective=sft. If every row has its text in another field, name that, as in "
                f"{setting(self.source, 'text_field', longest)} (in eval.py, --text-field)"
            )
        text = record.fields[found[0]]
        if not isinstance(text, str | None):
            raise UserError(f"{name} is {text!r:.40}, not text. Fix the row, or set data.text_field")
        self.tally.unused |= record.fields.keys() - {found[0], ""}
        utf8(text or "")  # refuses half a character
        return text or ""

    def texts(self, records: Iterable[Record]) -> Iterator[tuple[str, bool, str]]:
        """Runs of text, whether each ends a document, and where that document starts."""
        join = self.source.join
        inside = is_file = False
        where = ""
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
            elif not (record.continues or is_file):  # a text file that is blank loses nothing
                self.tally.skip(stats.EMPTY, record)
            is_file = record.continues
        if inside:
            yield "", True, where

    def stretches(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Stretch]:
        uncut: list[str] = []  # text in which no cut was found, set aside so that it is not searched again
        rest = ""
        size = 0
        key, fingerprint = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
        for text, ends, where in self.texts(records):
            encoded = text.encode()
            key.update(encoded)
            fingerprint.update(without_spaces(encoded))
            size += len(encoded)
            *parts, rest = cut(rest + text, tokenizer)
            for part in parts:
                yield Stretch("".join([*uncut, part]), where)
                uncut = []
            if ends:
                yield Stretch("".join([*uncut, rest]), where, size, key.digest(), fingerprint.digest())
                uncut, rest, size = [], "", 0
                key, fingerprint = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
            elif len(rest) > PIECE + 2 * NEAR:
                uncut.append(rest[: -PIECE - NEAR])
                rest = rest[-PIECE - NEAR :]

    def with_markers_settled(self, stretch: Stretch, tokenizer: Tokenizer) -> Stretch:
        if self.literal:
            return stretch._replace(text=escape(stretch.text, tokenizer.markers))
        if markers := tokenizer.markers.findall(stretch.text):
            what = "markers read as control tokens (data.control_tokens=text keeps them as text)"
            self.tally.add(what, stretch.where, len(markers))
        return stretch

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        """A document gets its begin and end tokens, unless its text has them."""
        starts_document = True
        stretches = (self.with_markers_settled(stretch, tokenizer) for stretch in self.stretches(records, tokenizer))
        for batch in batches(stretches):
            for ids, stretch in zip(encode_all(tokenizer, batch), batch, strict=True):
                if starts_document and ids[: len(tokenizer.bos)].tolist() != tokenizer.bos:
                    ids = np.append(tokenizer.bos, ids)
                if stretch.key and tokenizer.eos is not None and ids[-1:].tolist() != [tokenizer.eos]:
                    ids = np.append(ids, tokenizer.eos)
                yield Piece(ids, stretch.size, stretch.key, stretch.fingerprint, stretch.where)
                starts_document = bool(stretch.key)


def within(pieces: Iterable[Piece], seq_len: int, tally: Tally) -> Iterator[Piece]:
    """The documents that fit in a row."""
    document: list[Piece] = []
    length = -1  # its last token is only a target
    for piece in pieces:
        length += len(piece.ids)
        if length <= seq_len:
            document.append(piece)
        if piece.key:
            if length <= seq_len:
                yield from document
            else:
                tally.add_long(piece.where, length)
            document, length = [], -1


def batches(stretches: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    batch: list[Stretch] = []
    characters = 0
    for stretch in stretches:
        batch.append(stretch)
        characters += len(stretch.text)
        if characters > BATCH:
            yield batch
            batch, characters = [], 0
    yield batch


def encode_all(tokenizer: Tokenizer, waiting: list[Stretch]) -> list[np.ndarray]:
    try:
        return tokenizer.encode_batch([text for text, *_ in waiting])
    except UserError as error:
        if len(waiting) == 1:
            raise UserError(f"{waiting[0].where}: {error}") from None
        return [encode_all(tokenizer, [one])[0] for one in waiting]  # to find which


def can_cut(left: str, right: str, skip: int, tokenizer: Tokenizer) -> bool:
    if tokenizer.kind in ("char", "byte"):
        return not skip and END not in left[-len(END) :] + right[: len(END)]
    return tokenizer.encode(left) + tokenizer.encode(right[skip:]) == tokenizer.encode(left + right)


def cut(text: str, tokenizer: Tokenizer) -> list[str]:
    """Long text in parts, cut only where the tokenizer is seen to give the same ids either way."""
    boundary = ANYWHERE if tokenizer.kind in ("char", "byte") else BOUNDARY
    parts = []
    start = 0
    at = PIECE
    while (found := boundary.search(text, at)) and found.start() < len(text) - NEAR:
        at = found.start()
        left = text[at - NEAR : at]
        right = text[at : at + NEAR]
        for skip in [0, 1] if right.startswith(" ") else [0]:  # SentencePiece puts the space back by itself
            if can_cut(left, right, skip, tokenizer):
                parts.append(text[start:at])
                start = at + skip
                at += PIECE
                break
        at += NEAR
    return [*parts, text[start:]]
