"""Encodes records as prompts and completions with a loss mask, for every objective except pretraining."""

import contextlib
import hashlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from config import Config, DataConfig, Source
from flatlm.common.console import invocation
from flatlm.common.errors import UserError
from flatlm.dataset import stats
from flatlm.dataset.documents import Encoder, without_spaces
from flatlm.dataset.examples import Sequence, flatten
from flatlm.dataset.token_cache import Piece
from flatlm.posttrain.chat import columns, formats, loss_mask, messages, template
from flatlm.posttrain.chat.formats import Exchange
from flatlm.posttrain.chat.loss_mask import Parts, Turn
from flatlm.posttrain.chat.template import QUESTION, REPLY, try_render
from flatlm.sources import sources
from flatlm.sources.records import Record
from flatlm.tokenizer import ESCAPE, Tokenizer, byte_tokenizer, escape, utf8

CHUNK_RECORDS = 64  # chats that one process tokenizes at a time
MAX_REPEATS = 64  # times data.seq_len: the tokens of a chat whose turns are each a sequence with its own whole prompt
COLUMNAR = re.compile(r"\.(parquet|arrow|feather)\b", re.IGNORECASE)
HEADINGS = "System:\nUser:\nAssistant:\nTool:\n"  # what the default template writes around plain messages
MARKER = re.compile(r"<[|｜][^\s<>]+[|｜]>|<[a-z]+_of_[a-z]+>|\[/?[A-Z_]{3,}\]")  # <|im_end|>, <end_of_turn>, [INST]


