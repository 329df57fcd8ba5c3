"""A streamed source as numbered blocks of rows, each tokenized and shuffled like a small corpus.

A block is named by its place: epoch, shard and first row. So a broken connection, a resume and a cached block all
give the same rows. `datasets`' own shuffle buffer would not: its contents are lost on resume.
"""

import contextlib
import itertools
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cache
import sources
from config import Config, Source
from console import RunError, UnreachableError, UserError, first_line, warn
from documents import Encoder, Piece
from layouts import shuffled
from readers import Row
from tokenizer import Tokenizer


class Place(NamedTuple):
    epoch: int = 0
    shard: int = 0  # how many shards of this epoch are done
    row: int = 0


class Stream:
    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.patience = 0.0  # seconds. Zero at the start: data that is not there should fail quickly
        self.keep_blocks = False
        self.excluded: set[int] = set()  # keys of the documents that are held out
        self.closed = threading.Event()
        self.dataset: Any = None
        self.cursor: tuple[Place, Iterator[dict[str, Any]]] | None = None
        encoder = Encoder(source, config)
        name = sources.digest(
            cache.VERSION,
            sources.fingerprint(source, encoder.form == "text"),
            encoder.settings(tokenizer),
            config.seed,
            config.data.val_fraction,
            config.data.block_rows,
        )
        self.folder = sources.cache_folder(config.data) / "streams" / name

    def sample(self) -> cache.Corpus:
        """The first block with nothing excluded. Always cached, so other processes need no connection of their own."""
        return cache.open_corpus(cache.entry(self.folder / "sample", lambda aside: self.write_block(aside, Place())))

    def block(self, place: Place) -> tuple[cache.Corpus, Place]:
        """The block that starts at `place`, and where the next one starts."""
        folder = self.folder / "-".join(map(str, place))
        with contextlib.ExitStack() as cleanup:
            if self.keep_blocks or folder.exists():
                cache.entry(folder, lambda aside: self.write_block(aside, place))
            else:  # its files are unlinked at once, and live on while they are mapped
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                self.write_block(folder, place)
            return cache.open_corpus(folder), Place(*json.loads((folder / "next.json").read_bytes()))

    def write_block(self, folder: Path, place: Place) -> None:
        rows, following = self.fetch(place)
        encoder = Encoder(self.source, self.config)
        pieces = without(encoder.pieces(rows, self.tokenizer), self.excluded)
        cache.write_corpus(folder, pieces, self.tokenizer.size, encoder.counts, None)
        (folder / "next.json").write_text(json.dumps(following), encoding="utf-8")

    def fetch(self, place: Place) -> tuple[list[Row], Place]:
        rows: list[Row] = []
        failures, deadline = 0, None
        while True:
            had = len(rows)
            try:
                return rows, self.read_into(rows, place)
            except UserError:
                raise
            except Exception as error:  # a broken connection surfaces as whatever the parser made of it
                self.cursor, failures = None, 1 if len(rows) > had else failures + 1
                deadline = deadline if deadline and failures > 1 else time.monotonic() + self.patience
                if time.monotonic() >= deadline and (failures > 5 or is_final(error)):
                    if not self.patience:
                        raise UnreachableError(sources.paths(self.source)[0], error) from None
                    raise RunError(f"{self.source.path} stayed unreachable. Continue with --resume") from None
                warn(f"{self.source.name}: {first_line(error)}; trying again")
                if self.closed.wait(min(0.1 * 2**failures, 60)):
                    raise

    def read_into(self, rows: list[Row], place: Place) -> Place:
        epoch, shard, start = place
        if self.dataset is None:
            self.dataset = sources.load_dataset(self.source)
        shards, size = self.dataset.num_shards, self.config.data.block_rows
        index, reached = shuffled(shard, shards, self.config.seed, epoch), start + len(rows)
        if not self.cursor or self.cursor[0] != (epoch, shard, reached):
            self.cursor = place, itertools.islice(self.dataset.shard(shards, index), reached, None)
        fresh = itertools.islice(self.cursor[1], size - len(rows))
        for row in sources.numbered(fresh, f"{self.source.name}, shard {index}", reached):
            rows.append(row)  # one by one, so that a failure keeps those that arrived
        if len(rows) == size:
            self.cursor = Place(epoch, shard, start + size), self.cursor[1]
            return self.cursor[0]
        return Place(epoch, shard + 1) if shard + 1 < shards else Place(epoch + 1)


def without(pieces: Iterator[Piece], keys: set[int]) -> Iterator[Piece]:
    document = []
    for piece in pieces:
        document.append(piece)
        if piece.key:
            yield from document * (cache.as_number(piece.key) not in keys)
            document = []


def is_final(error: BaseException) -> bool:
    """Whether a failure at the start is not worth a few quick retries: there is no such dataset, or no network."""
    return type(error).__module__.startswith(("datasets", "huggingface_hub")) or type(error) in (
        ConnectionError,
        ValueError,
    )
