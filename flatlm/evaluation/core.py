"""Computes CORE, the benchmark score of DCLM and nanochat: the mean accuracy on 22 tasks, centered so that chance is 0.

Nothing is generated. All options of an item are scored after the same few-shot examples ("shots"), which go through the
model only once. docs/evaluating.md has the rules. The tasks come from a folder, called a bundle, which holds:

core.yaml            under `icl_tasks`, each task's label, file, number of shots, type and delimiter
eval_meta_data.csv   each task's chance level, in percent
eval_data/           the tasks' items, as JSON Lines
"""

import contextlib
import dataclasses
import itertools
import random
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from config import DataConfig, ModelConfig, Source
from config_io import read_yaml
from data import pack
from flatlm.common.console import say, warn
from flatlm.common.errors import UnreachableError, UserError, first_line
from flatlm.dataset.examples import NEW_ANSWER, NEW_SEQUENCE, TRAINED, Example
from flatlm.evaluation.scores import BATCH_TOKENS, Scores, with_interval
from flatlm.models import probe
from flatlm.posttrain import shared_prefix
from flatlm.sources.readers import read_file
from flatlm.sources.records import Record, whole_records
from flatlm.sources.remote import download
from flatlm.sources.sources import cache_folder
from flatlm.tokenizer import Tokenizer
from model import Transformer

CORE_TASKS = {
    *("agi_eval_lsat_ar", "arc_challenge", "arc_easy", "boolq", "commonsense_qa", "copa", "coqa", "hellaswag"),
    *("hellaswag_zeroshot", "jeopardy", "lambada_openai", "openbook_qa", "piqa", "squad", "winograd", "winogrande"),
    *("bigbench_cs_algorithms", "bigbench_dyck_languages", "bigbench_language_identification", "bigbench_operators"),
    *("bigbench_qa_wikidata", "bigbench_repeat_copy_logic"),
}
URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
FIELDS = {  # An item's fields by the type of its task: the context, the continuation and the right option's index.
    "multiple_choice": ("query", "choices", "gold"),
    "schema": ("context_options", "continuation", "gold"),
    "language_modeling": ("context", "continuation"),
}
ITEMS_AT_ONCE = 64  # This many items are tokenized in one call, which uses every core.
Span = tuple[list[int], int]  # an option's tokens, and the position from which they are scored


class Item(NamedTuple):
    options: list[tuple[str, str]]  # Each is a context and its continuation. Language modeling has one option.
    gold: int


@dataclasses.dataclass
class Task:
    label: str
    kind: str  # a key of FIELDS
    shots: int
    delimiter: str  # between a context and its continuation
    chance: float  # the accuracy of guessing, from 0 to 1
    items: list[Item]  # shuffled, and then cut to any limit
    is_cut: bool


def download_bundle(folder: Path) -> None:
    """Download the public bundle into `folder`, which appears only when it is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    say(f"downloading CORE's tasks from {URL} into {folder}", error=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            with zipfile.ZipFile(download(URL, Path(scratch))) as archive:
                archive.extractall(scratch)  # It makes no links, and keeps every name inside the folder.
        except (UnreachableError, zipfile.BadZipFile, zlib.error) as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(f"cannot download {URL} ({cause}). Get and unzip it, and give --core FOLDER") from None
        with contextlib.suppress(OSError):  # Another process may have finished the same download first.
            Path(scratch, folder.name).rename(folder)


def read_rows(path: Path, columns: tuple[str, ...]) -> list[Record]:
    """Return a file's records, with the names of their fields in lower case."""
    if not path.is_file():
        raise UserError(f"CORE's bundle has no {path}. Restore that file, or correct its name in core.yaml")
    records = read_file(path, Source(str(path)), columns)
    return [row._replace(fields={name.strip().lower(): value for name, value in row.fields.items()}) for row in records]


def read_item(record: Record, kind: str) -> Item:
    """Return an item whose options pair each of its contexts with each of its continuations."""
    context, continuation = (record.fields.get(name) for name in FIELDS[kind][:2])
    gold = str(record.fields.get("gold")).strip().removesuffix(".0")
    if kind == "language_modeling":
        context, gold = context.strip() if isinstance(context, str) else context, "0"
    contexts = context if kind == "schema" else [context]
    continuations = continuation if kind == "multiple_choice" else [continuation]
    if isinstance(contexts, list) and isinstance(continuations, list):
        options = [(str(before), str(after)) for before in contexts for after in continuations]
        is_text = all(type(part) in (str, int, float) for part in contexts + continuations)
        if is_text and gold in map(str, range(len(options))):
            return Item(options, int(gold))
    raise UserError(f"{record.where}: a {kind} item needs valid fields {', '.join(FIELDS[kind])}. Correct it")


def read_chance(path: Path, label: str) -> float:
    """Return a task's chance level, from 0 to 1. The table may have other columns, and other or broken rows."""
    rows = read_rows(path, ("eval task", "random baseline"))
    cells = {row.fields.get("random baseline", "") for row in rows if row.fields.get("eval task", "").strip() == label}
    with contextlib.suppress(ValueError):
        [percent] = {float(cell.strip("% ").replace(",", ".")) for cell in cells}
        if 0 <= percent < 100:
            return percent / 100
    raise UserError(f"{path} must give the `Eval Task` {label} one `Random baseline`, in percent and below 100")


