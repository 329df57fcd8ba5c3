"""Defines the base class of the online objectives, which sample groups of completions, train on them and log them."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from config import Config
from data import Batch
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.files import append_text, without_nan
from flatlm.common.running_means import Metrics
from flatlm.dataset.examples import Example, flatten
from flatlm.dataset.mixture import BatchSchedule
from flatlm.models.sampling import Sampler
from flatlm.posttrain.rl.episodes import COUNTS
from flatlm.posttrain.rl.rollouts import Group, Rollouts
from loss import Objective

TRIAL_STEPS = 10  # A reward function that has returned only None for this many steps is reported.
MAX_ROLLOUT_BYTES = 100_000_000  # the size of rollouts.jsonl, which is spread evenly over the run's steps


def interleaved(shares: list[list[Any]]) -> list[Any]:
    """Put the data-parallel ranks' shares back in the order of the global batch."""
    return [shares[row % len(shares)][row // len(shares)] for row in range(sum(map(len, shares)))]


def reward_metrics(groups: list[list[float]]) -> Metrics:
    return {
        "reward": (sum(map(sum, groups)), sum(map(len, groups))),
        "reward_std": (sum(float(np.std(group)) for group in groups), len(groups)),
        "tied_groups": (sum(max(group) == min(group) for group in groups), len(groups)),
    }


def group_metrics(groups: list[Group]) -> Metrics:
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


def truncate_rollouts(path: Path, step: int) -> None:
    """Drop the lines after `step`, which a resumed run writes again, and a last line that a kill cut short."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A line that someone edited stays.
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    file.truncate(file.tell() - len(line))
                    break


def write_rollouts(tracker: Any, step: int, groups: list[list[dict[str, Any]]]) -> None:
    """Append as many whole groups to rollouts.jsonl as this step's share of its size allows, and log them to wandb."""
    path, kept = tracker.folder / "rollouts.jsonl", []
    size = path.stat().st_size if path.exists() else 0
    for number, group in enumerate(groups):
        rows = [{"step": step, "group": number} | row for row in group]
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in without_nan(rows, default=str))
        if (size := size + len(text.encode(errors="backslashreplace"))) > MAX_ROLLOUT_BYTES * step / tracker.steps:
            break
        append_text(path, text)
        kept += rows
    if tracker.trackers and kept:
        tracker.trackers.log_rollouts(step, kept)


@dataclasses.dataclass
class Online(Objective):
    """Samples groups of completions from the policy. A subclass also inherits the loss that learns from them.

    The rollout buffer is the same on every rank, so the main one's can be saved, and resumed on any number of ranks.
    """

    rollouts: Rollouts = dataclasses.field(kw_only=True)
    pool: list[Group] = dataclasses.field(default_factory=list, init=False)  # the rollout buffer, of unused groups
    latest: list[Group] = dataclasses.field(default_factory=list, init=False)  # the groups of the latest step
    idle: set[str] | None = dataclasses.field(default=None, init=False)  # rewards that have scored nothing so far

    reads = "prompts"
    samples = True
    score = "val_reward"
    higher_is_better = True

    @staticmethod
    def comparison_key(config: Config) -> list[Any]:
        return [config.form, config.rollout.rewards, config.rollout.tools, config.rollout.environment]

    @staticmethod
    def more_fields(config: Config, sampler: Sampler, plan: Any) -> dict[str, Any]:
        if plan.token_budget and plan.stages_by_data:
            raise UserError(
                "the stages of train.batch_size cannot be placed in a budget of tokens, because the length of the "
                "completions is not known in advance. Set train.max_steps or train.epochs"
            )
        chunk_size = plan.memory.chunk_size if config.rollout.chunk_size == "auto" else config.rollout.chunk_size
        return {"rollouts": Rollouts(config, sampler, chunk_size, plan.steps)}

    @staticmethod
    def answers_trained(config: Config) -> int:
        """Return how many completions of each prompt are trained."""
        return config.rollout.group_size

    @classmethod
    def row_lengths(cls, config: Config, prompt_tokens: float) -> tuple[float, float]:
        """Return the tokens of a usual prompt's completions and of a long one's, for the plan's memory estimate."""
        answers = cls.answers_trained(config)
        return answers * (prompt_tokens + config.rollout.max_tokens), answers * config.data.row_length

    @staticmethod
    def completions_at_once(config: Config, prompts: int, fitting: int) -> int:
        """Return how many completions a rank decodes at once, given its `prompts` a step and how many fit in memory."""
        chunk_size = fitting if config.rollout.chunk_size == "auto" else config.rollout.chunk_size
        return min(chunk_size, prompts * config.rollout.interval * config.rollout.group_size)

    def steps_per_draw(self) -> int:
        return self.config.rollout.interval

    def group_size(self) -> int:
        return self.config.rollout.group_size

    def example(self, group: Group) -> Example | None:
        """Return the training example that a group becomes, or None if there is nothing to learn from it."""
        raise NotImplementedError

    def advantages(self, rewards: list[float]) -> Any:
        """Return the advantage of each reward, for rollouts.jsonl, if the objective has any."""
        return [None] * len(rewards)

    def trains(self, group: Group, index: int) -> bool:
        return not (self.config.rollout.skip_cut_off and group.cut_off[index])

    def joined(self, group: Group, indices: list[int]) -> Example:
        """Return these completions, each after the prompt, as one example."""
        return Example(*flatten([group.answer(index, self.trains(group, index)) for index in indices]))

    def sample(self, batches: list[Batch], size: int, *seed: int) -> list[Group]:
        """Sample a group of `size` for each of this rank's prompts, seeded by its index in the global batch."""
        examples = [example for batch in batches for example in batch.examples]
        rows = [self.splitter.rank + i * self.splitter.world for i in range(len(examples))]
        return self.rollouts(examples, [(self.config.seed, *seed, row) for row in rows], size)

    def prepare(self, loader: Iterator[list[Batch]], step: int) -> tuple[list[Batch], Metrics]:
        self.rollouts.trainer_state.global_step = step - 1
        logged: Metrics = {}
        if not self.pool:
            batches = next(loader)
            self.ranks.raise_if_peer_failed()  # Otherwise, generation would wait for a rank that has failed.
            self.pool = interleaved(self.ranks.gather_shares(self.sample(batches, self.group_size(), 0, step)))
            logged = dict(self.rollouts.logged)
        size = BatchSchedule(self.config.train, self.rollouts.trainer_state.max_steps or 1).size(step)
        groups, self.pool = self.pool[:size], self.pool[size:]
        if self.config.train.overfit:  # An untrained model ties in every group, so any ranking stands in.
            groups = [dataclasses.replace(group, rewards=list(range(len(group.rewards)))) for group in groups]
        elif groups[0].scores:
            self.check_rewards(groups, step)
        self.latest = groups
        examples = [example for group in groups if (example := self.example(group))]
        metrics = logged | group_metrics(self.splitter.share(groups))
        return self.splitter.split(self.splitter.share(examples), max(1, len(examples))), metrics

    def check_rewards(self, groups: list[Group], step: int) -> None:
        """Report the reward functions that scored nothing in the first steps, and stop the run if none scored."""
        names = set(groups[0].scores)
        active = {name for g in groups for name, scores in g.scores.items() if any(s is not None for s in scores)}
        self.idle = ((names if self.idle is None else self.idle) & names) - active
        if self.idle and step == min(TRIAL_STEPS, self.rollouts.trainer_state.max_steps or TRIAL_STEPS):
            problem = f"in {step} steps, {' and '.join(sorted(self.idle))} returned only None"
            problem += ". Check rollout.rewards, and the columns that the functions read"
            if self.idle == names and self.config.rollout.unscored is None:
                raise UserError(problem)
            warn(problem)
        if active and step in (1, TRIAL_STEPS) and all(len(set(group.scored.values())) < 2 for group in groups):
            advice = "Read the completions in rollouts.jsonl. Then check rollout.rewards, or raise rollout.temperature"
            warn(f"step {step}: every group's rewards are tied, so there is nothing to learn from. {advice}")

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        """Sample one completion a prompt, with the same seeds at every validation. Its loss is minus its reward."""
        metrics = group_metrics(self.sample(batches, 1, 1, number))
        del metrics["reward_std"], metrics["tied_groups"]
        return metrics | {"loss": (-metrics["reward"][0], metrics["reward"][1])}

    def open_records(self, tracker: Any) -> Callable[[int], None]:
        truncate_rollouts(tracker.folder / "rollouts.jsonl", tracker.first_step)
        return lambda step: write_rollouts(tracker, step, list(map(self.rollout_rows, self.latest)))

    def rollout_rows(self, group: Group) -> list[dict[str, Any]]:
        """Return a line of rollouts.jsonl for each of the group's completions."""
        scored, rows = group.scored, []
        advantages = dict(zip(scored, self.advantages(list(scored.values())), strict=True)) if scored else {}
        for index, record in enumerate(group.records):
            row = record | {f"reward/{name}": scores[index] for name, scores in group.scores.items()}
            row |= {"reward": group.rewards[index], "advantage": advantages.get(index), "cut_off": group.cut_off[index]}
            rows.append(row)
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"pool": [vars(group) for group in self.pool], "idle": None if self.idle is None else sorted(self.idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pool = [Group(**group) for group in state["pool"]]
        idle = state.get("idle", [])
        self.idle = None if idle is None else set(idle)
