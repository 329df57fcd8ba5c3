"""Read a streamed source in blocks of records. Each block is tokenized and shuffled like a small corpus.

A block is identified by its start: epoch, shard and first record. So a retry, a resume and a cached block all give the
same records. The shuffle buffer of `datasets` would not, because its contents are lost on resume.

While the model trains on one block, a background thread prepares the next.
"""

import itertools
import threading
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from config import Config, Source
from flatlm.common import network
from flatlm.common.console import warn
from flatlm.common.errors import RunError, UnreachableError, UserError, first_line
from flatlm.dataset import stats, token_cache
from flatlm.dataset.documents import make_encoder
from flatlm.dataset.examples import Pick, Rows, lay_out, shuffled
from flatlm.dataset.held_out import HeldOut, split
from flatlm.dataset.mixture import Feed
from flatlm.dataset.token_cache import Corpus, Piece
from flatlm.sources import sources
from flatlm.sources.records import Record, Shard, digest
from flatlm.tokenizer import Tokenizer

IN_ORDER = -1  # the epoch number that means "do not shuffle the shards"


class BlockStart(NamedTuple):
    epoch: int = 0
    shard: int = 0  # how many shards of this epoch are done
    record: int = 0


class BlockReader:
    """Reads the records of any block, and retries when the connection breaks."""

    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.config = source, config
        # The validation and test sets are split from this block, the "sample". It is the same for every seed.
        self.sample_start = BlockStart(IN_ORDER if config.data.row_rules > 1 else 0)
        self.in_training = False  # before training starts, unreachable data is reported quickly
        self.stop_retrying = threading.Event()
        self.notes: list[str] = []
        self.shards: list[Shard] = []
        self.cursor: dict[BlockStart, Iterator[Record]] = {}  # the open shard, keyed by the block that it reads next

    def read_once(self, start: BlockStart) -> tuple[list[Record], BlockStart]:
        """Return the block's records, and where the next block starts."""
        if not self.shards:
            wanted, cache = make_encoder(self.source, self.config).wanted, sources.cache_folder(self.config.data)
            self.shards = sources.shards(self.source, wanted, cache, self.notes.append)
        epoch, shard, first = start
        index = shard if epoch == IN_ORDER else shuffled(shard, len(self.shards), self.config.seed, epoch)
        remaining = self.cursor.pop(start, None) or self.shards[index](first)  # after a failure it is opened again
        records = list(itertools.islice(remaining, self.config.data.block_rows))
        if len(records) == self.config.data.block_rows:
            following = BlockStart(epoch, shard, first + len(records))
            self.cursor = {following: remaining}
            return records, following
        return records, BlockStart(epoch, shard + 1) if shard + 1 < len(self.shards) else BlockStart(epoch + 1)

    def read(self, start: BlockStart) -> tuple[list[Record], BlockStart]:
        """Call `read_once` with retries: a few during startup, and for data.retry_minutes during training."""
        minutes = self.config.data.retry_minutes if self.in_training else 0
        try:
            records, following = network.retried(
                lambda: self.read_once(start), str(self.source.name), minutes=minutes, stop=self.stop_retrying
            )
        except (ConnectionError, UnreachableError) as error:
            path = sources.paths(self.source)[0]
            if self.in_training:
                raise RunError(f"{path} is unreachable ({first_line(error)})") from None
            raise error if isinstance(error, UnreachableError) else UnreachableError(path, error) from None
        is_empty_sample = following.epoch == IN_ORDER and not records  # then the next shard gives the sample
        return self.read(following) if is_empty_sample else (records, following)

    def first_blocks(self) -> Iterator[list[Record]]:
        """Yield the records of one epoch, block by block, starting with the sample block."""
        start = self.sample_start
        while start.epoch == self.sample_start.epoch:
            records, start = self.read(start)
            yield records


