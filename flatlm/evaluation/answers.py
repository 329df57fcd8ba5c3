"""`generate.py --data FILE --out FILE.jsonl`: each row again, with the model's answer to it as `output`.

Rows are written in order as they finish, so the file is its own record of progress. A row's seed is its number, so a
job that was interrupted ends with the answers that it would have given anyway.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from config import Config, DataConfig
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError
from flatlm.common.files import append_text, write_text
from flatlm.common.lock import locked
from flatlm.dataset.stats import UNUSABLE
from flatlm.evaluation.rows import config_for_file, reading
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat import formats, loss_mask
from flatlm.posttrain.chat.batch_encode import Parts
from flatlm.posttrain.chat.encoder import ChatEncoder
from flatlm.posttrain.chat.messages import as_messages, split_tools, with_tools
from flatlm.posttrain.chat.terminal import read_tools
from flatlm.sources import sources
from flatlm.sources.records import Record
from pretrained import Pretrained

ROWS_AT_ONCE = 2048  # whose tokens are in memory


class Question(NamedTuple):
    row: dict[str, Any]  # as it will be written, but for the answer
    ids: list[int]
    is_chat: bool = False
    problem: str | None = None  # why it cannot be asked


def kept_as(name: str, row: dict[str, Any]) -> str:
    """A column's name in what is written, where `output` and `error` are taken."""
    if name in ("output", "error"):
        while name in row:
            name = f"reference_{name}"
    return name


@dataclasses.dataclass
class Questions:
    """The rows of a file as prompts. Iterating reads the file anew, so memory does not grow with it."""

    config: Config
    sampler: Sampler
    chat: bool = False  # whether plain text becomes a user's message
    system: str | None = None
    tools: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        self.source = sources.training_sources(self.config.data)[0]
        self.encoder = ChatEncoder(self.source, reading(self.config, "prompts"))
        self.has_template = False
        self.has_warned = False

    def __iter__(self) -> Iterator[Question]:
        for record in self.records():
            row = json.loads(json.dumps(record.fields, default=str), parse_constant=lambda _: None)  # JSON has no NaN
            row = {kept_as(name, row): value for name, value in row.items()}
            try:
                yield Question(row, *self.encode(record))
            except UserError as error:
                yield Question(row, [], problem=f"{record.where}: {str(error).removeprefix(record.where + ': ')}")

    def records(self) -> Iterator[Record]:
        """A file of plain text has a prompt on each line."""
        data = self.config.data
        wanted = self.encoder.wanted | {data.text_field.lower()}
        parts: list[str] = []
        for record in sources.read_records(self.source, wanted, sources.cache_folder(data), sources.ignore, True):
            if record.problem or not (record.continues or parts or Path(record.where).is_file()):
                yield record
                continue
            parts += record.fields.values()
            if not record.continues:
                for number, line in enumerate("".join(parts).split("\n"), 1):
                    if line.strip():
                        yield Record({data.text_field: line.removesuffix("\r")}, f"{record.where}, line {number}")
                parts = []

    def encode(self, record: Record) -> tuple[list[int], bool]:
        tokenizer, conversations = self.sampler.tokenizer, self.encoder.conversations
        prompt = self.prompt(record)
        if self.chat or not isinstance(prompt, str):
            messages, tools = split_tools(as_messages(prompt, "user"))
            if self.system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self.system}, *messages]
            prompt = with_tools(messages, tools or self.tools)
            if not self.has_template:
                loss_mask.set_template(tokenizer, DataConfig())
                self.has_template = True
        elif tokenizer.chats and not self.has_warned:
            warn(
                f"{record.where} is continued as plain text, though the model was trained on chats. To ask it as a "
                "chat, add --chat, or name the question: --set 'data.columns={question: COLUMN}'"
            )
            self.has_warned = True
        [[turn]] = conversations.write(formats.Exchange(prompt, [], []), record, tokenizer).answers
        ids = loss_mask.prompt_ids(Parts(tokenizer), turn)
        self.sampler.refuse_long(ids)
        return ids, turn.is_chat

    def prompt(self, record: Record) -> Any:
        """What training would take for the row's question; or, if it has no such column, its text."""
        row = {name.strip().lower(): value for name, value in record.fields.items()}
        text = row.get(self.config.data.text_field.lower())
        if isinstance(text, str) and text.strip() and not (self.source.columns or row.keys() & {*formats.PROMPTS}):
            return text
        tally = self.encoder.tally
        tally.places.clear()
        tally.skipped.clear()
        exchanges = [exchange for exchange, _ in self.encoder.exchanges([record])]
        if len(exchanges) > 1:
            raise UserError("it holds several questions. Give each a row")
        if not exchanges:
            [problem, *_] = tally.places.get(UNUSABLE) or [group.lack for group in tally.skipped]
            raise UserError(problem or "it has no question")
        return exchanges[0].prompt


