"""Rows to tokenized documents: plain text for pretraining, prompts and marked answers for the other objectives."""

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

import chat
import forms
from config import Config, Source
from console import UserError
from parts import Parts
from readers import Row
from tokenizer import Tokenizer
from workers import map_on_all_cores

PIECE, BATCH = 2**14, 2**20  # characters in one text given to the tokenizer, and in one parallel call
CHUNK_ROWS = 64  # chats that one process tokenizes at a time
TRAINED, NEW_SEQUENCE, NEW_ANSWER = 1, 2, 4  # bits of a token's flags
FORMS = {
    "pretrain": "text",
    "sft": "sft",
    "dpo": "dpo",
    "grpo": "grpo",
    "online_grpo": "prompt",
    "online_dpo": "prompt",
}


class Piece(NamedTuple):
    """A document, or a part of a long one. Its last part carries the key."""

    ids: np.ndarray
    size: int  # bytes of text
    key: bytes | None  # a hash of the content. It decides order and split, so names and encodings do not
    flags: np.ndarray | None = None
    note: bytes = b""  # JSON: a group's rewards, or a prompt's other columns


class Written(NamedTuple):
    """A row whose chats are text, waiting to be tokenized."""

    exchange: forms.Exchange
    row: Row
    content: bytes
    answers: list[list[chat.Turn]]


