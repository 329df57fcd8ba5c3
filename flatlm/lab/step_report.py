"""The documents of one step. Its rows depend on the config and the seed alone, so they can be drawn again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from config import Config
from config_io import run_of
from data import Data, Splitter
from flatlm.common import hub
from flatlm.common.console import invocation, table
from flatlm.common.errors import UserError
from flatlm.common.hardware import choose_device
from flatlm.dataset.examples import TRAINED
from flatlm.dataset.packing import Pick
from flatlm.dataset.token_cache import Corpus
from flatlm.layers.head import IGNORE
from flatlm.models import checkpoint
from flatlm.setup.plan import total_steps
from flatlm.setup.resolve_config import resolve
from flatlm.tokenizer import Tokenizer
from flatlm.training.run_folder import read_record
from pretrained import open_model

EXCERPT = 60  # characters


class Document(NamedTuple):
    """As much of one as a row holds."""

    source: str
    where: str
    tokens: int
    start: str  # of its text
    loss: float | None  # the mean over its trained tokens


def rows_of_step(config: Config, step: int) -> tuple[Data, list[Pick]]:
    """If the config is a run's, it goes on from the last place that the run stored before the step."""
    run = run_of(config.file) if config.file and config.file.stem == "config" else None
    record = read_record(run) if run else {}
    parent = record.get("parent")
    if parent and step <= parent["step"]:
        raise UserError(
            f"this branch began after step {parent['step']}. "
            f"Ask its parent: {invocation('data')} --config {parent['run']}/config.yaml --step {step}"
        )
    folders = checkpoint.numbered(run) if run else {}
    earlier = max((number for number in folders if number < step), default=0)
    saved = checkpoint.Checkpoint(folders[earlier or min(folders)]) if folders else None
    if saved:  # it has the tokenizer, and the commit of each hub dataset
        hub.pin(saved.state["circumstances"].get("hub_commits", {}))
    config, tokenizer, _ = resolve(config, saved)
    data = Data(config, tokenizer)
    steps = total_steps(config, data)
    if not 1 <= step <= steps:
        raise UserError(f"--step must be between 1 and the run's {steps:,} steps")
    data.plan(steps)
    if saved and earlier:
        data.load_state_dict(saved.state["data"])
    elif parent:
        earlier = parent["step"]
        data.load_state_dict(record["data"])
    else:
        data.start()
    data.advance((step - 1 - earlier) * config.train.batch_size)
    return data, data.take(config.train.batch_size)


def located(corpus: Corpus, document: int, position: int, tokenizer: Tokenizer) -> str:
    """For a document that is a whole file, the line of this position. Any other has its own line or row."""
    where, first = corpus.place(document)
    if not Path(where).is_file() or Path(where).suffix.lower() in (".bin", ".npy"):
        return where
    before = corpus.tokens[first : corpus.offset(document, position)]
    chunks = np.array_split(before, len(before) // 2**22 + 1)
    counts = sum(np.bincount(chunk, minlength=tokenizer.size) for chunk in chunks)
    breaks = sum(tokenizer.decode([int(i)]).count("\n") * counts[i] for i in np.flatnonzero(counts))  # type: ignore[index]
    return f"{where}, line {breaks + 1}"


def token_losses(model: Any, pick: Pick, config: Config, tokenizer: Tokenizer) -> np.ndarray:
    """Of each token of the row, and NaN for one that is not trained."""
    example = pick.rows[pick.number]
    [batch] = Splitter.for_run(config, tokenizer, 1).split([example], 1)
    moved = batch.to(next(model.parameters()).device)
    with torch.no_grad():
        logp = model(moved.ids, moved.targets, lengths=batch.lengths).float().cpu()
    losses = np.full(len(example.ids), np.nan)
    is_trained = np.arange(len(losses)) > 0 if example.flags is None else example.flags & TRAINED > 0
    losses[is_trained] = -logp[batch.targets != IGNORE].numpy()
    return losses


def documents_in(pick: Pick, data: Data, losses: np.ndarray | None) -> Iterator[Document]:
    corpus = pick.rows.corpus
    start, stop = pick.rows.span(pick.number)
    for document in range(corpus.document_at(start), corpus.document_at(stop - 1) + 1):
        first, last = np.clip(corpus.span(document), start, stop)
        if last - start == 1:  # only its end token, which the row before has as a target
            continue
        own = np.empty(0) if losses is None else losses[first - start : last - start]
        own = own[~np.isnan(own)]
        text = data.tokenizer.decode(corpus.read(first, min(last, first + EXCERPT)))[:EXCERPT]
        where = located(corpus, document, first, data.tokenizer)
        yield Document(data.source_of(pick), where, int(last - first), text, float(own.mean()) if len(own) else None)


def step_documents(config: Config, step: int, model_name: str | None = None) -> list[Document]:
    """With a model, the one with the highest loss comes first."""
    pretrained = (
        open_model(model_name, trust_code=config.trust_code or config.model.layer_names) if model_name else None
    )
    data, picks = rows_of_step(config, step)
    data.close()
    if not pretrained:
        return [document for pick in picks for document in documents_in(pick, data, None)]
    if not pretrained.tokenizer.backend.get_vocab().items() >= data.tokenizer.backend.get_vocab().items():
        raise UserError(f"{model_name} has another tokenizer than this run. Give --checkpoint one of the run's own")
    model = pretrained.load(choose_device(config.train.device))
    losses = [token_losses(model, pick, data.config, data.tokenizer) for pick in picks]
    documents = [one for pick, own in zip(picks, losses, strict=True) for one in documents_in(pick, data, own)]
    return sorted(documents, key=lambda document: -(document.loss or 0))


def step_report(config: Config, step: int, model_name: str | None) -> str:
    documents = step_documents(config, step, model_name)
    rows = [["loss" if model_name else "", "tokens", "source", "where", ""]]
    for source, where, tokens, start, loss in documents:
        rows.append(["" if loss is None else f"{loss:.3f}", f"{tokens:,}", source, where, repr(start)])
    skipped = ", which data.skip_steps leaves out" if step in config.data.skip_steps else ""
    return f"step {step:,} has {len(documents):,} documents{skipped}\n{table(rows)}"
