"""A streamed source as numbered blocks of records, each tokenized and shuffled like a small corpus.

A block is named by its start: epoch, shard and first record. So a broken connection, a resume and a cached block all
give the same records. `datasets`' own shuffle buffer would not: its contents are lost on resume.

While one block is trained on, a thread prepares the next.
"""

import contextlib
import itertools
import json
import tempfile
import threading
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import tenacity

from config import Config, Source
from flatlm.common import network
from flatlm.common.errors import RunError, UnreachableError, first_line
from flatlm.dataset import token_cache
from flatlm.dataset.documents import make_encoder
from flatlm.dataset.examples import Piece
from flatlm.dataset.packing import shuffled
from flatlm.sources import sources
from flatlm.sources.hub_datasets import Shard
from flatlm.sources.records import Record, digest, shortened
from flatlm.tokenizer import Tokenizer


class StreamError(RunError):
    """A stream broke in mid-run, and retrying did not bring it back."""


class BlockStart(NamedTuple):
    epoch: int = 0
    shard: int = 0  # how many shards of this epoch are done
    record: int = 0


IN_ORDER = -1  # an epoch whose shards are not shuffled


def sample_start(config: Config) -> BlockStart:
    """Of the block that validation and test text are cut from. It is the same for every seed."""
    return BlockStart(IN_ORDER if config.data.row_rules > 1 else 0)


class BlockReader:
    """The records of any block, through broken connections."""

    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.config = source, config
        self.in_training = False  # until then, data that is not there fails quickly
        self.stop_retrying = threading.Event()
        self.notes: list[str] = []
        self.shards: list[Shard] = []
        self.cursor: tuple[BlockStart, Iterator[Record]] | None = None

    def read(self, start: BlockStart, retry: bool = True) -> tuple[list[Record], BlockStart]:
        """The block's records, and where the next block starts."""
        records: list[Record] = []
        following = None if retry else self.read_into(records, start)
        while following is None:
            following = self.make_progress(records, start)
            if following and following.epoch == IN_ORDER and not records:  # an empty shard is no sample
                start, following = following, None
        return records, following

    def make_progress(self, records: list[Record], start: BlockStart) -> BlockStart | None:
        """Tries until the block is whole, or until more of it has arrived (None), which renews the patience."""
        had = len(records)

        def attempt() -> BlockStart | None:
            try:
                return self.read_into(records, start)
            except ConnectionError:
                if len(records) == had:
                    raise
                return None

        def sleep(seconds: float) -> None:
            if self.stop_retrying.wait(seconds):
                raise ConnectionError("the run is stopping")

        path = sources.paths(self.source)[0]
        policy: dict[str, Any] = {}
        if self.in_training:  # a file that was there at the start may come back, whatever the server says now
            patience = tenacity.stop_after_delay(60 * self.config.data.retry_minutes)
            policy["stop"] = tenacity.stop_all(tenacity.stop_after_attempt(network.TRIES), patience)
            policy["retry"] = tenacity.retry_if_exception_type((ConnectionError, UnreachableError))
        else:
            policy["retry"] = tenacity.retry_if_exception(
                lambda error: isinstance(error, ConnectionError) and network.is_transient(error)
            )
        try:
            return network.retried(attempt, str(self.source.name), sleep=sleep, **policy)
        except (ConnectionError, UnreachableError) as error:
            if self.in_training:
                raise StreamError(f"{path} is out of reach ({first_line(error)})") from None
            raise error if isinstance(error, UnreachableError) else UnreachableError(path, error) from None

    def read_into(self, records: list[Record], start: BlockStart) -> BlockStart:
        epoch, shard, first = start
        if not self.shards:
            wanted, cache = make_encoder(self.source, self.config).wanted, sources.cache_folder(self.config.data)
            self.shards = sources.shards(self.source, wanted, cache, self.notes.append, keep_broken=True)
        size, reached = self.config.data.block_rows, first + len(records)
        cursor, self.cursor = self.cursor, None  # it would name the wrong record if this block were cut short
        if cursor and cursor[0] == (epoch, shard, reached):
            remaining = cursor[1]
        else:
            index = shard if epoch == IN_ORDER else shuffled(shard, len(self.shards), self.config.seed, epoch)
            remaining = self.shards[index](reached)
        for record in itertools.islice(remaining, size - len(records)):
            records.append(record)  # one by one, so that a failure keeps those that arrived
        if len(records) == size:
            self.cursor = BlockStart(epoch, shard, first + size), remaining
            return self.cursor[0]
        return BlockStart(epoch, shard + 1) if shard + 1 < len(self.shards) else BlockStart(epoch + 1)


