"""Implements `generate.py --data FILE --out FILE.jsonl`, which adds the model's completion to each record as `output`.

Records are appended in order, and those already in the output file are skipped. Each record is seeded by its number, so
a job that is interrupted and resumed writes the same completions as one that ran through.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from config import Config, DataConfig
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError
from flatlm.common.files import append_text, locked, without_nan, write_text
from flatlm.evaluation.rows import config_for_file, reading
from flatlm.models.building import require_causal
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat import columns, formats, loss_mask
from flatlm.posttrain.chat.encoder import ChatEncoder, unpadded
from flatlm.posttrain.chat.messages import as_messages, split_tools, with_tools
from flatlm.posttrain.chat.terminal import read_tools
from flatlm.sources import sources
from flatlm.sources.records import Record
from pretrained import Pretrained

ROWS_AT_ONCE = 512  # An interruption loses the completions of at most this many records.


class Question(NamedTuple):
    row: dict[str, Any]  # the columns, as they will be written
    ids: list[int]
    is_chat: bool = False
    error: str | None = None  # why the record cannot be used as a prompt


def kept_as(name: str, row: dict[str, Any]) -> str:
    """Return a column's name in the output, where `output` and `error` are taken."""
    if name in ("output", "error"):
        while name in row:
            name = f"reference_{name}"
    return name


def read_records(reader: ChatEncoder, data: DataConfig) -> Iterator[Record]:
    """Yield a file's rows, or the lines of a plain text file."""
    wanted = columns.wanted(reader.source) | {data.text_field.lower()}
    records = sources.read_records(reader.source, wanted, sources.cache_folder(data), sources.ignore, keep_broken=True)
    for where, group in itertools.groupby(records, key=lambda record: record.where):
        if not (chunks := list(group))[0].continues:
            yield from chunks
            continue
        text = "".join(value for chunk in chunks for value in chunk.fields.values())
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield Record({data.text_field: line.removesuffix("\r")}, f"{where}, line {number}")


def prompt_of(record: Record, reader: ChatEncoder, data: DataConfig) -> Any:
    """Return what training would take for the row's prompt, or its text if it has no such column."""
    row = columns.renamed(unpadded(record), reader.source)
    text = row.get(data.text_field.lower())
    if isinstance(text, str) and text.strip() and not (reader.source.columns or row.keys() & {*formats.PROMPTS}):
        return text
    exchanges = [found for fields in formats.unnested(row) for found in reader.take(fields, record)]
    if len(exchanges) != 1:
        raise UserError("the record has several questions. Split it" if exchanges else "the record has no question")
    return exchanges[0].prompt


def read_questions(config: Config, sampler: Sampler, args: argparse.Namespace) -> Iterator[Question]:
    reader = ChatEncoder(sources.training_sources(config.data)[0], reading(config, "prompts"))
    tokenizer, default_tools = sampler.tokenizer, read_tools(args.tools) if args.tools else None
    set_template = functools.cache(lambda: loss_mask.set_template(tokenizer, DataConfig()))  # at the first chat

    def encode(record: Record) -> tuple[list[int], bool]:
        if record.problem:
            raise UserError(record.problem)
        prompt = prompt_of(record, reader, config.data)
        if args.chat or not isinstance(prompt, str):
            if sampler.generate:
                require_causal(sampler.config, "a chat")
            set_template()
            messages, tools = split_tools(as_messages(prompt, "user"))
            if args.system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": args.system}, *messages]
            prompt = with_tools(messages, tools or default_tools)
        [[turn]] = reader.write(formats.Exchange(prompt, [], []), record, tokenizer)
        sampler.refuse_long(ids := loss_mask.prompt_ids(loss_mask.Parts(tokenizer), turn))
        return ids, turn.is_chat

    for record in read_records(reader, config.data):
        row = without_nan(record.fields, default=str)
        row = {kept_as(name, row): value for name, value in row.items()}
        try:
            yield Question(row, *encode(record))
        except (UserError, TypeError, ValueError) as error:  # The last two come from values of the wrong shape.
            yield Question(row, [], error=f"{record.where}: {str(error).removeprefix(record.where + ': ')}")


def as_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def skip_finished(out: Path, questions: Iterator[Question], settings: dict[str, Any]) -> int:
    """Skip the questions that `out` has answered under these settings, and count them. A torn last line is removed."""
    note = out.with_name(f".{out.name}.settings")
    if not (out.exists() and out.stat().st_size):
        write_text(note, json.dumps(settings))
        return 0
    if not note.exists():
        raise UserError(f"{out} exists, and generate.py did not write it. Choose another --out")
    if changed := [name for name, value in json.loads(note.read_bytes()).items() if settings.get(name) != value]:
        raise UserError(f"{out} was generated with a different {changed[0]}. Delete that file, or choose another --out")
    count = 0
    with out.open("r+b") as file:
        for line in file:
            if not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
                break
            count, question = count + 1, next(questions, None)
            if not (question and line.startswith(as_line(question.row | {"output": None}).encode()[: -len("null}\n")])):
                raise UserError(f"line {count} of {out} does not match record {count} of --data. Choose another --out")
    return count


def answer_file(sampler: Sampler, pretrained: Pretrained, args: argparse.Namespace) -> None:
    config, tokenizer, out = config_for_file(pretrained, args.data, args.set), sampler.tokenizer, args.out
    total = plain = unusable = 0
    for question in read_questions(config, sampler, args):  # The whole file is checked before any time is spent.
        if question.error and not args.skip_unusable:
            raise UserError(f"{question.error}\nAdd --skip-unusable to give such records a null output and continue")
        total, unusable = total + 1, unusable + bool(question.error)
        plain += not (question.is_chat or question.error)
    if not total:
        raise UserError(f"{args.data} has no records. Check the file")
    if plain and tokenizer.chats:
        warn(f"{plain:,} records are continued as plain text. To send them to this chat model as messages, add --chat")
    flags = ("max_tokens", "seed", "temperature", "top_k", "top_p", "chat", "system")
    settings = {f"--{flag.replace('_', '-')}": getattr(args, flag) for flag in flags}
    settings |= {"data.columns": config.data.columns, "data.text_field": config.data.text_field}
    settings |= {"model": pretrained.fingerprint(), "--tools": args.tools and read_tools(args.tools)}
    settings["--set"] = args.arguments
    out.parent.mkdir(parents=True, exist_ok=True)
    with locked(out.with_name(f".{out.name}.lock")):
        questions = read_questions(config, sampler, args)
        before = skip_finished(out, questions, settings)
        numbered, cut_off = enumerate(questions, before), 0
        for _ in tqdm(range(before, total, ROWS_AT_ONCE), "answering", unit="batch", disable=None, leave=False):
            batch = dict(itertools.islice(numbered, ROWS_AT_ONCE))
            prompts = {(args.seed, number): question.ids for number, question in batch.items() if not question.error}
            completions = iter(sampler.complete(list(prompts.values()), args.max_tokens, list(prompts)))
            for row, prompt, is_chat, error in batch.values():
                if error:
                    row |= {"output": None, "error": error}
                else:
                    ids, _ = next(completions)
                    row["output"] = sampler.text(ids, [] if is_chat else prompt, special=is_chat)
                    cut_off += not tokenizer.stop_ids & {*ids[-1:]}
                append_text(out, as_line(row))
    counts = {"were there already": before, "could not be asked": unusable, "were cut off before a stop token": cut_off}
    say("; ".join([f"{out} has {total:,} rows", *(f"{count:,} {what}" for what, count in counts.items() if count)]))
