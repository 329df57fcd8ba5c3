"""Learn the vocabulary for data.tokenizer=char or bpe from the data. BPE is never trained on held-out text."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from config import Config, Source
from flatlm.common.errors import UserError
from flatlm.dataset import held_out, stats, token_cache
from flatlm.dataset.documents import make_encoder
from flatlm.dataset.held_out import HeldOut
from flatlm.dataset.token_cache import Corpus, Piece
from flatlm.sources import sources
from flatlm.sources.records import Record, digest
from flatlm.tokenizer import Tokenizer, bpe_tokenizer, byte_tokenizer, char_tokenizer, load_tokenizer

BPE_BYTES = 100_000_000  # bytes of each source that the merges are learned from
BPE_STREAM_ROWS = 20_000
BPE_DOCUMENTS = 1000  # documents needed to estimate where a source's held-out part starts in hash order
BPE_LEAST_FRACTION = 0.05  # that estimate is rough, so a smaller held-out fraction is rounded up to this


def records_of(source: Source, config: Config) -> Iterator[Record]:
    """Read a source's records without warnings or parse errors, which are reported later, when it is tokenized."""
    root = sources.cache_folder(config.data)
    if config.reads_text and sources.token_files(source, root):
        raise UserError(f"{source.path} holds token ids, not text. Set data.tokenizer to the tokenizer that made it")
    return sources.read_records(source, make_encoder(source, config).wanted, root, sources.ignore, keep_broken=True)


def learn_characters(every: list[Source], config: Config) -> Tokenizer:
    if any(source.streaming for source in every):
        raise UserError("a character vocabulary needs the whole corpus, not a stream. Set data.tokenizer=byte")
    characters: set[str] = set()
    several = not config.reads_text
    for source in every:
        encoder = make_encoder(source, config)
        characters.update(encoder.own_characters)
        documents = 0
        for piece in encoder.vocabulary_pieces(records_of(source, config)):
            characters.update(piece.ids.tobytes().decode())
            documents += bool(piece.key)
        stats.check_dropped(encoder.tally.metadata(), source, config.data)
        several |= documents > 1
    if not characters:
        raise UserError(f"{every[0].path} holds no text. Check the file and data.text_field")
    return char_tokenizer(characters, with_end=several)


def as_bytes(records: Iterable[Record], source: Source, config: Config, enough: float = math.inf) -> Corpus:
    """Return a byte-level corpus of the first BPE_BYTES. Later documents are indexed with no text, up to `enough`."""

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

    # A single long text holds out its end, so reading may stop partway through it.
    may_stop_inside = enough < math.inf and max(len(sources.paths(source)), len(sources.file_stats(source))) == 1
    encoder = make_encoder(source, config)
    write = functools.partial(
        token_cache.write_corpus, pieces=pieces(), vocab_size=256, metadata=encoder.tally.metadata
    )
    with token_cache.entry_or_temporary(None, write) as folder:
        return token_cache.open_corpus(folder)


def safely_before(corpus: Corpus, fraction: float) -> int:
    """Return a position safely before the held-out part, whose exact start is unknown until there is a tokenizer."""
    if not (fraction and len(corpus)):
        return len(corpus)
    size = corpus.sizes[-1] * (1 - fraction) ** 2  # leaves out about twice the fraction
    document = int(corpus.sizes.searchsorted(size))
    inside = corpus.begin(document) + size - (corpus.sizes[document - 1] if document else 0)
    at_an_edge, _ = held_out.cut_off(corpus, fraction, whole_documents=True)
    return int(min(inside, corpus.ends[document], at_an_edge.stop))


def bpe_texts(config: Config) -> Iterator[str]:
    """Yield the text to train BPE on: the start of each training source, without anything that will be held out."""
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
    for source in sources.named_held_out(data):
        if not sources.token_files(source, sources.cache_folder(data)):
            held.sources.append(as_bytes(records_of(source, config), source, config))
    for corpus in map(held.removed_from, training) if data.decontaminate else training:
        for text in map(corpus.document, corpus.documents()):
            for start in range(0, len(text), 2**20):
                yield text[start : start + 2**20].astype("uint8").tobytes().decode(errors="ignore")


def learned_tokenizer(name: str, config: Config) -> Tokenizer:
    """Return the `char` or `bpe` tokenizer for this data. It is learned once and then loaded from the cache."""
    data = config.data
    root = sources.cache_folder(data)
    every = sources.training_sources(data) + sources.named_held_out(data)

    def build(folder: Path) -> None:
        size = data.bpe_vocab_size
        (learn_characters(every, config) if name == "char" else bpe_tokenizer(bpe_texts(config), size)).save(folder)

    settings: list[Any] = [name, config.form, data.row_rules]
    if name == "bpe":
        settings += [data.bpe_vocab_size, data.val_fraction, data.test_fraction, data.decontaminate]
    if any(source.streaming for source in every):
        settings += [config.seed, data.block_rows]
    fingerprints = [sources.fingerprint(source, config.reads_text, root) for source in every]
    key = digest(token_cache.VERSION, settings, fingerprints)
    return load_tokenizer(token_cache.entry(root / "tokenizers" / key, build))