def read_task(folder: Path, number: int, entry: Any, limit: int | None) -> Task:
    match {"continuation_delimiter": " "} | entry if isinstance(entry, dict) else None:
        case {
            "label": str(label),
            "dataset_uri": str(file),
            "icl_task_type": str(kind),
            "num_fewshot": [int(shots)] | int(shots),
            "continuation_delimiter": str(delimiter),
        } if kind in FIELDS and shots >= 0:
            path = folder / "eval_data" / file
        case _:
            raise UserError(
                f"{folder / 'core.yaml'}: task {number} needs a `label`, a `dataset_uri`, a `num_fewshot` such as "
                f"[10], and an `icl_task_type` that is one of {', '.join(FIELDS)}. Correct it: {entry!r:.300}"
            )
    items = [read_item(record, kind) for record in whole_records(read_rows(path, FIELDS[kind]))]
    if not items:
        raise UserError(f"{path} has no items. Restore it, or remove {label} from core.yaml")
    random.Random(1337).shuffle(items)
    chance = read_chance(folder / "eval_meta_data.csv", label)
    return Task(label, kind, shots, delimiter, chance, items[:limit], is_cut=len(items[:limit]) < len(items))


def load_bundle(folder: str | Path | None = None, limit: int | None = None) -> list[Task]:
    """Read and check every task of a bundle, by default the public one. Keep at most `limit` items of each task."""
    path = Path(folder or cache_folder(DataConfig()) / "eval_bundle", "core.yaml").expanduser()
    if not (folder or path.parent.is_dir()):
        download_bundle(path.parent)
    if not path.is_file():
        raise UserError(f"there is no {path}. Give --core the unzipped folder that holds core.yaml and eval_data/")
    match read_yaml(path):
        case {"icl_tasks": [_, *_] as entries}:
            tasks = [read_task(path.parent, number, entry, limit) for number, entry in enumerate(entries, 1)]
        case _:
            raise UserError(f"{path} lists no tasks. Put them under `icl_tasks`")
    if len({task.label for task in tasks}) < len(tasks):
        raise UserError(f"{path} has two tasks with the same label: {', '.join(task.label for task in tasks)}")
    return tasks


def prompts_of(task: Task, index: int) -> list[str]:
    """Return each option's whole text, after the item's shots. Language modeling also gets its text without the end."""
    others = len(task.items) - 1
    drawn = random.Random(1234 + index).sample(range(others), min(task.shots, others))
    shots = (task.items[number + (number >= index)] for number in drawn)
    before = "".join(task.delimiter.join(shot.options[shot.gold]) + "\n\n" for shot in shots)
    options = task.items[index].options
    prompts = [before + task.delimiter.join(option) for option in options]
    if task.kind == "language_modeling":
        prompts.append((before + options[0][0] + task.delimiter).rstrip())
    return prompts


def scored_spans(kind: str, prompts: list[list[int]]) -> list[Span]:
    """Return each option's span. At least its last token is scored, unless that is the begin token."""
    if kind == "schema":
        suffix = max(1, len(commonprefix([ids[:0:-1] for ids in prompts])))
        return [(ids, max(1, len(ids) - suffix)) for ids in prompts]
    options = prompts[:1] if kind == "language_modeling" else prompts
    prefix = min(len(commonprefix(prompts)), min(map(len, options)) - 1)
    return [(ids, max(1, prefix)) for ids in options]


