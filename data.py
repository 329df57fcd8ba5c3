"""From a config to batches, and the position in them.

Which rows are in a step depends on the config and the seed alone: not on processes, micro-batches or interruptions.

    python data.py --config F    builds the cache ahead of time, and shows statistics and an example
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import sources
from batches import Batch, Splitter
from config import Config, Source
from console import UserError, command, say
from corpora import load_corpus
from layouts import Example, Rows, lay_out, shuffled
from streams import Place, Stream, StreamError
from tokenizer import Tokenizer


class Pick(NamedTuple):
    """A row that has been chosen but not read: each process reads only its own."""

    rows: Rows
    number: int


class CachedFeed:
    """A finite source, forever: each epoch in a new order."""

    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        corpus, self.held_out = load_corpus(source, config, tokenizer), None
        if config.data.val_fraction:
            corpus, self.held_out = corpus.split(config.data.val_fraction)
        self.rows, self.seed = lay_out(corpus, config, training=True), config.seed
        self.position: dict[str, Any] = {"row": 0}

    def epochs(self, position: dict[str, Any]) -> float:
        return position["row"] / len(self.rows)

    def skip(self, count: int) -> None:
        self.position = {"row": self.position["row"] + count}

    def __next__(self) -> Pick:
        epoch, index = divmod(self.position["row"], len(self.rows))
        self.skip(1)
        return Pick(self.rows, shuffled(index, len(self.rows), self.seed, epoch))


class StreamFeed:
    """A stream, forever: its shards in a new order each epoch, and the rows of each block shuffled."""

    def __init__(self, source: Source, config: Config, tokenizer: Tokenizer) -> None:
        self.stream, self.config, self.held_out = Stream(source, config, tokenizer), config, None
        corpus = self.stream.sample()
        if not len(corpus):
            raise UserError(f"the first rows of {source.path} hold nothing to train on. Check its field names")
        if config.data.val_fraction:  # from the first block; those documents are left out wherever they turn up
            self.held_out = corpus.split(config.data.val_fraction, whole_documents=True)[1]
            self.stream.excluded = set(corpus.keys[self.held_out.documents().start :].tolist())
        self.rows = lay_out(corpus, config, training=True)  # stands for the stream in statistics
        self.position: dict[str, Any] = {"place": list(Place()), "row": 0, "digest": None}
        self.loaded: tuple[list[int], Rows, Place] | None = None

    def epochs(self, position: dict[str, Any]) -> float:
        return position["place"][0]

    def skip(self, count: int) -> None:
        for _ in range(count):
            next(self)

    def __next__(self) -> Pick:
        while True:
            place, row = self.position["place"], self.position["row"]
            if not self.loaded or self.loaded[0] != place:
                corpus, following = self.stream.block(Place(*place))
                if self.position["digest"] not in (None, corpus.facts["digest"]):
                    raise UserError(f"{self.stream.source.path} has changed since the checkpoint. Set its `revision`")
                self.loaded = place, lay_out(corpus, self.config, training=True), following
            _, rows, following = self.loaded
            if row < len(rows):
                self.position = {"place": place, "row": row + 1, "digest": rows.corpus.facts["digest"]}
                return Pick(rows, shuffled(row, len(rows), self.config.seed, *place))
            self.position = {"place": list(following), "row": 0, "digest": None}


class Data:
    """The training mixture and the validation rows."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        data, self.config = config.data, config
        self.sources = {str(source.name): source for source in sources.training_sources(data)}
        sources.check_held_out(data)
        self.feeds = {
            name: (StreamFeed if source.streaming else CachedFeed)(source, config, tokenizer)
            for name, source in self.sources.items()
        }
        held_out = {name: feed.held_out for name, feed in self.feeds.items() if feed.held_out is not None}
        for source in sources.validation_sources(data):
            held_out[str(source.name)] = load_corpus(source, config, tokenizer, shuffle=False)
        self.validation = {name: lay_out(corpus, config, training=False) for name, corpus in held_out.items()}
        for name, rows in [*self.validation.items(), *((name, feed.rows) for name, feed in self.feeds.items())]:
            if not len(rows):
                raise UserError(f"{name} is too small to split. Add data, or set data.val_path or data.val_fraction=0")
        # Weights are shares of tokens, so a source with short rows is picked more often.
        self.rates = {name: self.sources[name].weight / feed.rows.mean_tokens for name, feed in self.feeds.items()}
        self.picks, self.tokens = dict.fromkeys(self.feeds, 0), dict.fromkeys(self.feeds, 0)
        self.streams = [feed.stream for feed in self.feeds.values() if isinstance(feed, StreamFeed)]
        self.rows_per_epoch = None if self.streams else sum(len(feed.rows) for feed in self.feeds.values())
        self.tokens_per_row = sum(source.weight for source in self.sources.values()) / sum(self.rates.values())

    def next_source(self) -> str:
        """The source that is furthest behind its share. No randomness, so shares are exact at every length."""
        name = min(self.rates, key=lambda name: (self.picks[name] + 0.5) / self.rates[name])
        self.picks[name] += 1
        return name

    def take(self, count: int) -> list[Pick]:
        picks = []
        for _ in range(count):
            name = self.next_source()
            picks.append(pick := next(self.feeds[name]))
            self.tokens[name] += pick.rows.tokens(pick.number)
        return picks

    def start(self) -> None:
        """Go to data.start_epoch and data.start_sample. Cached sources jump there; a stream's rows are read."""
        data = self.config.data
        count = data.start_sample + data.start_epoch * (self.rows_per_epoch or 0)
        # Each source gets its share of all but the last few picks at once. The usual rule makes those few.
        sure = max(0, count - len(self.rates)) / sum(self.rates.values())
        self.picks = {name: math.floor(sure * rate + 0.5) for name, rate in self.rates.items()}
        while sum(self.picks.values()) < count:
            self.next_source()
        for name, feed in self.feeds.items():
            if isinstance(feed, StreamFeed):
                feed.position["place"] = list(Place(epoch=data.start_epoch))
            elif self.streams:  # the mixture has no length, so each source counts its own epochs
                feed.skip(data.start_epoch * len(feed.rows))
            feed.skip(self.picks[name])

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "identity": sources.digest(feed.rows.corpus.facts["digest"], len(feed.rows), feed.rows.mean_tokens),
                "weight": self.sources[name].weight,
                "picks": self.picks[name],
                "tokens": self.tokens[name],
                "epochs": feed.epochs(feed.position),
                "position": feed.position,
            }
            for name, feed in self.feeds.items()
        ]

    def load_state_dict(self, saved: list[dict[str, Any]]) -> None:
        """A source that the checkpoint knows, by its content, goes on where it was. Any other starts afresh."""
        now, unclaimed = self.state_dict(), list(saved)
        same_mixture = [(s["identity"], s["weight"]) for s in saved] == [(s["identity"], s["weight"]) for s in now]
        for name, identity in ((s["name"], s["identity"]) for s in now):
            if old := next((s for s in unclaimed if s["identity"] == identity), None):
                unclaimed.remove(old)
                self.feeds[name].position, self.tokens[name] = old["position"], old["tokens"]
                self.picks[name] = old["picks"] if same_mixture else 0
            else:
                say(f"{name} starts from its beginning: the checkpoint was not trained on these same rows")

    def validation_batches(self, name: str, splitter: Splitter) -> Iterator[list[Batch]]:
        rows, size, limit = self.validation[name], self.config.train.batch_size, self.config.eval.max_batches
        count = min(len(rows), limit * size) if limit else len(rows)
        chosen = [i * len(rows) // count for i in range(count)]  # spread evenly, when not all are scored
        for start in range(0, count, size):
            batch = chosen[start : start + size]
            yield splitter.split([rows[i] for i in splitter.share(batch)], len(batch))


class Loader:
    """This process's micro-batches for each step, read in the background one step ahead."""

    def __init__(self, data: Data, rows: int, splitter: Splitter, pin: bool, broadcast: Callable[[Any], Any]) -> None:
        self.data, self.rows, self.splitter, self.pin, self.broadcast = data, rows, splitter, pin, broadcast
        self.position = data.state_dict()  # after the last batch handed out, however far the reading has got
        self.relayed = bool(data.streams) and splitter.world > 1  # one process reads a stream for all
        self.worker = ThreadPoolExecutor(1)
        self.ahead = self.worker.submit(self.read)
        self.ahead.result()  # data that is out of reach is an error now, not a long wait later
        for stream in data.streams:
            stream.in_training = True

    def collate(self, mine: list[Example]) -> list[Batch]:
        batches = self.splitter.split(mine, self.rows)
        return [batch.map(lambda tensor: tensor.pin_memory()) for batch in batches] if self.pin else batches

    def read(self) -> tuple[Any, list[dict[str, Any]]]:
        if self.relayed:
            picks = self.data.take(self.rows) if self.splitter.rank == 0 else []
            return [rows[index] for rows, index in picks], self.data.state_dict()
        mine = self.splitter.share(self.data.take(self.rows))
        return self.collate([rows[index] for rows, index in mine]), self.data.state_dict()

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> list[Batch]:
        failure = self.ahead.exception()
        result = failure if isinstance(failure, StreamError) else self.ahead.result()
        if self.relayed:
            result = self.broadcast(result)
        if isinstance(result, StreamError):
            raise result
        rows, self.position = result
        self.ahead = self.worker.submit(self.read)
        return self.collate(self.splitter.share(rows)) if self.relayed else rows

    def metrics(self) -> dict[str, float]:
        """The epoch is counted in rows; with a stream in the mixture, it is the least that any source has reached."""
        epochs, sizes = [source["epochs"] for source in self.position], [len(f.rows) for f in self.data.feeds.values()]
        metrics = {"epoch": min(epochs) if self.data.streams else float(np.average(epochs, weights=sizes))}
        if len(self.position) > 1:
            metrics |= {f"{unit}/{s['name']}": s[unit] for s in self.position for unit in ("tokens", "epochs")}
        return metrics

    def stop_retrying(self) -> None:
        for stream in self.data.streams:
            stream.stop_retrying.set()

    def close(self) -> None:
        self.stop_retrying()
        self.worker.shutdown(cancel_futures=True)
        for stream in self.data.streams:
            stream.wait()


if __name__ == "__main__":
    from data_report import main

    with command():
        main()