class Encoder:
    """Turns one source's rows into pieces, and counts what it had to drop or cut."""

    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.form = source, FORMS[config.objective]
        self.room = config.data.row_length + 1  # the last token is only a target
        if self.form == "prompt":
            self.room = config.data.row_length - config.rollout.max_tokens
        self.counts: Counter[str] = Counter()
        columns = [*forms.COLUMNS, *(source.columns or {}).values()]
        self.wanted = {name.lower() for name in ([str(source.text_field)] if self.form == "text" else columns)}

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        """All that decides the result, besides the source."""
        return [self.form, tokenizer.identity, None if self.form == "text" else (self.room, tokenizer.chat_template)]

    def pieces(self, rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Piece]:
        return self.text_pieces(rows, tokenizer) if self.form == "text" else self.exchange_pieces(rows, tokenizer)

    def text_of(self, row: Row) -> str:
        name = str(self.source.text_field)
        found = [name] if name in row.fields else [n for n in row.fields if n.strip().lower() == name.lower()]
        if len(found) != 1:
            raise UserError(
                f"{row.where} has no field {name}, only: {', '.join(row.fields)}. "
                "Set data.text_field (in eval.py, --text-field), leave the file out with a glob, "
                "or to train on chats set objective=sft"
            )
        text = row.fields[found[0]]
        if not isinstance(text, str | None):
            raise UserError(f"{row.where}: {name} is {text!r:.40}, not text. Fix the row, or set data.text_field")
        return text or ""

    def texts(self, rows: Iterable[Row]) -> Iterator[tuple[str, bool, str]]:
        """Stretches of text, whether each ends a document, and where it is."""
        join, inside, where = self.source.join, False, ""
        for row in rows:
            text, where = self.text_of(row), row.where
            if join is not None and not row.continues:
                yield join + text if inside else text, False, where
                inside = True
            elif inside or (text and not text.isspace()):
                yield text, not row.continues, where
                inside = row.continues
            elif not row.continues:
                self.counts["empty rows dropped"] += 1
        if inside:
            yield "", True, where

    def text_pieces(self, rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Piece]:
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

        for text, ends, where in self.texts(rows):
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

    def exchanges(self, rows: Iterable[Row]) -> Iterator[tuple[forms.Exchange, Row]]:
        for row in rows:
            try:
                exchange = forms.recognise(row.fields, self.source, self.form)
            except (UserError, TypeError, ValueError) as error:
                raise UserError(f"{row.where}: {error}") from None
            if exchange:
                yield exchange, row
            else:
                self.counts["empty rows dropped"] += 1

    def exchange_pieces(self, rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Piece]:
        rows = iter(rows)
        chunks = iter(lambda: list(itertools.islice(rows, CHUNK_ROWS)), [])
        for pieces, counts in map_on_all_cores(lambda chunk: self.encode_chunk(chunk, tokenizer), chunks):
            self.counts.update(counts)
            yield from pieces

    def encode_chunk(self, rows: list[Row], tokenizer: Tokenizer) -> tuple[list[Piece], Counter[str]]:
        """This may run in another process, so what it counts is returned."""
        encoder = copy.copy(self)
        encoder.counts = Counter()
        chunk = [encoder.write(exchange, row, tokenizer) for exchange, row in encoder.exchanges(rows)]
        turns = [turn for written in chunk for answer in written.answers for turn in answer]
        parts = Parts(tokenizer)
        parts.prepare(text for turn in turns for text in (turn.prompt, turn.prompt + turn.answer))
        pieces = [piece for written in chunk if (piece := encoder.exchange_piece(written, parts))]
        return pieces, encoder.counts

    def write(self, exchange: forms.Exchange, row: Row, tokenizer: Tokenizer) -> Written:
        content = utf8(json.dumps(exchange, ensure_ascii=False, sort_keys=True, default=str), row.where)
        keep_empty = self.form != "sft"  # saying nothing can be the worse answer
        with located(row):
            if self.form == "prompt":
                answers = [[chat.write_prompt(tokenizer, exchange.prompt)]]
            else:
                answers = [chat.write_turns(tokenizer, exchange.prompt, a, keep_empty) for a in exchange.answers]
        return Written(exchange, row, content, answers)

    def exchange_piece(self, written: Written, parts: Parts) -> Piece | None:
        exchange, row, content, _ = written
        with located(row):
            if self.form == "prompt":
                prompt = chat.prompt_ids(parts, written.answers[0][0])
                answers = [[chat.Sequence(prompt, [False] * len(prompt))]]
            else:
                answers = [chat.join_turns(parts, turns) for turns in written.answers]
        answers = [[self.fit(sequence) for sequence in answer] for answer in answers]
        if not answers or not all(answers) or (self.form == "dpo" and answers[0] == answers[1]):
            self.counts["rows with nothing to learn dropped"] += 1
            return None
        self.counts["chats"] += not isinstance(exchange.prompt, str)
        note: dict[str, Any] = {"rewards": exchange.rewards} if exchange.rewards else {}
        if self.form == "prompt":
            note = {"row": row.fields | forms.renamed(row.fields, self.source) | {"prompt": exchange.prompt}}
        # Rows that ask the same thing share the high half of their key, and so fall on one side of the split.
        asked = exchange.prompt or [m for m in exchange.answers[0] if "role" in m and m["role"] == "user"][:1]
        key = hashlib.blake2b(json.dumps(asked or content.hex(), sort_keys=True).encode(), digest_size=5).digest()
        key += hashlib.blake2b(content, digest_size=3).digest()
        ids, flags = flatten(answers)
        return Piece(ids, len(content), key, flags, json.dumps(note, default=str).encode() if note else b"")

    def fit(self, sequence: chat.Sequence) -> chat.Sequence:
        """A long prompt loses its start, down to half the row if the answer needs it. Then the answer's end goes."""
        room = self.room
        if len(sequence.ids) <= room:
            return sequence
        self.counts["long sequences cut"] += 1
        if self.form == "prompt":
            return chat.Sequence(sequence.ids[-room:], sequence.trained[-room:])
        start = max(0, sequence.trained.index(True) - room // 2)
        if self.form == "sft":  # answers that are compared must keep the same prompt
            start = min(start, len(sequence.ids) - room)
        return chat.Sequence(sequence.ids[start : start + room], sequence.trained[start : start + room])


@contextlib.contextmanager
def located(row: Row) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from None


def flatten(answers: list[list[chat.Sequence]]) -> tuple[np.ndarray, np.ndarray]:
    """Every sequence of a row end to end, with flags that say where each starts and what is trained."""
    flags = []
    for answer in answers:
        for index, sequence in enumerate(answer):
            flags.append(np.array(sequence.trained, np.uint8) * TRAINED)
            flags[-1][0] = NEW_SEQUENCE | NEW_ANSWER if index == 0 else NEW_SEQUENCE
    return np.array([i for answer in answers for s in answer for i in s.ids], np.int32), np.concatenate(flags)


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
