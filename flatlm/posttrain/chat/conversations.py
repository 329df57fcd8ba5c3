"""Records to prompts and answers with a loss mask, for every objective but pretraining."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from config import Config, Source
from flatlm.common.errors import UserError
from flatlm.dataset import stats
from flatlm.dataset.examples import Piece, Sequence, flatten, without_spaces
from flatlm.dataset.stats import Tally
from flatlm.posttrain.chat import columns, formats, loss_mask, old_rules
from flatlm.posttrain.chat.batch_encode import Parts
from flatlm.posttrain.chat.formats import Exchange
from flatlm.posttrain.chat.messages import function_of, split_reasoning, split_tools, structured, without_nulls
from flatlm.posttrain.chat.workers import map_on_all_cores
from flatlm.sources.records import Record
from flatlm.tokenizer import Tokenizer, escape, utf8

CHUNK_RECORDS = 64  # chats that one process tokenizes at a time
MAX_REPEATS = 64  # times data.seq_len: the tokens of a chat whose turns are each a sequence with its own whole prompt
COLUMNAR = re.compile(r"\.(parquet|arrow|feather)\b", re.IGNORECASE)


class Written(NamedTuple):
    """A record whose chats are text, waiting to be tokenized."""

    exchange: Exchange
    record: Record
    answers: list[list[loss_mask.Turn]]


@dataclasses.dataclass
class Conversations:
    source: Source
    config: Config
    tally: Tally
    labels: formats.Labels = dataclasses.field(default_factory=formats.Labels)

    def __post_init__(self) -> None:
        data = self.config.data
        self.form = str(self.config.form)
        self.cuts = stats.too_long(self.source, data) == "cut"
        self.is_old = data.row_rules == 1
        self.room = data.row_length + 1  # tokens in a sequence. The last is only a target
        if self.form == "prompts":
            self.room = data.row_length - self.config.rollout.max_tokens
        self.needs_prompt = not (self.form == "prompts" and self.config.rollout.environment)

    def settings(self) -> list[Any]:
        data = self.config.data
        return [self.room, data.row_length, self.cuts, self.is_old, self.needs_prompt, data.allow_omissions]

    @contextlib.contextmanager
    def dropping(self, record: Record) -> Iterator[None]:
        try:
            yield
        except (UserError, TypeError, ValueError) as error:  # the last two come from values of the wrong shape
            self.tally.fail(error, record)

    def exchanges(self, records: Iterable[Record]) -> Iterator[tuple[Exchange, Record]]:
        for record in records:
            self.tally.rows += 1
            with self.dropping(record):
                if record.problem:
                    raise UserError(record.problem)
                row = columns.renamed(unpadded(record), self.source, keep_originals=self.is_old)
                parts = formats.unnested(row)
                self.tally.rows += len(parts) - 1
                for fields in parts:
                    yield from ((exchange, record) for exchange in self.take(fields, record))

    def take(self, fields: dict[str, Any], record: Record) -> list[Exchange]:
        """What is left in `fields` afterwards was not used."""
        if self.form == "chats" and not self.labels.take(fields, numbers_count=not self.is_old):
            self.tally.add("rows labelled false dropped", record.where)
            return []
        if not self.needs_prompt and all(formats.is_empty(fields.get(name)) for name in formats.PROMPTS):
            return [Exchange([{"role": "user", "content": ""}], [], [])]  # the environment supplies it
        names = set(fields)
        exchanges = formats.take_exchanges(fields, self.form)
        if not exchanges:
            self.tally.skip(stats.EMPTY, record)
        elif self.config.data.row_rules > 2:
            exchanges = formats.with_choices(exchanges, fields)
            exchanges = formats.with_margin(exchanges, fields) if self.form == "ranked" else exchanges
            exchanges = [exchange for exchange in exchanges if not self.skips(exchange, record)]
        if self.form != "prompts":  # whose other columns go to the rewards
            unused = {name for name, value in fields.items() if name and not formats.is_empty(value)}
            if exchanges and not self.is_old and (passed_over := unused & columns.mapping(self.source).keys()):
                raise columns.passed_over(passed_over, names - fields.keys(), self.source)
            self.tally.unused |= unused
        return exchanges

    def skips(self, exchange: Exchange, record: Record) -> bool:
        """Whether a row has nothing to learn whatever the tokenizer, so that its length and its words do not count."""
        if self.form in ("pairs", "ranked") and exchange.answers[0] == exchange.answers[1]:
            self.tally.add(stats.NOTHING_TO_LEARN, record.where)
        elif self.form == "chats" and not has_answer(exchange):
            self.tally.skip(stats.NOTHING_TO_LEARN, record, columns.of_question(self.source))
        else:
            return False
        return True

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        records = iter(records)
        chunks = iter(lambda: list(itertools.islice(records, CHUNK_RECORDS)), [])
        for pieces, tally, labels in map_on_all_cores(lambda chunk: self.encode_chunk(chunk, tokenizer), chunks):
            self.tally.merge(tally)
            self.tally.refuse_if_hopeless(self.source)
            self.labels.merge(labels)
            yield from pieces
        self.labels.refuse_classes(self.source)

    def encode_chunk(self, records: list[Record], tokenizer: Tokenizer) -> tuple[list[Piece], Tally, formats.Labels]:
        """This may run in another process, so what it counts is returned."""
        own = Conversations(self.source, self.config, Tally())
        chunk = []
        for exchange, record in own.exchanges(records):
            with own.dropping(record):
                chunk.append(own.write(exchange, record, tokenizer))
        turns = [turn for written in chunk for answer in written.answers for turn in answer]
        parts = Parts(tokenizer)
        parts.prepare(text for turn in turns for text in (turn.prompt, turn.prompt + turn.answer))
        pieces = []
        for written in chunk:
            with own.dropping(written.record):
                if piece := own.piece(written, parts):
                    pieces.append(piece)
        return pieces, own.tally, own.labels

    def write(self, exchange: Exchange, record: Record, tokenizer: Tokenizer) -> Written:
        content_of(exchange)  # refuses half a character, which would fail the tokenizer for the whole chunk
        prompt, answers, _ = exchange
        if self.is_old:
            old_rules.refuse_newly_readable(columns.renamed(record.fields, self.source), self.form, tokenizer)
            answers = [old_rules.without_loss_weights(answer) for answer in answers]
        if self.config.data.control_tokens == "text" and isinstance(prompt, str):  # in messages they always stay text
            prompt, *answers = [escape(text, tokenizer.markers) for text in (prompt, *answers)]
        if self.form == "prompts":
            turns = [[loss_mask.write_prompt(tokenizer, prompt)]]
        elif self.form == "ranked":
            turns = [[loss_mask.write_prompt(tokenizer, prompt + answer, is_whole=True)] for answer in answers]
        else:
            keep_empty = self.form != "chats"  # saying nothing can be the worse answer
            turns = [loss_mask.write_turns(tokenizer, prompt, answer, keep_empty) for answer in answers]
        for what in sorted({what for answer in turns for turn in answer for what in turn.missing}):
            if not self.config.data.allow_omissions:
                raise UserError(
                    f"the chat template does not write {what}. Set data.chat_template=default, which writes "
                    "everything, or data.allow_omissions=true to train without it"
                )
            self.tally.add(f"rows where the chat template does not write {what}", record.where)
        return Written(exchange, record, turns)

    def sequences(self, turns: list[loss_mask.Turn], parts: Parts) -> Iterator[Sequence]:
        if self.form == "prompts":
            ids = loss_mask.prompt_ids(parts, turns[0])
            yield Sequence(ids, [False] * len(ids))
        elif self.form == "ranked":  # one more token is the only target, so it marks the last that the model reads
            ids = loss_mask.whole_ids(parts, turns[0])
            yield Sequence([*ids, parts.tokenizer.eos or 0], [False] * len(ids) + [True])
        else:
            yield from loss_mask.join_turns(parts, turns)

    def to_be_cut(self, turns: list[loss_mask.Turn], parts: Parts) -> list[Sequence]:
        """A chat's earlier sequences are cut as they come, or memory would grow with the square of its turns."""
        sequences: list[Sequence] = []
        for sequence in self.sequences(turns, parts):
            if sequences and self.form == "chats":
                sequences[-1] = self.fit(sequences[-1])
            sequences.append(sequence)
        return sequences

    def measured(self, turns: list[loss_mask.Turn], parts: Parts) -> list[Sequence]:
        """An answer's sequences, or only the longest if they are too long. It stops as soon as it can tell."""
        sequences = []
        total = 0
        for sequence in self.sequences(turns, parts):
            if len(sequence.ids) > self.room:
                last = turns[-1]._replace(prompt=loss_mask.last_prompt(turns), passed="")
                return [max(sequence, *self.sequences([last], parts), key=lambda sequence: len(sequence.ids))]
            if (total := total + len(sequence.ids)) > MAX_REPEATS * self.room:
                raise UserError(
                    f"the chat template rewrites earlier turns, so each of these {len(turns):,} is trained after its "
                    f"own copy of the chat, and together they exceed {MAX_REPEATS} times data.seq_len. "
                    "Split the chat, or set data.chat_template to one that only appends"
                )
            sequences.append(sequence)
        return sequences

    def piece(self, written: Written, parts: Parts) -> Piece | None:
        exchange, record, turns = written
        answers = [(self.to_be_cut if self.cuts else self.measured)(answer, parts) for answer in turns]
        longest = max((len(sequence.ids) for answer in answers for sequence in answer), default=0)
        is_pair = self.form in ("pairs", "ranked")
        if longest > self.room and not self.cuts:
            self.tally.keep(record)
            self.tally.add_long(record.where, self.config.data.row_length + longest - self.room)
            return None
        is_silent = self.form == "groups" and not (self.is_old or says_something(exchange))  # as a table's totals are
        if not answers or not all(answers) or is_silent or (is_pair and answers[0] == answers[1]):
            self.tally.skip(stats.NOTHING_TO_LEARN, record, columns.of_question(self.source))
            return None
        if longest > self.room:
            self.tally.add("long rows cut", record.where)
            answers = [[self.fit(sequence) for sequence in answer] for answer in answers]
            if is_pair and answers[0] == answers[1]:
                self.tally.add("pairs that the cut made equal dropped", record.where)
                return None
        self.tally.counts["chats"] += not isinstance(exchange.prompt, str)
        ids, flags = flatten(answers)
        return self.identified(ids, exchange, record)._replace(flags=flags, note=self.note(exchange, record))

    def identified(self, ids: np.ndarray, exchange: Exchange, record: Record) -> Piece:
        """With its size, key and fingerprint, none of which depends on the tokenizer."""
        self.tally.keep(record)
        if not self.needs_prompt:  # an environment reads the other columns, so they tell the rows apart
            exchange = exchange._replace(answers=[json.dumps(record.fields, sort_keys=True, default=str)])
        content = content_of(exchange)
        said = "".join(text for part in (exchange.prompt, *exchange.answers) for text in texts_of(part))
        fingerprint = hashlib.blake2b(without_spaces(said.encode()), digest_size=8).digest()
        return Piece(ids, len(content), hash_of(exchange, content), fingerprint, record.where)

    def note(self, exchange: Exchange, record: Record) -> bytes:
        note: dict[str, Any] = {}
        if self.form == "prompts":
            prompt, tools = (
                (exchange.prompt, None) if isinstance(exchange.prompt, str) else split_tools(exchange.prompt)
            )
            row = record.fields | columns.renamed(record.fields, self.source, keep_originals=True) | {"prompt": prompt}
            note = {"row": row | {"tools": tools} if tools else row}
        elif self.form == "labelled":
            note = {"label": bool(exchange.rewards[0])}
        elif exchange.rewards:
            note = {"margin": exchange.rewards[0]} if self.form == "ranked" else {"rewards": exchange.rewards}
        return json.dumps(note, default=str).encode() if note else b""

    def fit(self, sequence: Sequence) -> Sequence:
        """A long prompt loses its start, down to half the row if the answer needs it. Then the answer's end goes.

        Answers that are compared lose the same start, however short one is, so that they keep the same prompt.
        """
        start = max(0, len(sequence.ids) - self.room)
        if self.form not in ("prompts", "ranked"):
            most = max(0, sequence.trained.index(True) - self.room // 2)
            start = most if self.form in ("pairs", "groups") else min(start, most)
        kept = slice(start, start + self.room)
        return Sequence(sequence.ids[kept], sequence.trained[kept])


def content_of(exchange: Exchange) -> bytes:
    return utf8(json.dumps(exchange, ensure_ascii=False, sort_keys=True, default=str))


def texts_of(part: Any) -> Iterator[str]:
    """What is said, in whichever format the file has it."""
    messages: list[Any] = [{"content": part}] if isinstance(part, str) else part
    for message in messages:
        calls = [function_of(call) for call in message.get("tool_calls") or []]
        yield from (*split_reasoning(message), str(calls or ""), "\0")


def has_answer(exchange: Exchange) -> bool:
    [answer] = exchange.answers
    said = answer if isinstance(answer, str) else [message for message in answer if message["role"] == "assistant"]
    return says_something(exchange._replace(answers=[said]))


def says_something(exchange: Exchange) -> bool:
    return any(text.strip("\0") for answer in exchange.answers for text in texts_of(answer))


def hash_of(exchange: Exchange, content: bytes) -> bytes:
    """Records that ask the same thing share the high half of their key, and so fall on one side of the split."""
    asked = exchange.prompt or [m for m in exchange.answers[0] if isinstance(m, dict) and m["role"] == "user"][:1]
    question = json.dumps(asked or content.hex(), sort_keys=True, default=str).encode()
    return hashlib.blake2b(question, digest_size=5).digest() + hashlib.blake2b(content, digest_size=3).digest()


def unpadded(record: Record) -> dict[str, Any]:
    """Arrow gives each tool and call the fields of all the others, as nulls. Elsewhere a null argument is meant."""
    lists = [value for value in record.fields.values() if isinstance(value, list)]
    messages = [message for value in lists for message in value if isinstance(message, dict)]
    has_padding = any(message.get("role") == "user" and "tool_calls" in message for message in messages)
    if not (has_padding or COLUMNAR.search(record.where)):
        return record.fields
    for call in [call for message in messages for call in structured(message.get("tool_calls")) or []]:
        if isinstance(call, dict) and "arguments" in (function := call.get("function") or call):
            function["arguments"] = without_nulls(function["arguments"])
    return record.fields | {name: without_nulls(record.fields[name]) for name in formats.TOOLS if name in record.fields}