def finished_rows(out: Path, questions: Iterator[Question]) -> int:
    """How many rows `out` already answers, which are taken from `questions`. A line that was cut short is removed."""
    count = size = 0
    with out.open("r+b") as file:
        for line in file:
            if not line.endswith(b"\n"):
                file.truncate(size)
                break
            question = next(questions, None)
            if not (question and line.startswith(as_line(question.row | {"output": None}).encode()[: -len("null}\n")])):
                raise UserError(
                    f"line {count + 1} of {out} answers another row than the data now has. Choose another --out"
                )
            count, size = count + 1, size + len(line)
    return count


def as_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


@contextlib.contextmanager
def claimed(out: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Answers are only ever added to a file of this model's answers under these settings, by one process at a time."""
    record = out.with_name(f".{out.name}.settings")
    out.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(out.with_name(f".{out.name}.lock"), wait=False))
        except TimeoutError:
            raise UserError(f"another process is writing {out}. Wait for it, or choose another --out") from None
        if out.exists() and out.stat().st_size:
            before = json.loads(record.read_bytes()) if record.exists() else {}
            if not before:
                raise UserError(f"{out} exists, and generate.py did not write it. Choose another --out")
            for name in (name for name in settings if before.get(name) != settings[name]):
                raise UserError(f"{out} holds answers for another {name}. Delete it, or choose another --out")
        write_text(record, json.dumps(settings))
        out.touch()
        yield


def write_answers(
    questions: Questions, out: Path, fingerprint: str, max_tokens: int, seed: int, skip_unusable: bool
) -> None:
    total = 0
    for question in questions:  # before any time is spent
        if question.problem and not skip_unusable:
            raise UserError(f"{question.problem}\nWith --skip-unusable, such rows get a null output")
        total += 1
    if not total:
        raise UserError(f"{questions.source.name} has no rows. Check the file")
    sampler = questions.sampler
    settings = {"model": fingerprint, "--max-tokens": max_tokens, "--seed": seed, "--temperature": sampler.temperature}
    settings |= {"--top-k": sampler.top_k, "--top-p": sampler.top_p, "data.columns": questions.source.columns}
    settings |= {"--chat": questions.chat, "--system": questions.system, "--tools": questions.tools}
    settings["data.text_field"] = questions.config.data.text_field
    with claimed(out, settings):
        waiting = iter(questions)
        done = before = finished_rows(out, waiting)
        cut_off = skipped = 0
        with tqdm(total=total, initial=done, desc="answering", unit="row", disable=None, leave=False) as bar:
            while part := list(itertools.islice(waiting, ROWS_AT_ONCE)):
                seeds = [(seed, done + row) for row in range(len(part))]
                for question, ids in zip(part, in_order(sampler, part, max_tokens, seeds), strict=True):
                    if question.problem:
                        answer: dict[str, Any] = {"output": None, "error": question.problem}
                        skipped += 1
                    else:
                        after = [] if question.is_chat else question.ids
                        answer = {"output": sampler.text(ids, after, special=question.is_chat)}
                        cut_off += not sampler.tokenizer.stop_ids & {*ids[-1:]}
                    append_text(out, as_line(question.row | answer))
                    bar.update()
                done += len(part)
    counts = {"were there already": before, "could not be asked": skipped, "were cut off before a stop token": cut_off}
    say("; ".join([f"{out} has {total:,} rows", *(f"{count:,} {what}" for what, count in counts.items() if count)]))


def in_order(sampler: Sampler, questions: list[Question], max_tokens: int, seeds: list[Any]) -> Iterator[list[int]]:
    """Each answer as soon as it and all before it are finished. A row that cannot be asked gets none."""
    asked = [index for index, question in enumerate(questions) if not question.problem]
    rows = sampler.stream([questions[index].ids for index in asked], max_tokens, [seeds[index] for index in asked])
    finished: dict[int, list[int]] = {}
    for index, question in enumerate(questions):
        while not question.problem and index not in finished:
            if (row := next(rows)).done:
                finished[asked[row.number]] = row.ids
        yield finished.pop(index, [])


def answer_file(sampler: Sampler, pretrained: Pretrained, args: argparse.Namespace) -> None:
    config = config_for_file(pretrained, args.data, args.set)
    questions = Questions(config, sampler, args.chat, args.system, read_tools(args.tools) if args.tools else None)
    write_answers(questions, args.out, pretrained.fingerprint(), args.max_tokens, args.seed, args.skip_unusable)
