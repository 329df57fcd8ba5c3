"""The rollout buffer: groups that all data-parallel ranks sampled together, handed out a step at a time."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from config import Config
from data import Batch, Splitter
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.running_means import Metrics
from flatlm.posttrain.rl.rollouts import Group, Rollouts

TRIAL_STEPS = 10  # by then, the rewards should have shown that they work
COUNTS = ("turns", "tool_calls", "tool_failures")  # of an episode with tools


def reward_metrics(groups: list[list[float]]) -> Metrics:
    return {
        "reward": (sum(map(sum, groups)), sum(map(len, groups))),
        "reward_std": (sum(float(np.std(group)) for group in groups), len(groups)),
        "tied_groups": (sum(max(group) == min(group) for group in groups), len(groups)),
    }


def describe(groups: list[Group]) -> Metrics:
    lengths = [len(group.sampled_logp(i)) for group in groups for i in range(len(group.completions))]
    metrics = reward_metrics([list(group.scored.values()) for group in groups if group.scores and group.scored])
    metrics["completion_length"] = sum(lengths), len(lengths)
    metrics["cut_off"] = sum(sum(group.cut_off) for group in groups), len(lengths)
    for name in groups[0].scores if groups else ():
        scores = [score for group in groups for score in group.scores.get(name, []) if score is not None]
        metrics[f"reward/{name}"] = sum(scores), len(scores)
    for name in COUNTS:
        counts = [record[name] for group in groups for record in group.records if name in record]
        metrics[name] = sum(counts), len(counts)
    return metrics


def show(group: Group) -> str:
    """Briefly, and as JSON, so that what a model sampled cannot steer the terminal."""

    def brief(value: Any) -> str:
        text = json.dumps(value if isinstance(value, str) else value[-1].get("content"), ensure_ascii=False)
        return text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}"

    lines = [f"  prompt: {brief(record['prompt'])}" for record in group.records[:1]]
    for reward, record in zip(group.rewards, group.records[:8], strict=False):
        lines.append(f"  reward {reward}: {brief(record['completion'])}")
    return "\n".join(lines)


@dataclasses.dataclass
class Buffer:
    """It is the same on every rank, so the main one's can be saved, and resumed on any number of ranks."""

    config: Config
    rollouts: Rollouts
    splitter: Splitter
    gather: Callable[[Any], list[Any]]
    pool: list[Group] = dataclasses.field(default_factory=list)  # sampled and not yet used
    latest: list[Group] = dataclasses.field(default_factory=list)  # those of the latest step
    idle: set[str] | None = None  # the rewards that have scored nothing so far; None before the first step

    def sample(self, batches: list[Batch], size: int, *seed: int) -> list[Group]:
        """For this rank's prompts. Each is seeded by its row in the global batch."""
        examples = [example for batch in batches for example in batch.examples]
        rows = [self.splitter.rank + i * self.splitter.world for i in range(len(examples))]
        return self.rollouts(examples, [(self.config.seed, *seed, row) for row in rows], size)

    def take(self, loader: Iterator[list[Batch]], step: int, size: int) -> tuple[list[Group], Metrics]:
        """The step's groups over all ranks, and this rank's share of their metrics."""
        self.rollouts.trainer_state.global_step = step - 1
        logged: Metrics = {}
        if not self.pool:
            batches = next(loader)
            self.gather(None)  # a rank that has failed says so now, before the others generate with it
            shares = self.gather(self.sample(batches, size, 0, step))
            self.pool = [shares[row % len(shares)][row // len(shares)] for row in range(sum(map(len, shares)))]
            logged = dict(self.rollouts.logged)
        groups = self.pool[: self.config.train.batch_size]
        self.pool = self.pool[len(groups) :]
        if self.config.train.overfit:  # an untrained model ties in every group, so any ranking stands in
            groups = [dataclasses.replace(group, rewards=list(range(len(group.rewards)))) for group in groups]
        elif groups[0].scores:
            self.check_rewards(groups, step)
        self.latest = groups
        return groups, logged | describe(self.splitter.share(groups))

    def check_rewards(self, groups: list[Group], step: int) -> None:
        names = set(groups[0].scores)
        active = {name for g in groups for name, scores in g.scores.items() if any(s is not None for s in scores)}
        self.idle = ((names if self.idle is None else self.idle) & names) - active
        if self.idle and step == min(TRIAL_STEPS, self.rollouts.trainer_state.max_steps or TRIAL_STEPS):
            problem = f"in {step} steps, {' and '.join(sorted(self.idle))} returned only None"
            if self.idle == names and self.config.rollout.unscored is None:
                raise UserError(f"{problem}, so nothing was learned. Check rollout.rewards and the columns it reads")
            warn(f"{problem}. If it should apply to these rows, check rollout.rewards and the columns it reads")
        if active and step in (1, TRIAL_STEPS) and all(len(set(group.scored.values())) < 2 for group in groups):
            advice = "Check rollout.rewards, or raise rollout.temperature. One group:"
            warn(f"step {step}: every group's rewards are tied, which teaches nothing. {advice}\n{show(groups[0])}")

    def rows(self, advantages: Callable[[list[float]], Any] | None = None) -> list[dict[str, Any]]:
        """One for each completion of the latest step, for rollouts.jsonl."""
        rows = []
        for number, group in enumerate(self.latest):
            scored = group.scored if advantages else {}
            found = dict(zip(scored, advantages(list(scored.values())), strict=True)) if advantages and scored else {}
            for index, record in enumerate(group.records):
                row = {"step": self.rollouts.trainer_state.global_step + 1, "group": number, **record}
                row |= {f"reward/{name}": scores[index] for name, scores in group.scores.items()}
                row |= {"reward": group.rewards[index], "advantage": found.get(index), "cut_off": group.cut_off[index]}
                rows.append(row)
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"pool": [vars(group) for group in self.pool], "idle": None if self.idle is None else sorted(self.idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pool = [Group(**group) for group in state["pool"]]
        idle = state.get("idle", [])
        self.idle = None if idle is None else set(idle)
