"""Build a config's tokenizer and the corpus of each source, or load them from the cache if they were built before."""

import difflib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from config import Config, Source
from flatlm.common.errors import UserError
from flatlm.dataset import stats, token_cache
from flatlm.dataset.documents import make_encoder, token_file_pieces
from flatlm.dataset.examples import Rows, lay_out
from flatlm.dataset.held_out import HeldOut
from flatlm.dataset.mixture import Feed
from flatlm.dataset.token_cache import Corpus, Piece
from flatlm.sources import sources
from flatlm.sources.records import digest
from flatlm.tokenizer import Tokenizer, byte_tokenizer, load_tokenizer


def make_tokenizer(config: Config) -> Tokenizer:
    """Return the tokenizer for a model that is trained from scratch."""
    name = config.data.tokenizer or "byte"
    if name == "byte":
        return byte_tokenizer()
    if name not in ("char", "bpe"):
        near = difflib.get_close_matches(name.lower(), ["char", "byte", "bpe"], cutoff=0.7)
        if near and not Path(name).exists():
            raise UserError(f"data.tokenizer is {name}. Did you mean {near[0]}?")
        tokenizer = load_tokenizer(name)
        tokenizer.chats = False
        return tokenizer
    from flatlm.dataset.vocabulary import learned_tokenizer

    return learned_tokenizer(name, config)


def cached_corpus(source: Source, config: Config, tokenizer: Tokenizer, shuffle: bool, limit: int | None) -> Corpus:
    encoder, root = make_encoder(source, config), sources.cache_folder(config.data)
    is_text, note = config.reads_text, encoder.tally.remarks.append

    def build(folder: Path) -> None:
        pieces: Iterator[Piece]
        if is_text and (files := sources.token_files(source, root, note)):
            pieces = (piece for path in files for piece in token_file_pieces(path, source, tokenizer))
        else:
            records = sources.read_records(source, encoder.wanted, root, note, keep_broken=True)
            pieces = encoder.pieces(itertools.islice(records, limit), tokenizer)
        token_cache.write_corpus(folder, pieces, tokenizer.size, encoder.tally.metadata, str(source.name), shuffle)

    fingerprint = sources.fingerprint(source, is_text, root)
    key = digest(token_cache.VERSION, fingerprint, encoder.settings(tokenizer), shuffle, limit)
    return token_cache.open_corpus(token_cache.entry(root / "corpora" / key, build), tokenizer.eos)


def load_corpus(
    source: Source, config: Config, tokenizer: Tokenizer, shuffle: bool = True, limit: int | None = None
) -> Corpus:
    """Return the source's corpus, or raise an error if too many records were dropped. `limit` caps the records read."""
    corpus = cached_corpus(source, config, tokenizer, shuffle, limit)
    # The held-out sources are read only if the check fails, so that the suggested fix is enough for them too.
    others = (
        (cached_corpus(s, config, tokenizer, False, None).metadata, s) for s in sources.named_held_out(config.data)
    )
    stats.check_dropped(corpus.metadata, source, config.data, others=others)
    if len(corpus) < (2 if config.reads_text else 1):
        why = json.dumps(corpus.metadata["counts"]) if corpus.metadata["counts"] else "no records"
        fitting = corpus.metadata["fitting_length"]
        advice = f"Set data.seq_len={fitting}" if fitting else "Check the file and its field names"
        raise UserError(f"{source.path} holds nothing to train on ({why}). {advice}")
    return corpus


def hold_out(feeds: dict[str, Feed], config: Config, tokenizer: Tokenizer) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """Return the validation and test examples by source, and remove held-out text from the training feeds.

    Copies of test text are removed from the validation set too.
    """

    def load(named: list[Source]) -> dict[str, Corpus]:
        return {str(source.name): load_corpus(source, config, tokenizer, shuffle=False) for source in named}

    data, root = config.data, sources.cache_folder(config.data)
    val_parts = {name: feed.held_out for name, feed in feeds.items() if feed.held_out is not None}
    test_parts = {name: feed.sealed for name, feed in feeds.items() if feed.sealed is not None}
    val_sources, test_sources = load(sources.validation_sources(data)), load(sources.test_sources(data))
    tested = held = HeldOut(tokenizer, [], [])
    if data.decontaminate:
        tested = HeldOut(tokenizer, [*test_parts.values()], [*test_sources.values()])
        held = HeldOut(tokenizer, [*val_parts.values(), *tested.fractions], [*val_sources.values(), *tested.sources])
    validated = {name: tested.removed_from(corpus, root) for name, corpus in (val_parts | val_sources).items()}
    validation = {name: lay_out(corpus, config, training=False) for name, corpus in validated.items()}
    test = {name: lay_out(corpus, config, training=False) for name, corpus in (test_parts | test_sources).items()}
    if empty := [name for name, rows in [*validation.items(), *test.items()] if not len(rows)]:
        advice = "Add data, or set data.val_path or data.val_fraction=0"
        raise UserError(f"{empty[0]} is too small to split, or holds only copies of test text. {advice}")
    for name, feed in feeds.items():
        feed.leave_out(held)
        if not len(feed.rows):
            raise UserError(
                f"nothing of {name} is left to train on: all its text also appears in the validation or test set, or "
                "it only repeats itself. Validate on other text with data.val_path, or set data.val_fraction=0"
            )
    return validation, test