class ChatEncoder(Encoder):
    """Turns one source's records into chats, pairs, groups or prompts."""

    own_characters = HEADINGS

    def __init__(self, source: Source, config: Config) -> None:
        super().__init__(source, config)
        self.source, self.config, self.form = source, config, str(config.form)
        columns.check_names(source, self.form)
        self.wanted = columns.wanted(source)
        self.labels = formats.Labels()
        self.cuts = stats.too_long(source, config.data) == "cut"
        self.is_old = config.data.row_rules == 1  # A stored run goes on with the rows that it had.
        self.room = config.data.row_length + 1  # tokens in a sequence. The last is only a target
        if self.form == "prompts":
            self.room = config.data.row_length - config.rollout.max_tokens
        self.needs_prompt = not (self.form == "prompts" and config.rollout.environment)

    @staticmethod
    def prepare_tokenizer(config: Config, tokenizer: Tokenizer, init_model: Any, is_new: bool) -> Tokenizer:
        """Give the tokenizer its chat template. In a new run, its turn markers become special tokens."""
        if init_model and config.form != "ranked":
            init_model.require_language_model()
        loss_mask.set_template(tokenizer, config.data)
        if is_new:
            written = MARKER.findall(example_chats(tokenizer))
            end_of_turn = try_render(tokenizer, [QUESTION, REPLY]).rpartition(REPLY["content"])[2]
            markers = [token for token in config.data.new_tokens if token in written or token in end_of_turn]
            if init_model and not config.model.strict:
                markers += [token for token in written if tokenizer.backend.token_to_id(token) is None]
            tokenizer = tokenizer.with_tokens(markers)
            loss_mask.set_template(tokenizer, config.data)  # One of them may end a turn.
        return tokenizer

    @staticmethod
    def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
        if tokenizer.chats:
            return loss_mask.encode_prompt(tokenizer, [{"role": "user", "content": text}])
        return tokenizer.encode_prompt(text)

    @staticmethod
    def warnings(counts: dict[str, int], tokenizer: Tokenizer) -> list[str]:
        """Point out a source whose `prompt` and `completion` are strings. As in TRL, those get no chat template."""
        advice = "For a chat, give the prompt as a question: data.columns={question: prompt}"
        is_plain = tokenizer.chats and "chats" not in counts
        return [f"it is read as plain text, without the model's chat template. {advice}"] if is_plain else []

    @staticmethod
    def next_command(config: Config, tokenizer: Tokenizer, run: str, word: str) -> str:
        if config.form == "ranked":  # A reward model generates no text.
            return f"{invocation('export')} {run} {run}/exported"
        if tokenizer.chats:
            return f"{invocation('generate')} {run} --chat"
        return Encoder.next_command(config, tokenizer, run, word)

    def settings(self, tokenizer: Tokenizer) -> list[Any]:
        data = self.config.data
        own = [self.room, data.row_length, self.cuts, self.is_old, self.needs_prompt, data.allow_omissions]
        return [self.form, tokenizer.identity, self.literal, [*own, tokenizer.chat_template]]

    def pieces(self, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        def encode(chunk: list[Record]) -> tuple[list[Piece], stats.Tally, formats.Labels]:
            own = ChatEncoder(self.source, self.config)  # This may run in another process, so its counts are returned.
            return list(own.encode_chunk(chunk, tokenizer)), own.tally, own.labels

        records = iter(records)
        chunks = iter(lambda: list(itertools.islice(records, CHUNK_RECORDS)), [])
        for pieces, tally, labels in map_on_all_cores(encode, chunks):
            self.tally.merge(tally)
            self.tally.refuse_if_hopeless(self.source)
            self.labels.add(labels.rows, labels.answers)
            yield from pieces
        self.labels.refuse_classes(self.source)

    def vocabulary_pieces(self, records: Iterable[Record]) -> Iterator[Piece]:
        writer = byte_tokenizer()
        writer.chat_template = template.DEFAULT_TEMPLATE

        def spelled(part: Any) -> str:
            if isinstance(part, str):
                return part
            if any(message.get(name) for message in part for name in ("tools", "tool_calls", *messages.REASONING)):
                return template.render(writer, template.adapt(writer, part)).replace(ESCAPE, "")
            return "\n".join(message["content"] for message in part)

        for exchange, record in self.exchanges(records):
            with self.dropping(record):
                text = "\n".join(map(spelled, [exchange.prompt, *exchange.answers]))
                yield self.identified(np.frombuffer(text.encode(), np.uint8), exchange, record)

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
                rows = formats.unnested(columns.renamed(unpadded(record), self.source, keep_originals=self.is_old))
                self.tally.rows += len(rows) - 1
                yield from ((exchange, record) for row in rows for exchange in self.take(row, record))

    def take(self, fields: dict[str, Any], record: Record) -> list[Exchange]:
        """Read a row. What is left in `fields` afterwards was not used."""
        if self.form == "chats" and not self.labels.take(fields, numbers_count=not self.is_old):
            self.tally.add("rows labelled false dropped", record.where)
            return []
        if not self.needs_prompt and all(formats.is_empty(fields.get(name)) for name in formats.PROMPTS):
            return [Exchange([{"role": "user", "content": ""}], [], [])]  # the environment supplies it
        names = set(fields)
        answer = next((str(fields[name]) for name in formats.COMPLETIONS if name in fields), "")
        exchanges = formats.take_exchanges(fields, self.form)
        if not exchanges:
            self.tally.skip(stats.EMPTY, record)
        elif self.config.data.row_rules > 2:
            options = formats.take_options(fields, answer)
            exchanges = [formats.with_options(exchange, options) for exchange in exchanges]
            if self.form == "ranked" and (margin := formats.take(fields, "margin")) is not None:
                exchanges = [exchanges[0]._replace(rewards=formats.as_numbers([margin], "margin"))]
            exchanges = [exchange for exchange in exchanges if not self.skips(exchange, record)]
        if self.form != "prompts":  # whose other columns go to the rewards
            unused = {name for name, value in fields.items() if name and not formats.is_empty(value)}
            if exchanges and not self.is_old:
                columns.refuse_unused(unused, names - fields.keys(), self.source)
            self.tally.unused |= unused
        return exchanges

    def skips(self, exchange: Exchange, record: Record) -> bool:
        """Skip a row that has nothing to learn under any tokenizer, so that its length and its words do not count."""
        if self.form in ("pairs", "ranked") and exchange.answers[0] == exchange.answers[1]:
            self.tally.add(stats.NOTHING_TO_LEARN, record.where)
        elif self.form == "chats" and not said(exchange.answers, role="assistant").strip("\0"):
            self.tally.skip(stats.NOTHING_TO_LEARN, record, columns.of_question(self.source))
        else:
            return False
        return True

    def encode_chunk(self, records: list[Record], tokenizer: Tokenizer) -> Iterator[Piece]:
        written = []
        for exchange, record in self.exchanges(records):
            with self.dropping(record):
                written.append((exchange, record, self.write(exchange, record, tokenizer)))
        turns = [turn for *_, answers in written for answer in answers for turn in answer]
        parts = Parts(tokenizer, (text for turn in turns for text in (turn.prompt, turn.prompt + turn.answer)))
        for exchange, record, answers in written:
            with self.dropping(record):
                if piece := self.piece(exchange, record, [self.sequences(answer, parts) for answer in answers]):
                    yield piece

    def write(self, exchange: Exchange, record: Record, tokenizer: Tokenizer) -> list[list[Turn]]:
        """Render the turns of each answer as text."""
        content_of(exchange)  # This rejects a lone surrogate, on which the tokenizer would fail the whole chunk.
        prompt, answers, _ = exchange
        if self.is_old:
            answers = under_first_rules(answers, columns.renamed(record.fields, self.source), self.form, tokenizer)
        if self.literal and isinstance(prompt, str):  # In messages, control tokens always stay text.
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
                raise UserError(f"{template.cannot_hold(what)}. To train without it, set data.allow_omissions=true")
            self.tally.add(f"rows where the chat template does not write {what}", record.where)
        return turns

    def sequences(self, turns: list[Turn], parts: Parts) -> list[Sequence]:
        """Tokenize one answer. If it is too long and is not to be cut, stop early and return its longest sequence."""
        if self.form == "prompts":
            ids = loss_mask.prompt_ids(parts, turns[0])
            return [Sequence(ids, [False] * len(ids))]
        if self.form == "ranked":  # One more token is the only target, so it marks the last that the model reads.
            ids = loss_mask.prompt_ids(parts, turns[0], is_whole=True)
            return [Sequence([*ids, parts.tokenizer.eos or 0], [False] * len(ids) + [True])]
        sequences: list[Sequence] = []
        total = 0
        for sequence in loss_mask.join_turns(parts, turns):
            if self.cuts:
                if sequences and self.form == "chats":  # Cut it now, or memory would grow with the square of the turns.
                    sequences[-1] = self.fit(sequences[-1])
            elif len(sequence.ids) > self.room:
                last = turns[-1]._replace(prompt=loss_mask.last_prompt(turns), passed="")
                return [max(sequence, *loss_mask.join_turns(parts, [last]), key=lambda sequence: len(sequence.ids))]
            elif (total := total + len(sequence.ids)) > MAX_REPEATS * self.room:
                raise UserError(
                    f"the chat template rewrites earlier turns, so each of this chat's {len(turns):,} turns is trained "
                    f"as a separate sequence, and together they exceed {MAX_REPEATS} times data.seq_len. Split the "
                    "chat, or set data.chat_template to a template that leaves earlier turns unchanged"
                )
            sequences.append(sequence)
        return sequences

    def piece(self, exchange: Exchange, record: Record, answers: list[list[Sequence]]) -> Piece | None:
        longest = max((len(sequence.ids) for answer in answers for sequence in answer), default=0)
        is_pair = self.form in ("pairs", "ranked")
        if longest > self.room and not self.cuts:
            self.tally.keep(record)
            self.tally.add_long(record.where, self.config.data.row_length + longest - self.room)
            return None
        is_silent = self.form == "groups" and not (self.is_old or said(exchange.answers).strip("\0"))  # a table's total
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
        """Return a piece with its size, key and fingerprint, none of which depends on the tokenizer."""
        self.tally.keep(record)
        if not self.needs_prompt:  # an environment reads the other columns, so they tell the rows apart
            exchange = exchange._replace(answers=[json.dumps(record.fields, sort_keys=True, default=str)])
        content = content_of(exchange)
        # Records that ask the same thing share the high bytes of their key, and so fall on one side of the split.
        asked = exchange.prompt or [m for m in exchange.answers[0] if isinstance(m, dict) and m["role"] == "user"][:1]
        question = json.dumps(asked or content.hex(), sort_keys=True, default=str).encode()
        key = hashlib.blake2b(question, digest_size=5).digest() + hashlib.blake2b(content, digest_size=3).digest()
        text = without_spaces(said([exchange.prompt, *exchange.answers]).encode())
        return Piece(ids, len(content), key, hashlib.blake2b(text, digest_size=8).digest(), record.where)

    def note(self, exchange: Exchange, record: Record) -> bytes:
        """Return, as JSON, what the objective needs besides the tokens."""
        prompt, _, rewards = exchange
        note: dict[str, Any] = {}
        if self.form == "prompts":
            prompt, tools = (prompt, None) if isinstance(prompt, str) else messages.split_tools(prompt)
            row = record.fields | columns.renamed(record.fields, self.source, keep_originals=True) | {"prompt": prompt}
            note = {"row": row | {"tools": tools} if tools else row}
        elif self.form == "labelled":
            note = {"label": bool(rewards[0])}
        elif rewards:
            note = {"margin": rewards[0]} if self.form == "ranked" else {"rewards": rewards}
        return json.dumps(note, default=str).encode() if note else b""

    def fit(self, sequence: Sequence) -> Sequence:
        """Cut the prompt's start, down to half the row if the answer needs it, and then the answer's end.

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


def said(parts: list[Any], role: str | None = None) -> str:
    """Return what is said in these prompts or answers, by `role` or by anyone. A null character ends each message."""
    texts = []
    for part in parts:
        for message in messages.as_messages(part, "assistant") if isinstance(part, str) else part:
            if role in (None, message["role"]):
                calls = [messages.function_of(call) for call in message.get("tool_calls") or []]
                texts += [*messages.split_reasoning(message), str(calls or ""), "\0"]
    return "".join(texts)


def messages_in(row: dict[str, Any]) -> messages.Messages:
    return [item for value in row.values() if isinstance(value, list) for item in value if isinstance(item, dict)]


def unpadded(record: Record) -> dict[str, Any]:
    """Arrow gives each tool and call the fields of all the others, as nulls. Elsewhere a null argument is meant."""
    row, chat = record.fields, messages_in(record.fields)
    has_padding = any(message.get("role") == "user" and "tool_calls" in message for message in chat)
    if not (has_padding or COLUMNAR.search(record.where)):
        return row
    for call in [call for message in chat for call in messages.structured(message.get("tool_calls")) or []]:
        if isinstance(call, dict) and "arguments" in (function := call.get("function") or call):
            function["arguments"] = messages.without_nulls(function["arguments"])
    return row | {name: messages.without_nulls(row[name]) for name in formats.TOOLS if name in row}


def under_first_rules(answers: list[Any], row: dict[str, Any], form: str, tokenizer: Tokenizer) -> list[Any]:
    """Read completions as data.row_rules=1 did: ignore `loss_weight`, and drop the same records, to keep the order."""
    chat = messages_in(row)
    parts = [part for message in chat if isinstance(message.get("content"), list) for part in message["content"]]
    rewards = row["rewards"] if isinstance(row.get("rewards"), list) else map(row.get, formats.SCORES)
    has_text_scores = form == "groups" and any(isinstance(reward, str) for reward in rewards)
    has_calls = any(message.get("tool_calls") or message.get("from") == "function_call" for message in chat)
    needs_null = has_calls and template.find_conventions(tokenizer, tokenizer.chat_template).needs_null_content
    if "tool_call" in map(messages.type_of, parts) or has_text_scores or needs_null:
        raise UserError(
            "this record cannot be read under data.row_rules=1, the older rules that this run was started with"
        )
    return [
        answer if isinstance(answer, str) else [{k: v for k, v in m.items() if k != "loss_weight"} for m in answer]
        for answer in answers
    ]


def map_on_all_cores(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """Map in order, in forked processes. DataLoader reads only a little ahead, and leaves no worker behind."""
    from torch import Generator
    from torch.utils.data import DataLoader

    from flatlm.common.hardware import cores

    class Results:
        def __getitem__(self, item: Any) -> Any:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads do not survive a fork.
            return function(item)

    first = list(itertools.islice(items, 2 * cores()))
    items = itertools.chain(first, items)
    workers = len(first) // 2  # A worker must have a few items to be worth starting.
    is_main = threading.current_thread() is threading.main_thread() and not multiprocessing.current_process().daemon
    if workers < 2 or not (is_main and sys.platform == "linux"):  # Without a fork, each would import torch anew.
        return map(function, items)
    # Without its own generator it would draw from the run's, and only when the cache is cold.
    options: Any = {"multiprocessing_context": "fork", "generator": Generator(), "collate_fn": lambda result: result}
    return iter(DataLoader(Results(), batch_size=None, sampler=items, num_workers=workers, **options))  # type: ignore[arg-type]


def form_of(data: DataConfig) -> str:
    """Return "text" if the first record has the text field, and otherwise the form that its columns suggest."""
    source, root = sources.training_sources(data)[0], sources.cache_folder(data)
    if sources.token_files(source, root):
        return "text"
    first = next(sources.read_records(source, {*formats.COLUMNS, data.text_field.lower()}, root, sources.ignore), None)
    names = {name.lower() for name in first.fields} if first else set()
    if data.text_field.lower() in names or not names & formats.COLUMNS:
        return "text"
    return "pairs" if names & {"chosen", *(chosen for chosen, _ in formats.PAIRS)} else "chats"


def example_chats(tokenizer: Tokenizer) -> str:
    system = {"role": "system", "content": "a"}
    return try_render(tokenizer, [QUESTION, REPLY]) + try_render(tokenizer, [system, QUESTION, REPLY])


def encode_chats(tokenizer: Tokenizer, chats: list[Any], tools: Any) -> list[list[int]]:
    """Return the prompt of each chat, which is a list of messages or the text of a first one."""
    loss_mask.set_template(tokenizer, DataConfig())
    chats = [messages.with_tools(messages.as_messages(chat, "user"), tools) for chat in chats]
    return [loss_mask.encode_prompt(tokenizer, chat) for chat in chats]
