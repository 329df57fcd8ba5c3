"""The decoder that generate.py, chat, evaluation and rollouts all use.

The loop runs up to eight steps without a host sync. Then it reads the new tokens, ends the sequences that have stopped,
and gives their slots to the next prompts. Each sequence has its own random generator, so a completion depends on its
prompt and seed, and not on its slot or on the rest of the batch.
"""

import collections
import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from config import ModelConfig
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.hardware import send
from flatlm.layers import fast
from flatlm.layers.kv_cache import KVCache
from flatlm.models import probe
from flatlm.models.batching import Graphed, KeptGraphs, PaddedBatch, Row, SlotBatch
from flatlm.models.building import builder_of, require_causal
from flatlm.tokenizer import Tokenizer

SHORTLIST = 512  # top-p nearly always needs fewer tokens than this, so a CPU can avoid sorting the vocabulary
CACHE_TOKENS = 32_768  # the KV cache's size over all slots, which sets the default number of slots
Reply = Callable[[], list[int] | None]  # waits for the tokens that follow a turn, such as a tool's result
Respond = Callable[[int, list[int], list[float]], Reply | None]
# An objective's `generate(prompt, max_tokens, choose)`. `choose` samples ids, (n,), from logits, (n, vocabulary).
Generate = Callable[[list[int], int, Callable[[Tensor], Tensor]], list[int]]
# How sequences are decoded: in a SlotBatch, in a PaddedBatch, or one at a time with neither padding nor a KV cache.
Way = Literal["slots", "padded", "alone"]
CACHED_WAYS: tuple[Way, ...] = ("slots", "padded")
PROBED: weakref.WeakKeyDictionary[Any, Way] = weakref.WeakKeyDictionary()  # each model's result of Sampler.probe


