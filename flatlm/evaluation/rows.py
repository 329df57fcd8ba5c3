"""Which rows a model is given: those that its run held out, or those of a file, read as its run read its own."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from config import FORMS, Config, DataConfig, Source
from config_io import applied, override_layer
from data import Data
from flatlm.common import hub, named
from flatlm.common.errors import UserError
from flatlm.dataset.corpora import load_corpus
from flatlm.dataset.examples import NEW_SEQUENCE, TRAINED, Example
from flatlm.dataset.packing import Rows, Windows, lay_out
from flatlm.dataset.token_cache import Corpus
from flatlm.posttrain.chat import columns, formats
from flatlm.posttrain.chat.encoder import form_of
from flatlm.sources import sources
from flatlm.tokenizer import Tokenizer
from loss import objective_class
from pretrained import Pretrained


def reading(config: Config, form: str) -> Config:
    """A copy of the config whose data is read as `form`, whatever its objective was."""
    objective = next(name for name, reads in FORMS.items() if reads == form)
    return applied(config, {"objective": objective})


def with_settings(config: Config, settings: Sequence[str]) -> Config:
    for setting in settings:
        if not setting.strip().startswith(("data.", "rollout.")):
            raise UserError(f"--set {setting}: only keys of the data and rollout sections apply here")
    return applied(config, *map(override_layer, settings))


def config_of_run(pretrained: Pretrained, trust_code: bool) -> Config:
    assert pretrained.saved
    config = applied(pretrained.saved.config)
    config.asked = set()
    if ":" in config.objective and (trust_code or named.is_trusted(config.objective)):
        objective_class(config)  # which declares what it reads
    return reading(config, config.form or find_form(config.data))


def config_for_file(pretrained: Pretrained, path: str, settings: Sequence[str]) -> Config:
    """The run's columns and text field apply as far as the file has what they name. Its template is the tokenizer's."""
    sources.kind_of(path)
    config = Config(model=pretrained.config, data=DataConfig(path=path, seq_len=pretrained.config.context))
    if not pretrained.saved:
        return with_settings(config, settings)
    run = pretrained.saved.config
    config.rollout, config.data.new_tokens = run.rollout, run.data.new_tokens
    config.data.control_tokens = run.data.control_tokens
    run_sources = sorted([*(run.data.sources or []), *(run.data.val_sources or [])], key=lambda s: s.path != path)
    own: list[Source | DataConfig] = [*run_sources, run.data]
    maps = [source.columns for source in own if source.columns]
    fields = [source.text_field for source in own if source.text_field]
    wanted = {*fields, *(name for mapping in maps for theirs in mapping.values() for name in columns.named_in(theirs))}
    row = first_row(with_settings(config, settings).data, wanted)
    for header in (source.header for source in run_sources if source.header):
        headed = applied(config, {"data.path": None, "data.sources": [{"path": path, "header": header}]})
        if not row and (row := first_row(with_settings(headed, settings).data, wanted)):  # it has no header of its own
            config = headed
    config.data.text_field = next((field for field in fields if field.lower() in row), "text")
    config.data.columns = max((applicable(mapping, row) for mapping in maps), key=len, default={})
    return with_settings(config, settings)


def find_form(data: DataConfig) -> str:
    """Text, chats or pairs, by the first row's columns under the names that data.columns gives them."""
    mapped = {ours for ours, theirs in columns.mapping(sources.training_sources(data)[0]).items() if theirs}
    if not mapped - {*formats.SYSTEMS}:
        return form_of(data)
    return "pairs" if "chosen" in {*mapped, *first_row(data, set())} else "chats"


def first_row(data: DataConfig, wanted: set[str]) -> dict[str, object]:
    source, root = sources.training_sources(data)[0], sources.cache_folder(data)
    wanted = {name.lower() for name in wanted} | columns.wanted(source) | {"text"}
    with contextlib.suppress(UserError):  # reported when the file is really read, as for one of token ids
        for record in sources.read_records(source, wanted, root, sources.ignore):
            return {name.strip().lower(): value for name, value in record.fields.items()}
    return {}


