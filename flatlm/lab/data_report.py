"""Tokenize and cache the data ahead of training, and inspect it.

python data.py --config configs/25m.yaml --tokens 1e9    print statistics, duplicates and sample sequences
python data.py --config RUN/config.yaml --step 4120      list the documents in one training step
python data.py --config configs/25m.yaml --overlap FILE  find a benchmark's items in the training text
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from config import Config
from config_io import config_parser, load_config, run_of
from data import Data, Splitter
from flatlm.common import hub
from flatlm.common.console import invocation, say, table, warn
from flatlm.common.errors import UserError
from flatlm.common.hardware import choose_device
from flatlm.dataset.examples import TRAINED, Example, Pick
from flatlm.dataset.mixture import Feed
from flatlm.dataset.streaming import StreamFeed
from flatlm.dataset.token_cache import Corpus
from flatlm.lab.overlap import overlap_report
from flatlm.layers.head import IGNORE
from flatlm.models import checkpoint
from flatlm.models.building import require_causal
from flatlm.setup.data_stats import describe_data, notes
from flatlm.setup.plan import total_steps
from flatlm.setup.resolve_config import resolve
from flatlm.sources.sources import cache_folder
from flatlm.tokenizer import Tokenizer
from flatlm.training.run_folder import read_record
from loss import objective_class
from pretrained import open_model

EXCERPT = 60  # characters
COMMONEST = 3  # documents that are shown of each source


def is_trained(example: Example) -> np.ndarray:
    return np.arange(len(example.ids)) > 0 if example.flags is None else example.flags & TRAINED > 0


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """Return the example as text, with the tokens that are trained between « and »."""
    runs = np.split(example.ids, np.flatnonzero(np.diff(is_trained(example))) + 1)
    texts = ["".join(tokenizer.decode_stream(run, inside=index > 0, special=True)) for index, run in enumerate(runs)]
    return "".join(f"«{text}»" if index % 2 else text for index, text in enumerate(texts))


def duplicates(feed: Feed, tokenizer: Tokenizer) -> tuple[float, list[list[str]]]:
    """Return the share of the documents that repeat an earlier one, and a line for each of the commonest."""
    corpus, held = feed.rows.corpus, feed.held_out or feed.sealed
    if isinstance(feed, StreamFeed) and held:  # A stream is judged by its first block, less what is held out.
        corpus = dataclasses.replace(corpus, stop=held.start)
    documents = corpus.documents()
    is_first_part = np.diff(corpus.note_offsets[: documents.stop], prepend=-1) != 0  # A passage may have been cut out.
    numbers = np.flatnonzero(is_first_part)
    _, firsts, counts = np.unique(corpus.fingerprints[numbers], return_index=True, return_counts=True)
    lines = []
    for index in np.argsort(-counts, kind="stable")[:COMMONEST]:
        if counts[index] > 1:
            document = numbers[firsts[index]]
            text = tokenizer.decode(corpus.document(document)[:EXCERPT])[:EXCERPT]
            lines.append([f"  {counts[index]:,} times", corpus.place(document)[0], repr(text)])
    return 1 - len(counts) / len(numbers), lines


def survey(config: Config, stream_tokens: float | None) -> None:
    config, tokenizer, _ = resolve(config)
    data = Data(config, tokenizer)
    size, steps = config.train.largest_batch, total_steps(config, data)
    for stream in data.streams:
        stream.keep_blocks = True
    data.begin_training()
    data.plan(steps)
    data.start()
    repeated = {name: duplicates(feed, tokenizer) for name, feed in data.feeds.items()}
    say(describe_data(data, {name: share for name, (share, _) in repeated.items()}))
    for note in notes(data):
        warn(note)
    for name, (_, lines) in repeated.items():
        if lines:
            say(f"the commonest documents of {name}:\n{table(lines)}")
    for rows, index in data.take(min(size, 2)):
        say(f"--- an example of step 1; «trained tokens» are marked ---\n{marked(rows[index], tokenizer)[:2000]}")
    if data.streams:
        examples = stream_tokens / data.tokens_per_row if stream_tokens else data.batches.rows_in(steps)
        read_ahead = 2 * config.rollout.interval
        for _ in tqdm(range(math.ceil(examples / size) + read_ahead), "caching streams", unit=" steps", disable=None):
            data.take(size)
    say(f"cached in {cache_folder(config.data)}")


class Document(NamedTuple):
    """The part of a document that one example holds."""

    source: str
    where: str
    tokens: int
    start: str  # of its text
    loss: float | None  # the mean over its trained tokens


def rows_of_step(config: Config, step: int) -> tuple[Data, list[Pick]]:
    """Draw a step's examples again. For a run's config, start from its last checkpoint before that step."""
    run = run_of(config.file) if config.file and config.file.stem == "config" else None
    record = read_record(run) if run else {}
    parent = record.get("parent")
    if parent and step <= parent["step"]:
        command = f"{invocation('data')} --config {parent['run']}/config.yaml --step {step}"
        raise UserError(f"step {step} was trained by the parent, before this run branched from it. Run: {command}")
    folders = checkpoint.numbered(run) if run else {}
    earlier = max((number for number in folders if number < step), default=0)
    saved = checkpoint.Checkpoint(folders[earlier or min(folders)]) if folders else None
    if saved:  # It has the tokenizer, and the commit of each hub dataset.
        hub.pin(saved.state["circumstances"].get("hub_commits", {}))
    config, tokenizer, _ = resolve(config, saved)
    data = Data(config, tokenizer)
    steps = total_steps(config, data)
    if not 1 <= step <= max([steps, *folders]):  # Under a token budget, a run may have gone past its plan.
        raise UserError(f"--step must be between 1 and the run's {steps:,} steps")
    data.plan(steps)
    if saved and earlier:
        data.load_state_dict(saved.state["data"])
    elif parent:
        earlier = parent["step"]
        data.load_state_dict(record["data"])
    else:
        data.start()
    data.advance(data.rows_in_next(step - 1 - earlier))
    return data, data.take(data.rows_in_next(1))


def located(corpus: Corpus, document: int, position: int, tokenizer: Tokenizer) -> str:
    """Return a document's location. If the document is a whole text file, add the line number of `position`."""
    where, first = corpus.place(document)
    if not Path(where).is_file() or Path(where).suffix.lower() in (".bin", ".npy"):
        return where
    before = corpus.tokens[first : corpus.offset(document, position)]
    chunks = np.array_split(before, len(before) // 2**22 + 1)
    counts = sum(np.bincount(chunk, minlength=tokenizer.size) for chunk in chunks)
    breaks = sum(tokenizer.decode([int(i)]).count("\n") * counts[i] for i in np.flatnonzero(counts))  # type: ignore[index]
    return f"{where}, line {breaks + 1}"


def token_losses(model: Any, example: Example, data: Data) -> np.ndarray:
    """Return the loss of each token of the example. It is NaN for one that is not trained, or if there is no model."""
    losses = np.full(len(example.ids), np.nan)
    if model is not None:
        [batch] = Splitter.for_run(data.config, data.tokenizer, 1).split([example], 1)
        moved = batch.to(next(model.parameters()).device)
        with torch.no_grad():
            logp = model(moved.ids, moved.targets, lengths=batch.lengths).float().cpu()
        losses[is_trained(example)] = -logp[batch.targets != IGNORE].numpy()
    return losses


def documents_in(pick: Pick, data: Data, model: Any) -> Iterator[Document]:
    corpus, losses = pick.rows.corpus, token_losses(model, pick.rows[pick.number], data)
    start, stop = pick.rows.span(pick.number)
    for document in range(corpus.document_at(start), corpus.document_at(stop - 1) + 1):
        first, last = np.clip(corpus.span(document), start, stop)
        if last - start == 1:  # This is only its end token, which the example before has as a target.
            continue
        own = losses[first - start : last - start]
        own = own[~np.isnan(own)]
        text = data.tokenizer.decode(corpus.read(first, min(last, first + EXCERPT)))[:EXCERPT]
        where = located(corpus, document, first, data.tokenizer)
        yield Document(data.source_of(pick), where, int(last - first), text, float(own.mean()) if len(own) else None)


def step_documents(config: Config, step: int, model_name: str | None = None) -> list[Document]:
    """List the documents of a step. With a model, the one with the highest loss comes first."""
    data, picks = rows_of_step(config, step)
    data.close()
    model = None
    if model_name:
        pretrained = open_model(model_name, trust_code=config.trust_code or config.model.layer_names)
        if not pretrained.tokenizer.backend.get_vocab().items() >= data.tokenizer.backend.get_vocab().items():
            raise UserError(f"{model_name} has another tokenizer. Give --checkpoint one of the run's own checkpoints")
        require_causal(pretrained.config, "--checkpoint")
        model = pretrained.load(choose_device(config.train.device))
    documents = [document for pick in picks for document in documents_in(pick, data, model)]
    return sorted(documents, key=lambda document: -(document.loss or 0))


def step_report(config: Config, step: int, model_name: str | None) -> str:
    documents = step_documents(config, step, model_name)
    rows = [["loss" if model_name else "", "tokens", "source", "where", ""]]
    for source, where, tokens, start, loss in documents:
        rows.append(["" if loss is None else f"{loss:.3f}", f"{tokens:,}", source, where, repr(start)])
    skipped = ", which data.skip_steps leaves out" if step in config.data.skip_steps else ""
    return f"step {step:,} has {len(documents):,} documents{skipped}\n{table(rows)}"


def main() -> None:
    parser = config_parser(__doc__)
    parser.add_argument("--demo", action="store_true", help="apply the config's demo block")
    jobs = parser.add_mutually_exclusive_group()
    jobs.add_argument("--tokens", type=float, metavar="N", help="streamed tokens to cache (default: the whole run's)")
    jobs.add_argument("--step", type=int, metavar="N", help="list this step's documents")
    jobs.add_argument("--overlap", metavar="FILE", help="find this file's items in the training text")
    parser.add_argument("--checkpoint", metavar="MODEL", help="with --step: show each document's loss under this model")
    args = parser.parse_args()
    if args.checkpoint and args.step is None:
        raise UserError("--checkpoint scores the documents of a step. Add --step N")
    config = load_config(args.config, args.set, args.demo)
    config.trust_code = args.trust_code
    if args.step is not None:
        say(step_report(config, args.step, args.checkpoint))
    elif args.overlap:
        objective_class(config).settle_config(config)  # which says whether the rows are text or chats
        config.data.seq_len = config.data.seq_len or 1  # nothing is tokenized
        say(overlap_report(args.overlap, config))
    else:
        survey(config, args.tokens)