@dataclasses.dataclass
class Sampler:
    model: Callable[..., Tensor]  # the transformer, or DDP's or FSDP's wrapper around it
    config: ModelConfig
    tokenizer: Tokenizer
    device: torch.device
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    use_cache: bool = True
    any_rank: Callable[[bool], bool] | None = None  # for sharded weights: returns True if any rank passes True
    slots: int | None = None  # the number of sequences that are decoded at once
    slides: bool = True  # If True, a sequence that outgrows the context keeps its newest half. If False, it ends.
    compile: bool = False
    kept_graphs: KeptGraphs | None = None  # Without it, each call on a GPU captures CUDA graphs of its own.
    generate: Generate | None = None  # For a non-causal model, this function replaces the decoding loop.

    def probe(self) -> Way:
        """Find the fastest way to decode that is exact for this model. Call this before its source files can change."""
        if self.generate or not builder_of(self.config).is_resizable:
            return "padded"
        if self.model not in PROBED:
            require_causal(self.config, "decoding token by token")
            PROBED[self.model] = next((way for way in CACHED_WAYS if decodes_exactly(self.config, way)), "alone")
            if PROBED[self.model] == "alone":
                warn(
                    f"the KV cache is off, because {probe.suspects(self.config)} gives other results with it, so "
                    "generation is much slower. If a layer mixes tokens, keep its recurrent state in cache.state"
                )
        return PROBED[self.model]

    @functools.cached_property
    def way(self) -> Way:
        way = self.probe()
        return "padded" if way == "slots" and not (self.use_cache and fast.enabled) else way

    @property
    def caches(self) -> bool:
        return self.use_cache and self.way != "alone"

    def complete(
        self, prompts: list[list[int]], max_tokens: int, seeds: Sequence[Any]
    ) -> list[tuple[list[int], list[float]]]:
        """Return (token ids, log-probs) of each prompt's completion, including its stop token."""
        rows = {row.number: row for row in self.stream(prompts, max_tokens, seeds)}
        return [(rows[number].ids, rows[number].logps) for number in range(len(prompts))]

    def episodes(self, prompts: list[list[int]], max_tokens: int, seeds: Sequence[Any], respond: Respond) -> None:
        """Decode a multi-turn episode for each prompt, calling `respond(prompt index, ids, log-probs)` after each turn.

        `respond` returns None to end the episode, or a function that waits for the ids to append, such as a tool's
        result. That function is called later, at a point that does not depend on timing, so slow tools overlap with
        decoding and a run is still reproducible. `max_tokens` limits the whole episode, including the appended ids.
        """
        collections.deque(self.stream(prompts, max_tokens, seeds, respond), maxlen=0)

    def stream(
        self, prompts: list[list[int]], max_tokens: int, seeds: Sequence[Any], respond: Respond | None = None
    ) -> Iterator[Row]:
        """Yield each sequence whenever it has grown, the last time with `done` set. Set `done` to stop one early."""
        with self.autocast_cache():
            if self.generate:
                yield from (self.generated(n, prompt, max_tokens, seeds[n]) for n, prompt in enumerate(prompts))
            else:
                yield from self.decode(prompts, max_tokens, seeds, respond)
        while self.any_rank and self.any_rank(False):
            with torch.no_grad():  # finished ranks keep running forward passes, or FSDP's all-gathers hang
                self.next_logits(torch.zeros(1, 1, dtype=torch.long, device=self.device), KVCache(1))

    @torch.no_grad()
    def generated(self, number: int, prompt: list[int], max_tokens: int, seed: Any) -> Row:
        """Return the completion from the objective's `generate`, up to its first stop token, without log-probs."""
        assert self.generate
        random = np.random.default_rng(seed)

        def choose(logits: Tensor) -> Tensor:
            return self.choose(logits, send(torch.from_numpy(random.random(len(logits), np.float32)), self.device))

        ids = self.generate(prompt, max_tokens, choose)
        ids = ids[: next((n for n, token in enumerate(ids, 1) if token in self.tokenizer.stop_ids), len(ids))]
        return Row(number, prompt + ids, 0, random, ids, done=True)

    def decode(
        self, prompts: list[list[int]], max_tokens: int, seeds: Sequence[Any], respond: Respond | None
    ) -> Iterator[Row]:
        context, mode = self.config.context, self.grad_mode()
        capacity = min(context, max(map(len, prompts), default=1) + max_tokens)
        slots = min(len(prompts), self.slots or max(1, min(64, CACHE_TOKENS // capacity)))
        if self.way == "alone":
            slots = 1
        # A single completion needs no slots. On a CPU the plain cache is then faster, since it has no mask.
        is_plain = len(prompts) == 1 and self.device.type == "cpu" and not (respond or self.compile)
        with mode():
            batch = self.new_batch(slots, capacity, has_queue=len(prompts) > slots, is_plain=is_plain)
        queue = collections.deque(range(len(prompts)))
        running: list[Row] = []
        waiting: dict[Row, Reply] = {}  # sequences between two turns, which keep their slots
        while queue or running or waiting:
            if batch.refills or not running:
                if len(waiting) >= len(running):  # Collect replies only now, so that the tools have had time to run.
                    running += [row for row, reply in waiting.items() if next_turn(row, reply())]
                    waiting = {}
                while queue and len(running) + len(waiting) < slots:
                    number = queue.popleft()
                    tokens = prompts[number][-context:]
                    room = max_tokens if self.slides else min(max_tokens, context + 1 - len(tokens))
                    running.append(Row(number, tokens, room, np.random.default_rng(seeds[number])))
            if (steps := self.steps_until_sync(running)) > 0:
                with mode():
                    self.take_steps(batch, batch.hold([*running, *waiting], steps), steps)
            for row in running:
                row.done |= row.room <= 0
                yield row
                if row.done and respond and (reply := respond(row.number, row.ids, row.logps)):
                    waiting[row] = reply
                elif len(row.tokens) > context:
                    row.tokens, row.cached = row.tokens[-max(1, context // 2) :], 0
            running = [row for row in running if not row.done]

    def steps_until_sync(self, rows: list[Row]) -> int:
        """Return the number of steps until the next host sync, within every sequence's token and context limits.

        Syncs come after 2, 4, 8, 16, 24... tokens, so that a short completion is noticed early.
        """
        if not rows:
            return 0
        steps = min(8, max(2, *(len(row.ids) for row in rows))) if self.caches else 1
        return min(steps, *(min(row.room, self.config.context + 1 - len(row.tokens)) for row in rows))

    def take_steps(self, batch: PaddedBatch | SlotBatch, rows: list[Row], steps: int) -> None:
        """Sample up to `steps` tokens for each sequence, with a single host sync at the end."""
        draws = [np.zeros(steps, np.float32) if row.done else row.random.random(steps, np.float32) for row in rows]
        running = send(torch.tensor([not row.done for row in rows]), self.device)
        stops = send(torch.tensor(sorted(self.tokenizer.stop_ids), dtype=torch.long), self.device)
        sampled = []
        for uniform in send(torch.from_numpy(np.stack(draws, axis=1)), self.device):
            logits = batch.logits(running)
            ids = self.choose(logits, uniform)
            logp = torch.zeros_like(uniform)  # a greedy choice is certain
            if self.temperature:  # Compute the log-prob as the trainer does, without top-k and top-p.
                logp = (logits / self.temperature).log_softmax(-1).gather(1, ids[:, None])[:, 0]
            sampled.append(torch.stack([ids.float(), logp], dim=1))
            batch.append(ids, running)
            running = running & (ids[:, None] != stops).all(1)
        for row, pairs in zip(rows, torch.stack(sampled, dim=1).tolist(), strict=True):
            for token, logp in pairs:
                if row.done:
                    break
                row.cached = len(row.tokens) if self.caches else 0
                row.tokens.append(int(token))
                row.ids.append(int(token))
                row.logps.append(logp)
                row.room -= 1
                row.done = int(token) in self.tokenizer.stop_ids

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Sample ids, (batch,), from logits, (batch, vocab), by inverting each CDF at `uniform`, (batch,)."""
        logits = logits[:, : self.tokenizer.size]  # Drop the logits of the vocabulary's padding.
        if self.temperature == 0:
            return logits.argmax(-1)
        probs, vocab = (logits / self.temperature).softmax(-1), logits.shape[1]
        ids = torch.arange(vocab, device=logits.device).expand_as(probs)
        if self.top_k:
            probs, ids = probs.topk(min(self.top_k, vocab))
            probs = probs / probs.sum(-1, keepdim=True)
        elif self.top_p < 1:
            # On a GPU, the test below is a host sync.
            shortlist = probs.topk(min(SHORTLIST, vocab)) if probs.is_cpu else None
            is_enough = shortlist and shortlist.values.sum(-1).min() > self.top_p
            probs, ids = shortlist if shortlist and is_enough else probs.sort(descending=True)
        if self.top_p < 1:
            probs = probs * (probs.cumsum(-1) - probs < self.top_p)
        cumulative = probs.cumsum(-1)
        index = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])
        return ids.gather(1, index.clamp(max=probs.shape[1] - 1))[:, 0]

    def new_batch(self, slots: int, capacity: int, has_queue: bool, is_plain: bool) -> PaddedBatch | SlotBatch:
        if is_plain or self.way != "slots":
            return PaddedBatch(self.forward, capacity, self.config.context, self.device)
        if self.kept_graphs:  # Calls with prompts of about the same length get the same shapes.
            capacity = min(self.config.context, capacity + -capacity % 256)
        batch = SlotBatch(self.forward, slots, capacity, self.device, has_queue)
        if not self.any_rank:
            if self.compile:
                batch.step, batch.fixed_shapes = torch.compile(self.next_logits), True
            if self.device.type == "cuda" and self.model not in Graphed.uncapturable:
                kept = self.kept_graphs.lend(batch) if self.kept_graphs else None
                batch.step, batch.fixed_shapes = Graphed(batch.step, self.model, kept), True
        return batch

    def grad_mode(self) -> Callable[[], Any]:
        """Return inference_mode where it is safe, since it is faster, and no_grad otherwise.

        Inference mode turns off autocast's weight cache, and a tensor that a layer keeps from it cannot be trained
        with.
        """
        is_frozen = isinstance(self.model, nn.Module) and not any(p.requires_grad for p in self.model.parameters())
        return torch.inference_mode if is_frozen and self.way == "slots" else torch.no_grad

    def autocast_cache(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which autocast casts each weight once, instead of once for every token.

        In a run, each forward pass enters autocast, which caches its half-precision weights until the outermost
        autocast context ends. This outer context keeps that cache alive, and changes nothing else.
        """
        kind = self.device.type
        if self.any_rank:  # The cache would hold a full copy of the sharded weights.
            return contextlib.nullcontext()
        return torch.autocast(kind, torch.get_autocast_dtype(kind), enabled=torch.is_autocast_enabled(kind))

    def forward(self, ids: Tensor, cache: KVCache) -> Tensor:
        if self.any_rank:
            self.any_rank(True)
        return self.next_logits(ids, cache)

    def next_logits(self, ids: Tensor, cache: KVCache) -> Tensor:
        return self.model(ids, cache=cache, last=1)[:, -1].float()

    def refuse_long(self, prompt: list[int], what: str = "the prompt") -> None:
        """Raise an error if the prompt is longer than the context, since `stream` would silently drop its start."""
        if len(prompt) > self.config.context:
            raise UserError(
                f"{what} has {len(prompt):,} tokens, but the model sees {self.config.context:,} at most. Shorten it"
            )

    def decode_stream(
        self, completion: Iterable[int], after: Sequence[int] = (), special: bool = False
    ) -> Iterator[str]:
        """Yield the completion's text piece by piece, without stop tokens.

        `after` is the prompt. If it has only special tokens, the completion starts the text, and gets no leading space.
        """
        inside = any(i not in self.tokenizer.special_ids for i in after)
        return self.tokenizer.decode_stream(
            (i for i in completion if i not in self.tokenizer.stop_ids), inside, special
        )

    def text(self, completion: list[int], after: Sequence[int] = (), special: bool = False) -> str:
        return "".join(self.decode_stream(completion, after, special))


@probe.question
def decodes_exactly(config: ModelConfig, way: Way) -> bool:
    """Return True if decoding in this way gives the same log-probs as a plain forward pass over each sequence."""
    model = probe.small_model(config).eval().requires_grad_(False)
    tokenizer: Any = types.SimpleNamespace(size=model.config.vocab_size, stop_ids=set())
    # The last three prompts take over the slots of the first three, and must find no trace of those.
    prompts = [probe.some_ids(1, length)[0].tolist() for length in (2, 1, 1, 100, 3, 1)]
    sampler = Sampler(model, model.config, tokenizer, torch.device("cpu"), slots=3)
    sampler.way = way
    found, expected = [], []
    for prompt, (ids, logps) in zip(prompts, sampler.complete(prompts, 3, range(6)), strict=True):
        row = torch.tensor([prompt + ids])
        found.append(torch.tensor(logps))
        expected.append(model(row[:, :-1], row[:, 1:])[0, -len(ids) :])
    # A multi-turn episode also appends several tokens at once to the cache, such as a tool's result.
    if way == "slots":
        row, cache = probe.some_ids(1, 12), KVCache(12)
        found.append(torch.cat([model(part, cache=cache) for part in row.split(6, dim=1)], dim=1))
        expected.append(model(row))
    keeps_tensors = any(isinstance(value, Tensor) for layer in model.modules() for value in vars(layer).values())
    return probe.agree(found, expected) and not (keeps_tensors and way == "slots")  # see `grad_mode`


def next_turn(row: Row, appended: list[int] | None) -> bool:
    """Start the sequence's next turn, if any ids were appended, and return whether they were."""
    if appended:
        row.tokens += appended
        row.room -= len(appended)
        row.ids, row.logps, row.done = [], [], False
        row.random = row.random.spawn(1)[0]  # The last turn drew a varying count of numbers past its stop token.
    return bool(appended)