def windows(ids: list[int], start: int, context: int) -> Iterator[Example]:
    """Yield the end of `ids` that fits the model's window, with the loss mask set from `start` on.

    If the scored tokens alone outgrow the window, they are split over several, half a window at a time.
    """
    stop = len(ids)
    while stop > start:
        first = max(0, stop - context)
        scored_from = start if start > first else first + (context // 2 if first else 1)
        flags = np.where(np.arange(first, stop) >= scored_from, TRAINED, 0).astype(np.uint8)
        flags[0] = NEW_SEQUENCE | NEW_ANSWER
        yield Example(np.array(ids[first:stop]), flags)
        stop = scored_from


def is_likeliest(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.argmax(-1) == targets).float()


class Scorer:
    """Scores items with one model, and takes the shortcuts that the model's code allows."""

    def __init__(self, model: Transformer, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer, self.context = model, tokenizer, config.context
        self.device = model.embedding.weight.device
        self.shares_shots = shared_prefix.can_share_prefixes(config, training=False)
        self.packs = self.shares_shots or not probe.mixes_packed_sequences(config)
        self.alphabet = set(tokenizer.backend.get_vocab()) if tokenizer.kind == "char" else None
        self.unknown: set[str] = set()  # the characters that the alphabet has lacked so far

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return each text's tokens after the begin token, without characters that a character tokenizer lacks."""
        if self.alphabet:
            self.unknown |= set("".join(texts)) - self.alphabet
            left_out = dict.fromkeys(map(ord, self.unknown))
            texts = [text.translate(left_out) for text in texts]
        return [self.tokenizer.start() + ids.tolist() for ids in self.tokenizer.encode_batch(texts)]

    @torch.no_grad()
    def sums(self, examples: list[Example], **options: Any) -> np.ndarray:
        """Return the sum of each example's log-probs, or of the function `score`, from one packed forward pass."""
        batch = pack(examples)
        values = shared_prefix.log_probs(self.model, batch.to(self.device), self.shares_shots, **options)
        return np.bincount(batch.answer[0], values[0].float().cpu())

    def means(self, spans: list[Span], **options: Any) -> np.ndarray:
        """Return the mean over each span's scored tokens. It is minus infinity for a span that has none."""
        parts = [(number, part) for number, span in enumerate(spans) for part in windows(*span, self.context)]
        # Sorting puts sequences with a common prefix side by side, so that they can share it.
        parts.sort(key=lambda pair: pair[1].ids.tobytes())
        examples = [example for _, example in parts]
        passes = [examples] if self.packs and examples else [[example] for example in examples]
        sums = [value for together in passes for value in self.sums(together, **options)]
        if not np.isfinite(sums).all():
            raise UserError("the model's loss is not finite. Try --precision fp32, or an earlier checkpoint")
        totals = np.zeros(len(spans))
        np.add.at(totals, [number for number, _ in parts], sums)
        counts = np.array([len(ids) - start for ids, start in spans])
        return np.where(counts > 0, totals / counts.clip(min=1), -np.inf)

    def option_scores(self, task: Task, indices: range) -> Iterator[np.ndarray]:
        """Yield each item's mean log-prob by option. For language modeling, it is the share of likeliest tokens."""
        texts = [prompts_of(task, index) for index in indices]
        encoded = iter(self.encode(list(itertools.chain(*texts))))
        items = [scored_spans(task.kind, [next(encoded) for _ in own]) for own in texts]
        options = {"score": is_likeliest} if task.kind == "language_modeling" else {}
        # A forward pass takes whole items. Tokens that are shared cost it only their keys and values.
        most_tokens = max(sum(min(len(ids), self.context) for ids, _ in spans) for spans in items)
        size = max(1, BATCH_TOKENS * (4 if self.shares_shots else 1) // most_tokens)
        for first in range(0, len(items), size):
            together = items[first : first + size]
            means = self.means(list(itertools.chain(*together)), **options)
            yield from np.split(means, np.cumsum([len(spans) for spans in together[:-1]], dtype=int))

    def are_right(self, task: Task, indices: range) -> Iterator[bool]:
        for index, scores in zip(indices, self.option_scores(task, indices), strict=True):
            item = task.items[index]
            if task.kind == "language_modeling":  # A model cannot write a character that it lacks.
                yield bool(scores[0] == 1) and self.unknown.isdisjoint(item.options[0][1])
            else:
                yield bool(scores.argmax() == item.gold)


def summarized(tasks: list[Task], right: dict[str, list[bool]]) -> Scores:
    """Return each task's scores and their mean, with 95% intervals. `core` is None unless that mean is CORE."""
    by_task, variance = {}, 0.0
    for task in tasks:
        scores, items = with_interval("accuracy", np.array(right[task.label])), len(task.items)
        centered = (scores["accuracy"] - task.chance) / (1 - task.chance)
        by_task[task.label] = scores | {"centered": centered, "items": items}
        share = (sum(right[task.label]) + 2) / (items + 4)  # Agresti-Coull, so that 0 of 32 has a variance too
        variance += share * (1 - share) / (items + 4) / (1 - task.chance) ** 2
    mean = float(np.mean([scores["centered"] for scores in by_task.values()]))
    margin = 1.96 * variance**0.5 / len(tasks)
    is_core = by_task.keys() == CORE_TASKS and not any(task.is_cut for task in tasks)
    return {
        "tasks": by_task,
        "centered_mean": mean,
        "centered_mean_interval": [mean - margin, mean + margin],
        "core": mean if is_core else None,
    }


def score_core(model: Transformer, config: ModelConfig, tokenizer: Tokenizer, tasks: list[Task]) -> Scores:
    """Score a model in evaluation mode on the tasks that `load_bundle` has read."""
    scorer = Scorer(model, config, tokenizer)
    right: dict[str, list[bool]] = {task.label: [] for task in tasks}
    for number, task in enumerate(tasks, 1):
        indices, name = range(len(task.items)), f"task {number} of {len(tasks)}, {task.label}"
        for first in tqdm(indices[::ITEMS_AT_ONCE], name, unit="batch", disable=None, leave=False):
            right[task.label] += scorer.are_right(task, indices[first : first + ITEMS_AT_ONCE])
        say(f"{name}: {sum(right[task.label]):,} of {len(indices):,} right", error=True)
    if scorer.unknown:
        warn(f"the model's vocabulary lacks {len(scorer.unknown)} characters of the tasks, so those were left out")
    return summarized(tasks, right)
