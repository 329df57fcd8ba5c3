"""Loads the data to evaluate on: a run's validation or test set, or a file read with the run's data settings."""

import contextlib
import dataclasses
from collections.abc import Sequence

from config import FORMS, Config, DataConfig, Source
from config_io import applied, override_layer
from data import Data
from flatlm.common import hub, named
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Rows, Windows, lay_out
from flatlm.dataset.token_cache import Corpus
from flatlm.posttrain.chat import columns, formats
from flatlm.posttrain.chat.encoder import form_of
from flatlm.sources import sources
from loss import objective_class
from pretrained import Pretrained


def reading(config: Config, form: str) -> Config:
    """Return a copy of the config whose data is read as `form`, whatever its objective was."""
    objective = next(name for name, reads in FORMS.items() if reads == form)
    return applied(config, {"objective": objective})


def with_settings(config: Config, settings: Sequence[str]) -> Config:
    for setting in settings:
        if not setting.strip().startswith(("data.", "rollout.")):
            raise UserError(f"--set {setting}: only keys in data, rollout, model.args and loss.args can be set here")
    return applied(config, *map(override_layer, settings))


def config_of_run(pretrained: Pretrained, trust_code: bool) -> Config:
    assert pretrained.saved
    config = applied(pretrained.saved.config)
    if ":" in config.objective and (trust_code or named.is_trusted(config.objective)):
        objective_class(config)  # Loading the class records which form of data it reads.
    return reading(config, config.form or find_form(config.data))


def config_for_file(pretrained: Pretrained, path: str, settings: Sequence[str]) -> Config:
    """Return a config that reads a file with the run's header, columns and text field, as far as those fit it."""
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
        if not row and (row := first_row(with_settings(headed, settings).data, wanted)):  # The file has no header.
            config = headed
    config.data.text_field = next((field for field in fields if field.lower() in row), "text")
    config.data.columns = max((applicable(mapping, row) for mapping in maps), key=len, default={})
    return with_settings(config, settings)


def find_form(data: DataConfig) -> str:
    """Tell text, chats and pairs apart, by the first row's columns under the names that data.columns gives them."""
    mapped = {ours for ours, theirs in columns.mapping(sources.training_sources(data)[0]).items() if theirs}
    if not mapped - {*formats.SYSTEMS}:
        return form_of(data)
    return "pairs" if "chosen" in {*mapped, *first_row(data, set())} else "chats"


def first_row(data: DataConfig, wanted: set[str]) -> dict[str, object]:
    source, root = sources.training_sources(data)[0], sources.cache_folder(data)
    wanted = {name.lower() for name in wanted} | columns.wanted(source) | {"text"}
    with contextlib.suppress(UserError):  # A fault is reported later, when the whole file is read.
        for record in sources.read_records(source, wanted, root, sources.ignore):
            return {name.strip().lower(): value for name, value in record.fields.items()}
    return {}


def applicable(mapping: dict[str, str | None], row: dict[str, object]) -> dict[str, str | None]:
    """Keep the entries of data.columns whose columns the row has, since new questions come without their labels."""
    kept = {}
    for ours, theirs in mapping.items():
        with contextlib.suppress(UserError):
            if theirs:
                columns.value_of(ours.lower(), theirs, row)
            kept[ours] = theirs
    return kept if any(kept.values()) else {}


def first_rows(corpus: Corpus, config: Config, stride: int | None, limit: int | None) -> Rows:
    """Lay the corpus out as rows. With a `stride` they overlap, and every token is still scored once."""
    length = config.data.row_length
    rows = Windows(corpus, length, stride, score_once=True) if stride else lay_out(corpus, config, training=False)
    if limit and limit < len(rows):
        return first_rows(dataclasses.replace(corpus, stop=rows.span(limit - 1)[1]), config, stride, None)
    return rows


def held_out_corpora(pretrained: Pretrained, config: Config, test: bool) -> dict[str, Corpus]:
    """Return the run's validation or test data by source. It is whole, whatever eval.max_batches says."""
    assert pretrained.saved
    hub.pin(pretrained.saved.state["circumstances"].get("hub_commits", {}))
    as_trained = applied(config)
    run = pretrained.saved.config  # The run's lengths may have decided which examples were held out.
    as_trained.data.seq_len, as_trained.rollout.max_tokens = run.data.seq_len, run.rollout.max_tokens
    with contextlib.closing(Data(as_trained, pretrained.tokenizer)) as data:
        rows = data.test if test else data.validation
    use = "test" if test else "validation"
    if not rows:
        raise UserError(f"this run has no {use} set. Give --data FILE")
    then = [part["digest"] for part in pretrained.saved.state["statistics"] if part["use"] == use]
    if then != [part.corpus.metadata["digest"] for part in rows.values()]:
        raise UserError(
            f"{', '.join(rows)} has changed since {pretrained.name} was trained, so its {use} set may now hold "
            "examples that were trained on. Restore the original data, or give --data FILE"
        )
    return {name: part.corpus for name, part in rows.items()}
