"""What is learned. An objective turns a batch into a summed loss, a count to divide it by, and metrics.

Each metric is a (sum, count) pair, added up over micro-batches and processes before it is divided. So nothing that
is trained or logged depends on how a batch was split.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batches import Batch
from config import Config
from hardware import send
from layouts import Example
from ops import IGNORE
from tokenizer import Tokenizer

Metrics = dict[str, tuple[Any, Any]]


def add(totals: Metrics, more: Metrics) -> Metrics:
    result = dict(totals)
    for name, (total, count) in more.items():
        total_before, count_before = result.get(name, (0, 0))
        result[name] = total_before + total, count_before + count
    return result


def means(metrics: Metrics, gather: Callable[[Metrics], list[Metrics]]) -> dict[str, float]:
    """Each sum over its count, both taken over all processes."""
    mine = {name: (float(total), float(count)) for name, (total, count) in metrics.items()}
    return {name: total / count for name, (total, count) in functools.reduce(add, gather(mine)).items() if count}


@dataclasses.dataclass
class Objective:
    config: Config
    tokenizer: Tokenizer
    model: Callable[..., Any]
    reference: Callable[..., Any]  # the frozen starting model
    device: torch.device

    score, higher_is_better = "val_loss", False  # what chooses checkpoint-best

    @staticmethod
    def needs_reference(config: Config) -> bool:
        return True

    def prepare(self, loader: Iterator[list[Batch]], step: int) -> tuple[list[Batch], Metrics]:
        """This process's micro-batches for the step."""
        return next(loader), {}

    def count(self, batch: Batch) -> int:
        return batch.count

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        raise NotImplementedError

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        totals: Metrics = {}
        for batch in batches:
            loss, metrics = self.loss(batch.to(self.device))
            totals = add(totals, metrics | {"loss": (loss, self.count(batch))})
        return totals

    def overfitted(self, first: float, last: float) -> bool:
        """Whether these two losses on one repeated batch show that it has been learned."""
        return last < (first / 2 if self.config.lora.rank else 0.1)  # under LoRA the head cannot sharpen

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Nothing to restore, unless `state_dict` saves something."""


class NextToken(Objective):
    """Pretraining and SFT: cross-entropy on the tokens that the data marks."""

    @staticmethod
    def needs_reference(config: Config) -> bool:
        return False

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        settings, noise = self.config.loss, None
        if settings.neftune_alpha:
            lengths = torch.tensor(batch.lengths or [batch.ids.shape[1]] * len(batch.ids))
            noise = settings.neftune_alpha / (lengths * self.config.model.d_model).sqrt().repeat_interleave(lengths)
            noise = send(noise.view_as(batch.ids), self.device)
        weights = torch.ones_like(batch.ids, dtype=torch.float32)
        options = {"lengths": batch.lengths, "noise": noise, "smoothing": settings.label_smoothing}
        return -self.model(batch.ids, batch.targets, weights, **options), {}

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        totals: Metrics = {}
        for batch in batches:
            size = int(self.tokenizer.token_bytes[batch.targets[batch.targets != IGNORE].numpy()].sum())
            batch = batch.to(self.device)
            nats = -self.model(batch.ids, batch.targets, lengths=batch.lengths).sum()
            totals = add(totals, {"loss": (nats, batch.count), "bits_per_byte": (nats / math.log(2), size)})
        return totals


class DPO(Objective):
    def count(self, batch: Batch) -> int:
        return len(batch.examples)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            reference = self.reference(batch.ids, batch.targets, lengths=batch.lengths)
        log_ratio = (self.model(batch.ids, batch.targets, lengths=batch.lengths) - reference).flatten()
        pairs = self.count(batch)
        by_answer = log_ratio.new_zeros(2 * max(pairs, 1)).index_add(0, batch.answer.flatten(), log_ratio)
        chosen, rejected = self.config.loss.dpo_beta * by_answer.view(-1, 2)[:pairs].T
        margin = chosen - rejected
        is_right = margin > 1e-5  # at the start the margin is 0, and its rounding should not count as a preference
        per_pair = {"accuracy": is_right, "margin": margin, "reward_chosen": chosen, "reward_rejected": rejected}
        metrics: Metrics = {name: (values.detach().sum(), pairs) for name, values in per_pair.items()}
        return -F.logsigmoid(margin).sum(), metrics


def advantages(rewards: list[float]) -> np.ndarray:
    values = np.array(rewards)
    return (values - values.mean()) / (values.std() + 1e-8) * (np.ptp(values) > 0)


def reward_metrics(groups: list[list[float]]) -> Metrics:
    return {
        "reward": (sum(map(sum, groups)), sum(map(len, groups))),
        "reward_std": (sum(float(np.std(group)) for group in groups), len(groups)),
        "tied_groups": (sum(max(group) == min(group) for group in groups), len(groups)),
    }


def notes(examples: list[Example], name: str) -> list[Any]:
    return [(example.note or {})[name] for example in examples]


class GRPO(Objective):
    """On groups that were sampled and scored beforehand. The reference stands in for the policy that sampled them."""

    def temperature(self) -> float:
        return 1.0

    def old_log_probs(self, batch: Batch, reference: Any) -> Tensor:
        return reference

    def prepare(self, loader: Iterator[list[Batch]], step: int) -> tuple[list[Batch], Metrics]:
        batches = next(loader)
        groups = [rewards for batch in batches for rewards in notes(batch.examples, "rewards")]
        length = sum(batch.count for batch in batches), sum(map(len, groups))
        return batches, reward_metrics(groups) | {"completion_length": length}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        settings, scored = self.config.loss, batch.targets != IGNORE
        options = {"lengths": batch.lengths, "temperature": self.temperature()}
        reference = None
        if self.needs_reference(self.config):
            with torch.no_grad():
                reference = self.reference(batch.ids, batch.targets, **options)
        logp, entropy = self.model(batch.ids, batch.targets, entropy=True, **options)
        by_answer = np.concatenate([*map(advantages, notes(batch.examples, "rewards")), [0.0]], dtype=np.float32)
        advantage = send(torch.from_numpy(by_answer), self.device)[batch.answer] * scored
        ratio = (logp - self.old_log_probs(batch, reference)).exp()
        unclipped, clipped = ratio * advantage, ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantage
        loss = -torch.minimum(unclipped, clipped)
        per_token = {"entropy": entropy, "clipped": clipped < unclipped}
        if reference is not None:
            per_token["kl"] = (reference - logp).exp() - (reference - logp) - 1
            loss = loss + settings.kl_weight * per_token["kl"]
        return loss.sum(), {name: (values.detach().sum(), batch.count) for name, values in per_token.items()}

    def overfitted(self, first: float, last: float) -> bool:
        return first - last > self.config.loss.clip / 10  # clipping lets it fall by about `clip` at most
