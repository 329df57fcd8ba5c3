"""The online objectives: the policy samples its own groups, and GRPO or DPO learns from them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from batches import Batch, Splitter
from chat import Sequence
from config import Config
from console import warn
from documents import flatten
from layouts import Example
from objectives import DPO, GRPO, Metrics, Objective, notes, reward_metrics
from ops import IGNORE
from rollout import Group, Rollouts


@dataclasses.dataclass
class Online(Objective):
    rollouts: Rollouts
    splitter: Splitter
    gather: Callable[[Any], list[Any]]
    pool: list[Group] = dataclasses.field(default_factory=list)  # sampled and not yet used; the same on all processes

    score, higher_is_better = "val_reward", True

    def example(self, group: Group) -> Example | None:
        """What to train on, if anything."""
        raise NotImplementedError

    def roll_out(self, batches: list[Batch], size: int, *seed: int) -> list[Group]:
        examples = [example for batch in batches for example in batch.examples]
        rows = [self.splitter.rank + i * self.splitter.world for i in range(len(examples))]
        return self.rollouts(examples, [(self.config.seed, *seed, row) for row in rows], size)

    def prepare(self, loader: Iterator[list[Batch]], step: int) -> tuple[list[Batch], Metrics]:
        self.rollouts.trainer_state.global_step, logged = step - 1, {}
        if not self.pool:
            shares = self.gather(self.roll_out(next(loader), self.config.rollout.group_size, 0, step))
            self.pool = [shares[row % len(shares)][row // len(shares)] for row in range(sum(map(len, shares)))]
            logged = self.rollouts.logged
        groups, self.pool = self.pool[: self.config.train.batch_size], self.pool[self.config.train.batch_size :]
        if step in (1, 10) and all(len(set(group.rewards)) == 1 for group in groups) and not self.config.train.overfit:
            warn(f"step {step}: every group's rewards are tied, which teaches nothing. Check rollout.rewards")
        if self.config.train.overfit:  # an untrained model ties in every group, so any ranking stands in
            groups = [dataclasses.replace(g, rewards=list(range(len(g.rewards)))) for g in groups]
        examples = [example for group in groups if (example := self.example(group))]
        batches = self.splitter.split(self.splitter.share(examples), max(1, len(examples)))
        return batches, logged | self.metrics(self.splitter.share(groups))

    def metrics(self, groups: list[Group]) -> Metrics:
        completions = [completion for group in groups for completion in group.completions]
        metrics = reward_metrics([group.rewards for group in groups])
        metrics["completion_length"] = sum(map(len, completions)), len(completions)
        metrics["cut_off"] = sum(sum(group.cut_off) for group in groups), len(completions)
        for function in self.rollouts.functions:
            scores = [score for group in groups for score in group.scores[function.name] if score is not None]
            metrics[f"reward/{function.name}"] = sum(scores), len(scores)
        return metrics

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        """One completion a prompt, with the same seeds at every validation. Its loss is minus its reward."""
        metrics = self.metrics(self.roll_out(batches, 1, 1, number))
        del metrics["reward_std"], metrics["tied_groups"]
        return metrics | {"loss": (-metrics["reward"][0], metrics["reward"][1])}

    def usable(self, group: Group) -> list[int]:
        return [i for i, cut_off in enumerate(group.cut_off) if not (cut_off and self.config.rollout.skip_cut_off)]

    def state_dict(self) -> dict[str, Any]:
        return {"pool": [dataclasses.asdict(group) for group in self.pool]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pool = [Group(**group) for group in state["pool"]]


def answer(group: Group, index: int, trained: bool = True) -> list[Sequence]:
    completion = group.completions[index]
    return [Sequence(group.prompt + completion, [False] * len(group.prompt) + [trained] * len(completion))]


class OnlineGRPO(Online, GRPO):
    @staticmethod
    def needs_reference(config: Config) -> bool:
        return config.loss.kl_weight > 0

    def temperature(self) -> float:
        return self.config.rollout.temperature

    def example(self, group: Group) -> Example | None:
        usable = self.usable(group)  # the others still count towards the group's mean
        ids, flags = flatten([answer(group, i, i in usable) for i in range(len(group.completions))])
        return Example(ids, flags, {"rewards": group.rewards, "logp": [p for i in usable for p in group.logp[i]]})

    def old_log_probs(self, batch: Batch, reference: Any) -> Tensor:
        sampled = torch.tensor([p for logp in notes(batch.examples, "logp") for p in logp] + [0.0], device=self.device)
        return torch.zeros_like(batch.ids, dtype=sampled.dtype).masked_scatter(batch.targets != IGNORE, sampled)


class OnlineDPO(Online, DPO):
    def example(self, group: Group) -> Example | None:
        ranked = sorted(self.usable(group), key=lambda i: group.rewards[i])
        if not ranked or group.rewards[ranked[0]] == group.rewards[ranked[-1]]:
            return None
        return Example(*flatten([answer(group, ranked[-1]), answer(group, ranked[0])]))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss, metrics = super().loss(batch)
        log_ratio = (metrics["reward_chosen"][0] + metrics["reward_rejected"][0]) / self.config.loss.dpo_beta
        return loss, metrics | {"kl": (log_ratio, batch.count)}  # estimated on the pairs' tokens