class StreamFeed(Feed):
    """The feed of a streamed source. Shards are shuffled each epoch, and examples are shuffled within each block.

    `position` holds the block's start ("place"), the example's index in the block ("row"), the block's digest, and
    "seen": the numbers of records read and dropped in earlier blocks. "seen" becomes None once a whole epoch has stayed
    within data.max_dropped.
    """

    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.reader = BlockReader(source, config)
        self.keep_blocks = False  # whether tokenized blocks are saved in the cache
        self.excluded: set[int] = set()  # keys of the documents that were held out from the sample
        self.worker = futures.ThreadPoolExecutor(1)
        self.ahead: dict[BlockStart, futures.Future[Corpus]] = {}  # one block at most
        self.loaded: tuple[list[int], Rows, dict[str, Any]] | None = None  # a block, and the position after it
        self.position = start_of(BlockStart(), [0, 0])

        data, encoder, cache = config.data, make_encoder(source, config), sources.cache_folder(config.data)
        fingerprint = sources.fingerprint(source, config.reads_text, cache)
        url_sizes, file_sizes, commits = fingerprint["extent"]
        is_shuffled = commits or len(url_sizes + file_sizes) > 1  # if so, a position is valid only for this seed
        self.extent = digest(fingerprint["extent"], config.seed if is_shuffled else None)
        val_fraction, start = sources.val_fraction(source, data), self.reader.sample_start
        settings = [config.seed, val_fraction, data.test_fraction, data.block_rows, start, encoder.settings(tokenizer)]
        self.folder = cache / "streams" / digest(token_cache.VERSION, fingerprint, settings)

        sample = self.tokenized(start, self.folder / "sample")  # It is cached, so that other ranks need not fetch it.
        stats.check_dropped(sample.metadata, source, data)
        if not len(sample):
            raise UserError(f"the first records of {source.name} hold nothing to train on. Check its field names")
        train, self.held_out, self.sealed = split(sample, data, val_fraction, whole_documents=True)
        self.excluded = set(sample.keys[train.documents().stop :].tolist())
        self.rows = lay_out(sample, config, training=True)  # the sample represents the stream in statistics

    def tokenized(self, start: BlockStart, folder: Path | None, retry: bool = True) -> Corpus:
        """Return a tokenized block, cached in `folder` if given. metadata["next"] is the next block's start."""

        def build(into: Path) -> None:
            records, following = (self.reader.read if retry else self.reader.read_once)(start)
            encoder = make_encoder(self.source, self.config)
            encoder.tally.remarks += self.reader.notes
            pieces = without(encoder.pieces(records, self.tokenizer), self.excluded)
            token_cache.write_corpus(into, pieces, self.tokenizer.size, lambda: encoder.tally.metadata(next=following))

        with token_cache.entry_or_temporary(folder, build) as built:
            return token_cache.open_corpus(built)

    def block(self, start: BlockStart) -> Corpus:
        """Return the block, and start preparing the next one in the background thread."""

        def prepare(start: BlockStart, retry: bool) -> Corpus:
            folder = self.folder / "-".join(map(str, start))
            return self.tokenized(start, folder if self.keep_blocks or folder.exists() else None, retry)

        self.wait()
        ahead, self.ahead = self.ahead.get(start), {}
        corpus = ahead.result() if ahead and not ahead.exception() else prepare(start, retry=True)
        if not self.reader.stop_retrying.is_set():  # Prefetching does not retry: the run may never need that block.
            following = BlockStart(*corpus.metadata["next"])
            self.ahead[following] = self.worker.submit(prepare, following, retry=False)
        return corpus

    def wait(self) -> None:
        """Wait until the background thread is idle. It shares the reader, so nothing else may read meanwhile."""
        futures.wait(self.ahead.values())

    def leave_out(self, held: HeldOut) -> None:
        self.held = held

    def epochs(self, position: dict[str, Any]) -> float:
        return BlockStart(*position["place"]).epoch

    def skip(self, count: int) -> None:
        for _ in range(count):
            next(self)

    def skip_epochs(self, count: int) -> None:
        if count:
            self.position = start_of(BlockStart(epoch=self.position["place"][0] + count), [0, 0])

    def load_block(self) -> tuple[list[int], Rows, dict[str, Any]]:
        start, name = BlockStart(*self.position["place"]), self.source.name
        corpus = self.block(start)
        if self.position["digest"] not in (None, corpus.metadata["digest"]):
            raise UserError(f"{name} has changed since the checkpoint. Restore its files, or set its `revision`")
        seen = before = self.position.get("seen", [0, 0])
        if before:
            seen = stats.check_dropped(corpus.metadata, self.source, self.config.data, before)
            if before[0] and seen[1].bit_length() > before[1].bit_length():  # each time the count doubles
                warn(f"{name}: {seen[1]:,} of {seen[0]:,} records dropped. {'. '.join(corpus.metadata['notes'])}")
        following = BlockStart(*corpus.metadata["next"])
        after = start_of(following, seen if following.epoch == start.epoch else None)
        return list(start), lay_out(self.held.removed_from(corpus), self.config, training=True), after

    def __next__(self) -> Pick:
        first_epoch = self.epochs(self.position)
        while self.epochs(self.position) < first_epoch + 2:
            start, row = self.position["place"], self.position["row"]
            if not self.loaded or self.loaded[0] != start:
                self.loaded = self.load_block()
            _, rows, after = self.loaded
            if row < len(rows):
                self.position = self.position | {"row": row + 1, "digest": rows.corpus.metadata["digest"]}
                return Pick(rows, shuffled(row, len(rows), self.config.seed, *start))
            self.position = after
        raise UserError(f"nothing of {self.source.name} is left to train on: all of it is held out, or dropped")


def start_of(block: BlockStart, seen: list[int] | None) -> dict[str, Any]:
    return {"place": list(block), "row": 0, "digest": None, "seen": seen}


def without(pieces: Iterator[Piece], keys: set[int]) -> Iterator[Piece]:
    document = []
    for piece in pieces:
        document.append(piece)
        if piece.key:
            if token_cache.as_number(piece.key) not in keys:
                yield from document
            document = []
