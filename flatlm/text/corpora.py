"""Builds what a config's data needs, once, and finds it in the cache ever after: the tokenizer and each corpus."""

import difflib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from config import Config, Source
from flatlm.common.console import UserError
from flatlm.text import cache, sources
from flatlm.text.documents import Encoder, Piece, token_file_pieces
from flatlm.text.readers import suffix
from flatlm.text.shards import Shards
from flatlm.text.tokenizer import Tokenizer, bpe_tokenizer, byte_tokenizer, char_tokenizer, load_tokenizer

BPE_CHARACTERS = 100_000_000  # read from each source to learn the merges


def source_texts(source: Source, config: Config) -> Iterator[tuple[str, bool]]:
    """The source's text in stretches, and whether each ends a document."""
    encoder = Encoder(source, config)
    records = sources.read_records(source, encoder.wanted, sources.cache_folder(config.data))
    if source.streaming:
        records = itertools.islice(sources.numbered(Shards(source), str(source.name)), 20_000)
    if any(suffix(Path(path)) in sources.TOKEN_FILES for path in sources.paths(source)):
        raise UserError(f"{source.path} holds ids, not text. Set data.tokenizer to the one that made it")
    if encoder.form == "text":
        yield from ((text, ends) for text, ends, _ in encoder.texts(records))
        return
    yield "System:\nUser:\nAssistant:\nTool:\n", True  # what the default chat template writes
    for exchange, _ in encoder.exchanges(records):
        for part in (exchange.prompt, *exchange.answers):
            yield part if isinstance(part, str) else "\n".join(message["content"] for message in part), True


def learn_characters(every: list[Source], config: Config) -> Tokenizer:
    if any(source.streaming for source in every):
        raise UserError("a character vocabulary needs the whole corpus, not a stream. Set data.tokenizer=byte")
    characters: set[str] = set()
    several = False
    for source in every:
        documents = 0
        for text, ends in source_texts(source, config):
            characters.update(text)
            documents += ends
        several |= documents > 1
    if not characters:
        raise UserError(f"{every[0].path} holds no text. Check the file and data.text_field")
    return char_tokenizer((c for c in characters if not "\ud800" <= c <= "\udfff"), with_end=several)


def learn_bpe(training: list[Source], config: Config) -> Tokenizer:
    def texts() -> Iterator[str]:
        for source in training:
            read = 0
            for text, _ in source_texts(source, config):
                yield text.encode(errors="replace").decode()
                if (read := read + len(text)) > BPE_CHARACTERS:
                    break

    return bpe_tokenizer(texts(), config.data.bpe_vocab_size)


def make_tokenizer(config: Config) -> Tokenizer:
    """The tokenizer of a model that starts from scratch."""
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
    read = sources.training_sources(data) + (sources.validation_sources(data) if name == "char" else [])
    learn, is_text = learn_characters if name == "char" else learn_bpe, config.form == "text"
    marks = [sources.fingerprint(source, is_text) for source in read]
    key = sources.digest(cache.VERSION, name, data.bpe_vocab_size, config.form, marks)
    folder = cache.entry(sources.cache_folder(data) / "tokenizers" / key, lambda aside: learn(read, config).save(aside))
    return load_tokenizer(folder)


def load_corpus(source: Source, config: Config, tokenizer: Tokenizer, shuffle: bool = True) -> cache.Corpus:
    encoder, root = Encoder(source, config), sources.cache_folder(config.data)
    is_text = encoder.form == "text"

    def build(folder: Path) -> None:
        files = sources.all_files(source, root, is_text)
        pieces: Iterator[Piece]
        if is_text and files and all(suffix(path) in sources.TOKEN_FILES for path in files):
            pieces = (piece for path in files for piece in token_file_pieces(path, source, tokenizer))
        else:
            pieces = encoder.pieces(sources.read_records(source, encoder.wanted, root), tokenizer)
        cache.write_corpus(folder, pieces, tokenizer.size, encoder.counts, source.name, shuffle)

    key = sources.digest(cache.VERSION, sources.fingerprint(source, is_text), encoder.settings(tokenizer), shuffle)
    corpus = cache.open_corpus(cache.entry(root / "corpora" / key, build), tokenizer.eos)
    if len(corpus) < (2 if is_text else 1):
        dropped = json.dumps(corpus.facts["counts"]) if corpus.facts["counts"] else "no rows"
        raise UserError(f"{source.path} holds nothing to train on ({dropped}). Check the file and its field names")
    return corpus
