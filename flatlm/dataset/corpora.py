"""Builds what a config's data needs, once, and finds it in the cache ever after: the tokenizer and each corpus."""

import dataclasses
import difflib
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from config import Config, DataConfig, Source
from flatlm.common.errors import UserError
from flatlm.dataset import held_out, stats, token_cache
from flatlm.dataset.documents import make_encoder, token_file_pieces
from flatlm.dataset.examples import Piece
from flatlm.dataset.held_out import HeldOut
from flatlm.dataset.mixture import Feed
from flatlm.dataset.packing import Rows, lay_out
from flatlm.dataset.token_cache import Corpus
from flatlm.sources import sources
from flatlm.sources.records import Record, digest
from flatlm.tokenizer import Tokenizer, bpe_tokenizer, byte_tokenizer, char_tokenizer, load_tokenizer

BPE_BYTES = 100_000_000  # of each source, from which the merges are learned
BPE_STREAM_ROWS = 20_000
BPE_DOCUMENTS = 1000  # so many tell where a whole source's held-out end begins, in the order of their hashes
BPE_LEAST_FRACTION = 0.05  # but only roughly, so a smaller held-out fraction counts as this


def records_of(source: Source, config: Config) -> Iterator[Record]:
    """Read a source to learn a vocabulary. What is doubtful or broken is reported when it is tokenized."""
    root = sources.cache_folder(config.data)
    if config.form == "text" and sources.token_files(source, root):
        raise UserError(f"{source.path} holds ids, not text. Set data.tokenizer to the one that made it")
    return sources.read_records(source, make_encoder(source, config).wanted, root, sources.ignore, keep_broken=True)


def learn_characters(every: list[Source], config: Config) -> Tokenizer:
    if any(source.streaming for source in every):
        raise UserError("a character vocabulary needs the whole corpus, not a stream. Set data.tokenizer=byte")
    characters: set[str] = set()
    several = config.form != "text"
    for source in every:
        encoder = make_encoder(source, config)
        characters.update(encoder.own_characters)
        documents = 0
        for piece in encoder.vocabulary_pieces(records_of(source, config)):
            characters.update(piece.ids.tobytes().decode())
            documents += bool(piece.key)
        stats.check_dropped(encoder.tally.facts(), source, config.data)
        several |= documents > 1
    if not characters:
        raise UserError(f"{every[0].path} holds no text. Check the file and data.text_field")
    return char_tokenizer(characters, with_end=several)


def as_bytes(records: Iterable[Record], source: Source, config: Config, enough: float = math.inf) -> Corpus:
    """Return a corpus of the first BPE_BYTES. Until it has `enough` documents, later ones are listed with no text."""

    def pieces() -> Iterator[Piece]:
        room, documents, open_size = BPE_BYTES, 0, 0
        for piece in encoder.vocabulary_pieces(records):
            yield piece._replace(ids=piece.ids[: max(room, 0)])
            room -= len(piece.ids)
            documents += bool(piece.key)
            open_size = 0 if piece.key else open_size + len(piece.ids)
            if room <= 0 and (documents >= enough or (may_stop_inside and not documents)):
                if open_size:  # the document ends here
                    yield piece._replace(ids=piece.ids[:0], size=open_size, key=b"\xff" * 8, fingerprint=b"\xff" * 8)
                return

    # What is held out of a single long text is its end.
    may_stop_inside = enough < math.inf and max(len(sources.paths(source)), len(sources.file_stats(source))) == 1
    encoder = make_encoder(source, config)
    write = functools.partial(token_cache.write_corpus, pieces=pieces(), vocab_size=256, facts=encoder.tally.facts)
    with token_cache.entry_or_temporary(None, write) as folder:
        return token_cache.open_corpus(folder)


def safely_before(corpus: Corpus, fraction: float) -> int:
    """Return a position that lies before the held-out end, which cannot be known exactly until there is a tokenizer."""
    if not (fraction and len(corpus)):
        return len(corpus)
    size = corpus.sizes[-1] * (1 - fraction) ** 2  # about twice the fraction
    document = int(corpus.sizes.searchsorted(size))
    inside = corpus.begin(document) + size - (corpus.sizes[document - 1] if document else 0)
    at_an_edge, _ = held_out.cut_off(corpus, fraction, whole_documents=True)
    return int(min(inside, corpus.ends[document], at_an_edge.stop))


