"""Decide how many examples each step takes and which source supplies each, and track the position in every source.

The batch size and the sources' weights may change in stages, such as [[0, 4], [0.5, 16]]. Each stage starts at a share
of the training budget. For a budget in tokens or epochs, that is a share of the data, so a stage with small batches
takes more steps. For a budget in steps or minutes, it is a share of the steps.
"""

import bisect
import math
import weakref
from typing import Any

import numpy as np

from config import Config, Source, TrainConfig, stages_of
from flatlm.common.console import say
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Pick, Rows
from flatlm.dataset.held_out import HeldOut
from flatlm.dataset.token_cache import Corpus
from flatlm.sources.records import digest

Weights = dict[str, float]  # by source name


def steps_by_share(train: TrainConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the budget fractions at the stage boundaries, and the cumulative steps at each for a budget of 1."""
    starts, sizes = np.array(train.batch_stages).T
    edges = np.append(starts, 1)
    steps = np.diff(edges) / (1 if train.max_steps or train.minutes else sizes)
    return edges, np.append(0, steps.cumsum())


def mean_batch_size(train: TrainConfig) -> float:
    """Return the number of examples in an average step of the run."""
    _, steps = steps_by_share(train)
    return round(float(np.average([size for _, size in train.batch_stages], weights=np.diff(steps))), 9)


class BatchSchedule:
    """Places the stages of the batch size in a run of `steps` optimizer steps."""

    def __init__(self, train: TrainConfig, steps: int) -> None:
        self.edges, taken = steps_by_share(train)
        self.steps_at_edges = steps * (taken / taken[-1])
        self.sizes = [size for _, size in train.batch_stages]
        self.starts = [self.steps_at(share) for share, _ in train.batch_stages]  # the steps that precede each stage

    def steps_at(self, share: float) -> int:
        """Return how many steps have been taken when this share of the budget is spent."""
        return round(float(np.interp(share, self.edges, self.steps_at_edges)))

    def size(self, step: int) -> int:
        """Return the batch size of a step, which is counted from 1."""
        return self.sizes[bisect.bisect_left(self.starts, step) - 1]

    def rows_in(self, steps: float) -> int:
        """Return how many examples the first `steps` steps hold."""
        ends = [*self.starts[1:], steps]
        lengths = [max(0, min(end, steps) - start) for start, end in zip(self.starts, ends, strict=True)]
        return round(np.dot(lengths, self.sizes))

    def steps_for(self, rows: float) -> float:
        """Return the number of steps needed to train on `rows` examples. This is the inverse of `rows_in`."""
        rows_before = [self.rows_in(start) for start in self.starts]
        stage = bisect.bisect_right(rows_before, rows) - 1
        return self.starts[stage] + (rows - rows_before[stage]) / self.sizes[stage]


class Feed:
    """An endless supply of one source's examples. The subclasses are CachedFeed in data.py and StreamFeed."""

    rows: Rows
    position: dict[str, Any]  # plain JSON data, saved in checkpoints
    held_out: Corpus | None = None  # the part split off for validation
    sealed: Corpus | None = None  # the part split off as the test set
    extent: str | None = None  # for a stream, where `rows` is only a sample: a digest that identifies all its files

    def leave_out(self, held: HeldOut) -> None:
        raise NotImplementedError

    def epochs(self, position: dict[str, Any]) -> float:
        return position["row"] / len(self.rows)

    def skip(self, count: int) -> None:
        self.position = {"row": self.position["row"] + count}

    def skip_epochs(self, count: int) -> None:
        self.skip(count * len(self.rows))

    def __next__(self) -> Pick:
        raise NotImplementedError


def weight_schedule(named_sources: dict[str, Source]) -> dict[float, Weights]:
    """Return all the sources' weights, keyed by each fraction of the run at which some weight changes."""
    example = "[[0, 3], [0.8, 1]]"
    stages = {name: stages_of(s.weight, f"the weight of {name}", example) for name, s in named_sources.items()}
    schedule = {}
    for share in sorted({start for own in stages.values() for start, _ in own}):
        schedule[share] = {name: [w for start, w in own if start <= share][-1] for name, own in stages.items()}
        if not any(schedule[share].values()):
            raise UserError(f"every source has weight 0 at {share:.0%} of the run. Increase a weight in data.sources")
    return schedule


class Mixture:
    def __init__(self, config: Config, named_sources: dict[str, Source], feeds: dict[str, Feed]) -> None:
        self.config, self.sources, self.feeds = config, named_sources, feeds
        self.streams: list[Any] = [feeds[name] for name, source in named_sources.items() if source.streaming]
        self.schedule = weight_schedule(named_sources)
        self.stage_starts = [0]  # counted in examples; `plan` adds the later stages
        self.batches = BatchSchedule(config.train, steps=1)  # `plan` gives it the length of the run
        self.row = 0  # the number of examples taken so far in the run
        self.tokens = dict.fromkeys(feeds, 0)
        self._source_names: weakref.WeakKeyDictionary[Rows, str] = weakref.WeakKeyDictionary()
        self.set_weights(self.schedule[0])
        shares = {name: share for name, share in self.shares().items() if share}
        is_endless = any(named_sources[name].streaming for name in shares)
        self.rows_per_epoch = None if is_endless else sum(len(feeds[name].rows) for name in shares)
        # Constant weights are used as given, so that rounding errors cannot change the run's length in tokens.
        mean = self.weights if len(self.schedule) == 1 else shares
        self.tokens_per_row = sum(mean.values()) / sum(self.rates_of(mean).values())

    def shares(self) -> dict[str, float]:
        """Return each source's share of the tokens, over the whole run."""
        lengths = np.diff([*self.schedule, 1]).tolist()
        stages = list(zip(lengths, self.schedule.values(), strict=True))
        return {name: sum(length * w[name] / sum(w.values()) for length, w in stages) for name in self.feeds}

    def rates_of(self, weights: Weights) -> dict[str, float]:
        """Convert weights, which are shares of tokens, to sampling rates: short examples are picked more often."""
        return {name: weight / self.feeds[name].rows.mean_tokens for name, weight in weights.items() if weight}

    def set_weights(self, weights: Weights) -> None:
        """Switch to new weights and reset the pick counts, so that no source catches up for earlier stages."""
        self.weights = weights
        self.rates = self.rates_of(weights)
        self.picks = dict.fromkeys(self.feeds, 0)

    def plan(self, steps: int) -> None:
        """Lay out the batch-size stages and the weight stages over a run of `steps` optimizer steps."""
        self.batches = BatchSchedule(self.config.train, steps)
        self.stage_starts = [self.batches.rows_in(self.batches.steps_at(share)) for share in self.schedule]

    def rows_in_next(self, steps: int) -> int:
        """Return how many examples the next `steps` optimizer steps train on."""
        taken = self.batches.steps_for(self.row)
        return self.batches.rows_in(taken + steps) - self.row

    def enter_stage(self) -> list[int]:
        """Apply the weights of the current stage, and return the example counts at which later stages start."""
        assert len(self.stage_starts) == len(self.schedule), "a schedule of weights needs `plan`"
        stage = bisect.bisect_right(self.stage_starts, self.row) - 1
        if (weights := list(self.schedule.values())[stage]) != self.weights:
            self.set_weights(weights)
        return self.stage_starts[stage + 1 :]

    def next_source(self) -> str:
        """Pick the source that is furthest behind its share. Nothing is random, so shares are exact at any length."""
        name = min(self.rates, key=lambda name: (self.picks[name] + 0.5) / self.rates[name])
        self.picks[name] += 1
        return name

    def take(self, count: int) -> list[Pick]:
        picks = []
        for _ in range(count):
            self.enter_stage()
            name = self.next_source()
            picks.append(pick := next(self.feeds[name]))
            self.row += 1
            self.tokens[name] += pick.rows.tokens(pick.number)
            self._source_names[pick.rows] = name
        return picks

    def source_of(self, pick: Pick) -> str:
        return self._source_names[pick.rows]

    def skip(self, count: int) -> None:
        """Skip `count` examples at the current weights. A cached source jumps ahead, but a stream must be read."""
        before, total = self.picks, sum(self.picks.values()) + count
        # Assign all but the last few picks in proportion to the sampling rates, then make the rest with `next_source`.
        sure = max(0, total - len(self.rates)) / sum(self.rates.values())
        self.picks = {name: math.floor(sure * self.rates.get(name, 0) + 0.5) for name in self.feeds}
        while sum(self.picks.values()) < total:
            self.next_source()
        for name, feed in self.feeds.items():
            feed.skip(self.picks[name] - before[name])

    def advance(self, count: int) -> None:
        """Move to the position that `take(count)` would reach, without counting the tokens."""
        end = self.row + count
        while self.row < end:
            stop = min([end, *self.enter_stage()])
            self.skip(stop - self.row)
            self.row = stop

    def start(self) -> None:
        """Skip ahead by data.start_epoch epochs and data.start_sample examples, at the start of a run or a branch."""
        data = self.config.data
        if data.start_epoch or data.start_sample:
            self.enter_stage()
        if self.rows_per_epoch is None:  # the mixture has no length, so each source counts its own epochs
            for feed in self.feeds.values():
                feed.skip_epochs(data.start_epoch)
        self.skip(data.start_sample + data.start_epoch * (self.rows_per_epoch or 0))

    def begin_training(self) -> None:
        """Make streams retry for data.retry_minutes from now on, instead of failing quickly."""
        for stream in self.streams:
            stream.reader.in_training = True

    def stop_retrying(self) -> None:
        for stream in self.streams:
            stream.reader.stop_retrying.set()

    def close(self) -> None:
        for stream in self.streams:
            stream.wait()

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "identity": digest(feed.rows.corpus.metadata["digest"], len(feed.rows), feed.rows.mean_tokens),
                "extent": feed.extent,
                "step": self.batches.steps_for(self.row),
                "weight": self.weights[name],
                "picks": self.picks[name],
                "tokens": self.tokens[name],
                "epochs": feed.epochs(feed.position),
                "position": feed.position,
            }
            for name, feed in self.feeds.items()
        ]

    def load_state_dict(self, saved: list[dict[str, Any]], step: int = 0, is_branch: bool = False) -> None:
        """Restore the position of each source whose content matches one in the checkpoint. Others start over.

        `step` is used only for an older checkpoint, whose data state does not store the step.
        """
        unclaimed, claims = list(saved), {}
        for name, new in zip(self.feeds, self.state_dict(), strict=True):
            if old := next((old for old in unclaimed if old["identity"] == new["identity"]), None):
                unclaimed.remove(old)
            if old and old.get("extent") in (None, new["extent"]):
                claims[name] = old
                self.feeds[name].position, self.tokens[name] = old["position"], old["tokens"]
            elif old and not is_branch:  # the saved position refers to a different set of shards
                raise UserError(
                    f"the files of {name} have changed since the checkpoint, so the run would resume on different "
                    "data. Restore the files or set the source's `revision`, or start a new run from the checkpoint "
                    "with --from"
                )
            else:
                say(f"{name} starts from its beginning: the checkpoint was not trained on this exact data")
        self.row = self.batches.rows_in(saved[0].get("step", step))
        if [claims.get(name) for name in self.feeds] == saved:  # `enter_stage` applies any changed weights later
            self.set_weights({name: old["weight"] for name, old in claims.items()})
            self.picks = {name: old["picks"] for name, old in claims.items()}

    def progress_at(self, state: list[dict[str, Any]]) -> dict[str, float]:
        """Return progress metrics. "epoch" is a mean weighted by source size, or the minimum if a source streams."""
        used = [source for source, share in zip(state, self.shares().values(), strict=True) if share]
        epochs = [source["epochs"] for source in used]
        sizes = [len(self.feeds[source["name"]].rows) for source in used]
        metrics = {"epoch": float(np.average(epochs, weights=sizes)) if self.rows_per_epoch else min(epochs)}
        if len(state) > 1:
            metrics |= {f"{unit}/{source['name']}": source[unit] for source in state for unit in ("tokens", "epochs")}
        return metrics
