"""A streamed source as numbered blocks of rows, each tokenized and shuffled like a small corpus.

A block is named by its place: epoch, shard and first row. So a broken connection, a resume and a cached block all
give the same rows. `datasets`' own shuffle buffer would not: its contents are lost on resume.

While one block is trained on, a thread prepares the next.
"""

import contextlib
import itertools
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import cache
import sources
from config import Config, Source
from console import RunError, UnreachableError, UserError, first_line, warn
from documents import Encoder, Piece
from layouts import shuffled
from readers import Row
from shards import Shards
from tokenizer import Tokenizer

QUICK_RETRIES = 4


class StreamError(RunError):
    """A stream broke in mid-run, and retrying did not bring it back."""


class Place(NamedTuple):
    epoch: int = 0
    shard: int = 0  # how many shards of this epoch are done
    row: int = 0


class Stream:
    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.in_training = False  # until then, data that is not there fails quickly
        self.keep_blocks = False
        self.excluded: set[int] = set()  # keys of the documents that are held out
        self.stop_retrying = threading.Event()
        self.dataset: Shards | None = None
        self.cursor: tuple[Place, Iterator[dict[str, Any]]] | None = None
        self.worker = futures.ThreadPoolExecutor(1)
        self.ahead: dict[Place, futures.Future[tuple[cache.Corpus, Place]]] = {}  # one block at most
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
        corpus, following = self.take_ahead(place) or self.prepare(place)
        if not self.stop_retrying.is_set():
            # One quiet try: the run may end before it needs this block. If it does need it, `prepare` tries again.
            self.ahead[following] = self.worker.submit(self.prepare, following, retry=False)
        return corpus, following

    def take_ahead(self, place: Place) -> tuple[cache.Corpus, Place] | None:
        self.wait()
        ahead = self.ahead.get(place)
        self.ahead.clear()
        return ahead.result() if ahead and not ahead.exception() else None

    def wait(self) -> None:
        """Until the thread is idle. It shares the cursor, so nothing else may read meanwhile."""
        futures.wait(self.ahead.values())

    def prepare(self, place: Place, retry: bool = True) -> tuple[cache.Corpus, Place]:
        folder = self.folder / "-".join(map(str, place))
        with contextlib.ExitStack() as cleanup:
            if self.keep_blocks or folder.exists():
                cache.entry(folder, lambda aside: self.write_block(aside, place, retry))
            else:  # its files are unlinked at once, and live on while they are mapped
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                self.write_block(folder, place, retry)
            return cache.open_corpus(folder), Place(*json.loads((folder / "next.json").read_bytes()))

    def write_block(self, folder: Path, place: Place, retry: bool = True) -> None:
        rows, following = self.fetch(place, retry)
        encoder = Encoder(self.source, self.config)
        pieces = without(encoder.pieces(rows, self.tokenizer), self.excluded)
        cache.write_corpus(folder, pieces, self.tokenizer.size, encoder.counts, None)
        (folder / "next.json").write_text(json.dumps(following), encoding="utf-8")

    def fetch(self, place: Place, retry: bool = True) -> tuple[list[Row], Place]:
        rows: list[Row] = []
        failures, since = 0, time.monotonic()  # both count from the last row that arrived
        while True:
            had = len(rows)
            try:
                return rows, self.read_into(rows, place)
            except UserError:
                raise
            except Exception as error:  # a broken connection surfaces as whatever the parser made of it
                if not retry:
                    raise
                failures, since = (1, time.monotonic()) if len(rows) > had or not failures else (failures + 1, since)
                self.wait_or_give_up(error, failures, since, f"shard {place.shard}, after row {place.row + len(rows)}")

    def wait_or_give_up(self, error: Exception, failures: int, since: float, where: str) -> None:
        path, keeps_failing = sources.paths(self.source)[0], failures > QUICK_RETRIES
        if keeps_failing and self.dataset is not None and isinstance(error, ValueError):
            raise UserError(f"{self.source.name}, {where}: cannot be parsed ({first_line(error)}). Fix {path}")
        is_absent = self.dataset is None and sources.place(path) == "hub"  # the hub's client has retried already
        if not self.in_training and (keeps_failing or is_absent):
            raise UnreachableError(path, error)
        is_late = keeps_failing and time.monotonic() - since > 60 * self.config.data.retry_minutes
        warn(f"{self.source.name}: {first_line(error)}; trying again")
        if is_late or self.stop_retrying.wait(min(0.1 * 2**failures, 60)):
            raise StreamError(f"{path} is out of reach ({first_line(error)})")

    def read_into(self, rows: list[Row], place: Place) -> Place:
        epoch, shard, start = place
        if self.dataset is None:
            self.dataset = Shards(self.source)
        shards, size = len(self.dataset), self.config.data.block_rows
        index, reached = shuffled(shard, shards, self.config.seed, epoch), start + len(rows)
        if not self.cursor or self.cursor[0] != (epoch, shard, reached):
            self.cursor = place, self.dataset.rows(index, reached)
        remaining = self.cursor[1]
        self.cursor = None  # it would name the wrong row if this block were cut short
        fresh = itertools.islice(remaining, size - len(rows))
        for row in sources.numbered(fresh, f"{self.source.name}, shard {index}", reached):
            rows.append(row)  # one by one, so that a failure keeps those that arrived
        if len(rows) == size:
            self.cursor = Place(epoch, shard, start + size), remaining
            return self.cursor[0]
        return Place(epoch, shard + 1) if shard + 1 < shards else Place(epoch + 1)


def without(pieces: Iterator[Piece], keys: set[int]) -> Iterator[Piece]:
    document = []
    for piece in pieces:
        document.append(piece)
        if piece.key:
            if cache.as_number(piece.key) not in keys:
                yield from document
            document = []
