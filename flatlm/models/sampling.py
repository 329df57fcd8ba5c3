"""Generation: batched, with a key/value cache, from prompts of unequal length, for as long as asked."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import ModelConfig
from flatlm.layers.kv_cache import LayerCache
from flatlm.text.tokenizer import Tokenizer

SHORTLIST = 512  # top-p nearly always ends within so many tokens, which saves sorting the vocabulary


@dataclasses.dataclass
class Sampler:
    model: Callable[..., Tensor]  # the transformer, or an engine's wrapper around it
    config: ModelConfig
    tokenizer: Tokenizer
    device: torch.device
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    use_cache: bool = True
    anyone: Callable[[bool], bool] = bool  # whether any process still has a row to finish

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """One token a row, by inverting the cumulative distribution at `uniform`. Rows do not affect each other."""
        logits = logits[:, : self.tokenizer.size]  # the rest only pads the vocabulary
        if self.temperature == 0:
            return logits.argmax(-1)
        probs, vocab = (logits / self.temperature).softmax(-1), logits.shape[1]
        ids = torch.arange(vocab, device=logits.device).expand_as(probs)
        if self.top_k:
            probs, ids = probs.topk(min(self.top_k, vocab))
            probs = probs / probs.sum(-1, keepdim=True)
        elif self.top_p < 1:
            shortlist = probs.topk(min(SHORTLIST, vocab))
            probs, ids = shortlist if shortlist.values.sum(-1).min() > self.top_p else probs.sort(descending=True)
        if self.top_p < 1:
            probs = probs * (probs.cumsum(-1) - probs < self.top_p)
        cumulative = probs.cumsum(-1)
        index = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])
        return ids.gather(1, index.clamp(max=probs.shape[1] - 1))[:, 0]

    @torch.no_grad()
    def stream(
        self, prompts: list[list[int]], max_tokens: int, seeds: Sequence[Any]
    ) -> Iterator[dict[int, tuple[int, float]]]:
        """At each step, {row: (token, log-prob)} for the unfinished rows. A row's last token is its stop token.

        A row that outgrows the context window keeps its newest half, and the cache is filled again from that.
        """
        context, generators = self.config.context, [np.random.default_rng(seed) for seed in seeds]
        windows, running = [prompt[-context:] for prompt in prompts], set(range(len(prompts)))
        cache = None
        for step in range(max_tokens):
            if cache is None:
                width, longest = max(map(len, windows)), min(max(map(len, windows)) + max_tokens - step, context)
                ids = torch.tensor([[0] * (width - len(w)) + w for w in windows], device=self.device)
                padding = torch.tensor([[width - len(w)] for w in windows], device=self.device)
                real = torch.arange(longest, device=self.device) >= padding if padding.any() else None
                cache = [LayerCache(longest) for _ in range(self.config.n_layers)] if self.use_cache else None
            mask = None if real is None else real[:, : max(map(len, windows))]
            logits = self.model(ids, mask=mask, cache=cache, last=1)[:, -1].float()
            uniform = torch.tensor([generator.random(dtype=np.float32) for generator in generators], device=self.device)
            ids = self.choose(logits, uniform)[:, None]
            logp = torch.zeros(ids.shape)  # a greedy choice is certain
            if self.temperature:
                logp = (logits / self.temperature).log_softmax(-1).gather(1, ids)  # ignores top-k and top-p
            chosen = list(zip(ids[:, 0].tolist(), logp[:, 0].tolist(), strict=True))
            yield {row: chosen[row] for row in sorted(running)}
            running -= {row for row in running if chosen[row][0] in self.tokenizer.stop_ids}
            if not self.anyone(bool(running)):
                return
            windows = [[*window, token] for window, (token, _) in zip(windows, chosen, strict=True)]
            if max(map(len, windows)) > context:
                windows, cache = [w[-max(1, context // 2) :] if len(w) > context else w for w in windows], None

    def complete(
        self, prompts: list[list[int]], max_tokens: int, seeds: Sequence[Any]
    ) -> list[tuple[list[int], list[float]]]:
        """Each prompt's completion, and its tokens' log-probs."""
        completions: list[tuple[list[int], list[float]]] = [([], []) for _ in prompts]
        for step in self.stream(prompts, max_tokens, seeds):
            for row, (token, logp) in step.items():
                completions[row][0].append(token)
                completions[row][1].append(logp)
        return completions

    def spell(self, completion: Iterable[int], after: Sequence[int] = (), special: bool = False) -> Iterator[str]:
        """The text as it comes, without stop tokens. `after` is the prompt: a start is spelled without its space."""
        inside = any(i not in self.tokenizer.special_ids for i in after)
        return self.tokenizer.spell((i for i in completion if i not in self.tokenizer.stop_ids), inside, special)

    def text(self, completion: list[int], after: Sequence[int] = (), special: bool = False) -> str:
        return "".join(self.spell(completion, after, special))