def first_blocks(source: Source, config: Config) -> Iterator[list[Record]]:
    """The records of one epoch, block by block, from the sample on."""
    reader = BlockReader(source, config)
    start = first = sample_start(config)
    while start.epoch == first.epoch:
        records, start = reader.read(start)
        yield records


class Stream:
    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.reader = BlockReader(source, config)
        self.keep_blocks = False
        self.excluded: set[int] = set()  # keys of the documents that were held out from the sample
        self.worker = futures.ThreadPoolExecutor(1)
        self.ahead: dict[BlockStart, futures.Future[tuple[token_cache.Corpus, BlockStart]]] = {}  # one block at most
        data, encoder = config.data, make_encoder(source, config)
        cache = sources.cache_folder(data)
        fingerprint = sources.fingerprint(source, encoder.form == "text", cache)
        url_sizes, file_sizes, commits = fingerprint["extent"]
        is_shuffled = commits or len(url_sizes + file_sizes) > 1  # then a position means nothing under another seed
        self.extent = digest(fingerprint["extent"], config.seed if is_shuffled else None)
        settings = [config.seed, sources.val_fraction(source, data), data.test_fraction, data.block_rows]
        name = digest(token_cache.VERSION, fingerprint, encoder.settings(tokenizer), settings, sample_start(config))
        self.folder = cache / "streams" / name

    def sample(self) -> token_cache.Corpus:
        """The first block of the first shard, with nothing excluded. Cached, so other ranks need not fetch it."""
        return token_cache.open_corpus(
            token_cache.entry(self.folder / "sample", lambda aside: self.write_block(aside, sample_start(self.config)))
        )

    def block(self, start: BlockStart) -> tuple[token_cache.Corpus, BlockStart]:
        """The block that starts at `start`, and where the next one starts."""
        corpus, following = self.take_ahead(start) or self.prepare(start)
        if not self.reader.stop_retrying.is_set():
            # One quiet try: the run may end before it needs this block. If it does need it, `prepare` tries again.
            self.ahead[following] = self.worker.submit(self.prepare, following, retry=False)
        return corpus, following

    def take_ahead(self, start: BlockStart) -> tuple[token_cache.Corpus, BlockStart] | None:
        self.wait()
        ahead = self.ahead.get(start)
        self.ahead.clear()
        return ahead.result() if ahead and not ahead.exception() else None

    def wait(self) -> None:
        """Until the thread is idle. It shares the reader, so nothing else may read meanwhile."""
        futures.wait(self.ahead.values())

    def prepare(self, start: BlockStart, retry: bool = True) -> tuple[token_cache.Corpus, BlockStart]:
        folder = self.folder / "-".join(map(str, start))
        with contextlib.ExitStack() as cleanup:
            if self.keep_blocks or folder.exists():
                token_cache.entry(folder, lambda aside: self.write_block(aside, start, retry))
            else:  # its files are unlinked at once, and live on while they are mapped
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                self.write_block(folder, start, retry)
            return token_cache.open_corpus(folder), BlockStart(*json.loads((folder / "next.json").read_bytes()))

    def write_block(self, folder: Path, start: BlockStart, retry: bool = True) -> None:
        records, following = self.reader.read(start, retry)
        encoder = make_encoder(self.source, self.config)
        pieces = without(encoder.pieces(records, self.tokenizer), self.excluded)
        notes = shortened(self.reader.notes)
        token_cache.write_corpus(folder, pieces, self.tokenizer.size, encoder.tally, None, doubts=lambda: notes)
        (folder / "next.json").write_text(json.dumps(following), encoding="utf-8")


def without(pieces: Iterator[Piece], keys: set[int]) -> Iterator[Piece]:
    document = []
    for piece in pieces:
        document.append(piece)
        if piece.key:
            if token_cache.as_number(piece.key) not in keys:
                yield from document
            document = []