def bpe_texts(config: Config) -> Iterator[str]:
    """Yield the start of each training source, less all that will be held out."""
    data = config.data
    training = []
    held = HeldOut(byte_tokenizer(), [], [])
    for source in sources.training_sources(data):
        fraction = sources.val_fraction(source, data) + (data.test_fraction or 0)
        if source.streaming:  # its held-out part comes from its first block
            from flatlm.dataset.streaming import BlockReader

            blocks = BlockReader(source, config).first_blocks()
            corpus = as_bytes(next(blocks), source, config)
            later = itertools.islice(itertools.chain.from_iterable(blocks), BPE_STREAM_ROWS)
            training.append(as_bytes(later, source, config))
        else:
            corpus = as_bytes(records_of(source, config), source, config, BPE_DOCUMENTS if fraction else 0)
            if fraction and len(corpus) >= BPE_BYTES:
                fraction = max(fraction, BPE_LEAST_FRACTION)
        at = safely_before(corpus, fraction)
        training.append(dataclasses.replace(corpus, stop=at))
        held.fractions.append(dataclasses.replace(corpus, start=at))
    for source in named_held_out(data):
        if not sources.token_files(source, sources.cache_folder(data)):
            held.sources.append(as_bytes(records_of(source, config), source, config))
    for corpus in map(held.removed_from, training) if data.decontaminate else training:
        for text in map(corpus.document, corpus.documents()):
            for start in range(0, len(text), 2**20):
                yield text[start : start + 2**20].astype("uint8").tobytes().decode(errors="ignore")


def named_held_out(data: DataConfig) -> list[Source]:
    return sources.validation_sources(data) + sources.test_sources(data)


def make_tokenizer(config: Config) -> Tokenizer:
    """Return the tokenizer of a model that starts from scratch."""
    data, name = config.data, config.data.tokenizer or "byte"
    if name == "byte":
        return byte_tokenizer()
    if name not in ("char", "bpe"):
        near = difflib.get_close_matches(name.lower(), ["char", "byte", "bpe"], cutoff=0.7)
        if near and not Path(name).exists():
            raise UserError(f"data.tokenizer is {name}. Did you mean {near[0]}?")
        tokenizer = load_tokenizer(name)
        tokenizer.chats = False
        return tokenizer
    root = sources.cache_folder(data)
    every = sources.training_sources(data) + named_held_out(data)

    def build(folder: Path) -> None:
        size = data.bpe_vocab_size
        (learn_characters(every, config) if name == "char" else bpe_tokenizer(bpe_texts(config), size)).save(folder)

    settings: list[Any] = [name, config.form, data.row_rules]
    if name == "bpe":
        settings += [data.bpe_vocab_size, data.val_fraction, data.test_fraction, data.decontaminate]
    if any(source.streaming for source in every):
        settings += [config.seed, data.block_rows]
    marks = [sources.fingerprint(source, config.form == "text", root) for source in every]
    key = digest(token_cache.VERSION, settings, marks)
    return load_tokenizer(token_cache.entry(root / "tokenizers" / key, build))


def cached_corpus(source: Source, config: Config, tokenizer: Tokenizer, shuffle: bool, limit: int | None) -> Corpus:
    encoder, root = make_encoder(source, config), sources.cache_folder(config.data)
    is_text, note = encoder.form == "text", encoder.tally.remarks.append

    def build(folder: Path) -> None:
        pieces: Iterator[Piece]
        if is_text and (files := sources.token_files(source, root, note)):
            pieces = (piece for path in files for piece in token_file_pieces(path, source, tokenizer))
        else:
            records = sources.read_records(source, encoder.wanted, root, note, keep_broken=True)
            pieces = encoder.pieces(itertools.islice(records, limit), tokenizer)
        token_cache.write_corpus(folder, pieces, tokenizer.size, encoder.tally.facts, str(source.name), shuffle)

    mark = sources.fingerprint(source, is_text, root)
    key = digest(token_cache.VERSION, mark, encoder.settings(tokenizer), shuffle, limit)
    return token_cache.open_corpus(token_cache.entry(root / "corpora" / key, build), tokenizer.eos)


def load_corpus(
    source: Source, config: Config, tokenizer: Tokenizer, shuffle: bool = True, limit: int | None = None
) -> Corpus:
    """Return the source's tokens, if the config allows what was dropped. A `limit` reads only so many records."""
    corpus = cached_corpus(source, config, tokenizer, shuffle, limit)
    # These are read only for a refusal, so that the launch which follows its advice is not refused for them.
    others = ((cached_corpus(s, config, tokenizer, False, None).facts, s) for s in named_held_out(config.data))
    stats.check_dropped(corpus.facts, source, config.data, others=others)
    if len(corpus) < (2 if config.form == "text" else 1):
        why = json.dumps(corpus.facts["counts"]) if corpus.facts["counts"] else "no rows"
        advice = "Check the file and its field names"
        if fitting := corpus.facts["fitting_length"]:
            advice = f"Set data.seq_len={fitting}"
        raise UserError(f"{source.path} holds nothing to train on ({why}). {advice}")
    return corpus


def hold_out(feeds: dict[str, Feed], config: Config, tokenizer: Tokenizer) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """Return the validation and test rows by source. Their copies leave every feed, and the test's leave both."""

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
        raise UserError(f"{empty[0]} is too small to split, or all test text. {advice}")
    for name, feed in feeds.items():
        feed.leave_out(held)
        if not len(feed.rows):
            raise UserError(
                f"nothing of {name} is left to train on: its validation or test text is a copy of it, or it only "
                "repeats itself. Hold out other text with data.val_path, or none with data.val_fraction=0"
            )
    return validation, test