def applicable(mapping: dict[str, str | None], row: dict[str, object]) -> dict[str, str | None]:
    """Those entries of data.columns whose columns the row has: new tickets come without their labels."""
    kept = {}
    for ours, theirs in mapping.items():
        with contextlib.suppress(UserError):
            if theirs:
                columns.value_of(ours.lower(), theirs, row)
            kept[ours] = theirs
    return kept if any(kept.values()) else {}


def corpora_of_file(config: Config, tokenizer: Tokenizer, limit: int | None) -> dict[str, Corpus]:
    """Read the file's first `limit` records. Text is read whole, since its records are not what is scored."""
    limit = None if config.form == "text" else limit
    return {
        str(source.name): load_corpus(source, config, tokenizer, shuffle=False, limit=limit)
        for source in sources.training_sources(config.data)
    }


def first_rows(corpus: Corpus, config: Config, stride: int | None, limit: int | None) -> Rows:
    """Lay the corpus out as rows. With a `stride` they overlap, and every token is still scored once."""
    length = config.data.row_length
    rows = Windows(corpus, length, stride, score_once=True) if stride else lay_out(corpus, config, training=False)
    if limit and limit < len(rows):
        return first_rows(dataclasses.replace(corpus, stop=rows.span(limit - 1)[1]), config, stride, None)
    return rows


def held_out_corpora(pretrained: Pretrained, config: Config, test: bool) -> dict[str, Corpus]:
    """By source, and all of them, whatever eval.max_batches says."""
    assert pretrained.saved
    hub.pin(pretrained.saved.state["circumstances"].get("hub_commits", {}))
    as_trained = applied(config)
    run = pretrained.saved.config  # which rows are held out may depend on these two
    as_trained.data.seq_len, as_trained.rollout.max_tokens = run.data.seq_len, run.rollout.max_tokens
    with contextlib.closing(Data(as_trained, pretrained.tokenizer)) as data:
        rows = data.test if test else data.validation
    if not rows and test:
        raise UserError("this run has no test set. Train with data.test_fraction or data.test_path, or give --data")
    if not rows:
        raise UserError("this run held nothing out. Give --data or --tasks")
    use = "test" if test else "validation"
    then = [part["digest"] for part in pretrained.saved.state["statistics"] if part["use"] == use]
    was_chosen = any(key.startswith(("data.val_", "data.test_")) for key in config.asked)
    if then != [part.corpus.facts["digest"] for part in rows.values()] and not was_chosen:
        raise UserError(
            f"{', '.join(rows)} has changed since {pretrained.name} was trained, so the rows that it would now "
            "hold out may have been trained on. Put the data back, or give --data"
        )
    return {name: part.corpus for name, part in rows.items()}


def questions_of(held_out: dict[str, Rows], config: Config, tokenizer: Tokenizer, test: bool) -> list[Example]:
    """Held-out chats or pairs as prompts, with the other columns that rewards read.

    The token cache of a chat holds no columns. So its sources are read again as prompts, and matched by their tokens.
    """
    asked = {prompt for rows in held_out.values() for row in range(len(rows)) for prompt in prompts_in(rows[row])}
    config = reading(config, "prompts")
    data = config.data
    data.seq_len, data.too_long, data.max_dropped = data.row_length + config.rollout.max_tokens, "drop", 1.0
    apart = sources.test_sources(data) if test else sources.validation_sources(data)
    by_name = {source.name: source for source in [*sources.training_sources(data), *apart]}
    questions = []
    for source in (by_name[name] for name in held_out):
        if source.streaming:
            raise UserError(f"{source.name} is a stream, so its held-out rows cannot be asked again. Give --data")
        source = dataclasses.replace(source, too_long=None, max_dropped=None)
        rows = lay_out(load_corpus(source, config, tokenizer, shuffle=False), config, training=False)
        questions += [rows[row] for row in range(len(rows)) if rows[row].ids.astype(np.int64).tobytes() in asked]
    return questions


def prompts_in(example: Example) -> list[bytes]:
    """The tokens before each of its answers."""
    assert example.flags is not None
    starts = np.flatnonzero(example.flags & NEW_SEQUENCE)
    answers = np.flatnonzero(np.diff((example.flags & TRAINED).astype(int)) > 0) + 1
    return [example.ids[starts[starts < end][-1] : end].astype(np.int64).tobytes() for end in answers]
