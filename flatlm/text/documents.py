"""Records to tokenized documents: plain text for pretraining, prompts and marked answers for the other objectives."""

import contextlib
import copy
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Config, Source
from flatlm.common.console import UserError
from flatlm.common.workers import map_on_all_cores
from flatlm.text import chat, forms
from flatlm.text.examples import Sequence, flatten
from flatlm.text.parts import Parts
from flatlm.text.readers import Record
from flatlm.text.tokenizer import Tokenizer

PIECE, BATCH = 2**14, 2**20  # characters in one text given to the tokenizer, and in one parallel call
CHUNK_RECORDS = 64  # chats that one process tokenizes at a time


class Piece(NamedTuple):
    """A document, or a part of a long one. Its last part carries the key."""

    ids: np.ndarray
    size: int  # bytes of text
    key: bytes | None  # a hash of the content. It decides order and split, so names and encodings do not
    flags: np.ndarray | None = None
    note: bytes = b""  # JSON: a group's rewards, or a prompt's other columns


class Written(NamedTuple):
    """A record whose chats are text, waiting to be tokenized."""

    exchange: forms.Exchange
    record: Record
    content: bytes
    answers: list[list[chat.Turn]]


class Encoder:
    """Turns one source's records into pieces, and counts what it had to drop or cut."""

    def __init__(self, source: Source, config: Config) -> None:
        assert config.form, "a named objective declares it when the run is set up"
        self.source = source
        self.form = config.form
        self.room = config.data.row_length + 1  # the last token is only a target
        if self.form == "prompts":
            self.room = config.data.row_length - config.rollout.max_tokens
        self.counts: Counter[str] = Counter()
        columns = [*forms.COLUMNS, *(source.columns or {}).values()]
        self.wanted = {name.lower() for name in ([str(source.text_field)] if self.form == "text" else columns)}

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        """All that decides the result, besides the source."""
        return [self.form, tokenizer.identity, None if self.form == "text" else (self.room, tokenizer.chat_template)]

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        return self.text_pieces(records, tokenizer) if self.form == "text" else self.exchange_pieces(records, tokenizer)

    def text_of(self, record: Record) -> str:
        name = str(self.source.text_field)
        found = [name] if name in record.fields else [n for n in record.fields if n.strip().lower() == name.lower()]
        if len(found) != 1:
            raise UserError(
                f"{record.where} has no field {name}, only: {', '.join(record.fields)}. "
                "Set data.text_field (in eval.py, --text-field), leave the file out with a glob, "
                "or to train on chats set objective=sft"
            )
        text = record.fields[found[0]]
        if not isinstance(text, str | None):
            raise UserError(f"{record.where}: {name} is {text!r:.40}, not text. Fix the row, or set data.text_field")
        return text or ""

    def texts(self, records: Iterable[Record]) -> Iterator[tuple[str, bool, str]]:
        """Stretches of text, whether each ends a document, and where it is."""
        join, inside, where = self.source.join, False, ""
        for record in records:
            text, where = self.text_of(record), record.where
            if join is not None and not record.continues:
                yield join + text if inside else text, False, where
                inside = True
            elif inside or (text and not text.isspace()):
                yield text, not record.continues, where
                inside = record.continues
            elif not record.continues:
                self.counts["empty rows dropped"] += 1
        if inside:
            yield "", True, where

    def text_pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        waiting: list[tuple[str, int, bytes | None, str]] = []
        rest, size, characters, hasher = "", 0, 0, hashlib.blake2b(digest_size=8)
        starts_document = True

        def flush() -> Iterator[Piece]:
            nonlocal starts_document
            for ids, (_, size, key, _) in zip(encode_all(tokenizer, waiting), waiting, strict=True):
                if starts_document and tokenizer.bos:
                    ids = np.append(tokenizer.bos, ids)
                yield Piece(np.append(ids, tokenizer.eos) if key and tokenizer.eos is not None else ids, size, key)
                starts_document = bool(key)
            waiting.clear()

        for text, ends, where in self.texts(records):
            hasher.update(encoded := utf8(text, where))
            *parts, rest = cut(rest + text, tokenizer)
            waiting += [(part, 0, None, where) for part in parts]
            size, characters = size + len(encoded), characters + len(text)
            if ends:
                waiting.append((rest, size, hasher.digest(), where))
                rest, size, hasher = "", 0, hashlib.blake2b(digest_size=8)
            if characters > BATCH:
                yield from flush()
                characters = 0
        yield from flush()

    def exchanges(self, records: Iterable[Record]) -> Iterator[tuple[forms.Exchange, Record]]:
        for record in records:
            try:
                exchange = forms.recognise(record.fields, self.source, self.form)
            except (UserError, TypeError, ValueError) as error:
                raise UserError(f"{record.where}: {error}") from None
            if exchange:
                yield exchange, record
            else:
                self.counts["empty rows dropped"] += 1

    def exchange_pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        records = iter(records)
        chunks = iter(lambda: list(itertools.islice(records, CHUNK_RECORDS)), [])
        for pieces, counts in map_on_all_cores(lambda chunk: self.encode_chunk(chunk, tokenizer), chunks):
            self.counts.update(counts)
            yield from pieces

    def encode_chunk(self, records: list[Record], tokenizer: Tokenizer) -> tuple[list[Piece], Counter[str]]:
        """This may run in another process, so what it counts is returned."""
        encoder = copy.copy(self)
        encoder.counts = Counter()
        chunk = [encoder.write(exchange, record, tokenizer) for exchange, record in encoder.exchanges(records)]
        turns = [turn for written in chunk for answer in written.answers for turn in answer]
        parts = Parts(tokenizer)
        parts.prepare(text for turn in turns for text in (turn.prompt, turn.prompt + turn.answer))
        pieces = [piece for written in chunk if (piece := encoder.exchange_piece(written, parts))]
        return pieces, encoder.counts

    def write(self, exchange: forms.Exchange, record: Record, tokenizer: Tokenizer) -> Written:
        content = utf8(json.dumps(exchange, ensure_ascii=False, sort_keys=True, default=str), record.where)
        keep_empty = self.form != "chats"  # saying nothing can be the worse answer
        with located(record):
            if self.form == "prompts":
                answers = [[chat.write_prompt(tokenizer, exchange.prompt)]]
            else:
                answers = [chat.write_turns(tokenizer, exchange.prompt, a, keep_empty) for a in exchange.answers]
        return Written(exchange, record, content, answers)

    def exchange_piece(self, written: Written, parts: Parts) -> Piece | None:
        exchange, record, content, _ = written
        with located(record):
            if self.form == "prompts":
                prompt = chat.prompt_ids(parts, written.answers[0][0])
                answers = [[Sequence(prompt, [False] * len(prompt))]]
            else:
                answers = [chat.join_turns(parts, turns) for turns in written.answers]
        answers = [[self.fit(sequence) for sequence in answer] for answer in answers]
        if not answers or not all(answers) or (self.form == "pairs" and answers[0] == answers[1]):
            self.counts["rows with nothing to learn dropped"] += 1
            return None
        self.counts["chats"] += not isinstance(exchange.prompt, str)
        note: dict[str, Any] = {"rewards": exchange.rewards} if exchange.rewards else {}
        if self.form == "prompts":
            note = {"row": record.fields | forms.renamed(record.fields, self.source) | {"prompt": exchange.prompt}}
        # Records that ask the same thing share the high half of their key, and so fall on one side of the split.
        asked = exchange.prompt or [m for m in exchange.answers[0] if "role" in m and m["role"] == "user"][:1]
        key = hashlib.blake2b(json.dumps(asked or content.hex(), sort_keys=True).encode(), digest_size=5).digest()
        key += hashlib.blake2b(content, digest_size=3).digest()
        ids, flags = flatten(answers)
        return Piece(ids, len(content), key, flags, json.dumps(note, default=str).encode() if note else b"")

    def fit(self, sequence: Sequence) -> Sequence:
        """A long prompt loses its start, down to half the row if the answer needs it. Then the answer's end goes."""
        room = self.room
        if len(sequence.ids) <= room:
            return sequence
        self.counts["long sequences cut"] += 1
        if self.form == "prompts":
            return Sequence(sequence.ids[-room:], sequence.trained[-room:])
        start = max(0, sequence.trained.index(True) - room // 2)
        if self.form == "chats":  # answers that are compared must keep the same prompt
            start = min(start, len(sequence.ids) - room)
        return Sequence(sequence.ids[start : start + room], sequence.trained[start : start + room])


@contextlib.contextmanager
def located(record: Record) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def utf8(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {text[error.start]!a} is half of a character. Fix or remove that row") from None


def encode_all(tokenizer: Tokenizer, waiting: list[tuple[str, int, bytes | None, str]]) -> list[np.ndarray]:
    try:
        return tokenizer.encode_batch([text for text, *_ in waiting])
    except UserError as error:
        if len(waiting) == 1:
            raise UserError(f"{waiting[0][3]}: {error}") from None
        return [encode_all(tokenizer, [one])[0] for one in waiting]  # to find which


BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)|(?<=\w)(?=[^\w\s'])")


def cut(text: str, tokenizer: Tokenizer) -> list[str]:
    """Long text in parts, cut only where the tokenizer is seen to give the same ids either way."""
    parts, start, at = [], 0, PIECE
    while (found := BOUNDARY.search(text, at)) and found.start() < len(text) - 64:
        at = found.start()
        left, right = text[at - 64 : at], text[at : at + 64]
        for skip in [0, 1] if right.startswith(" ") else [0]:  # SentencePiece puts the space back by itself
            if tokenizer.kind == "char" or (
                tokenizer.encode(left) + tokenizer.encode(right[skip:]) == tokenizer.encode(left + right)
            ):
                parts.append(text[start:at])
                start, at = at + skip, at + PIECE
                break
        at += 64
    return [*parts, text[start:]]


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
            raise UserError(f"every second id in {path} is 0, as if it held uint32. Set the source's `dtype`")
        hasher.update(part := part.astype(np.int32))
        yield Piece(part, len(part), hasher.digest() if start + BATCH >= len(ids) else None)
