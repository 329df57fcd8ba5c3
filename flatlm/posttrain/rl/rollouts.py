"""Prompts to groups of scored completions, on one rank."""

import dataclasses
import json
import os
from types import SimpleNamespace
from typing import Any

from config import Config
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Example, Sequence, flatten
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat.messages import Messages
from flatlm.posttrain.chat.parse_reply import read_reply
from flatlm.posttrain.rl.episodes import Agent, Episode
from flatlm.posttrain.rl.reward_function import RewardFunction

THINK_TAGS = ["<think>", "</think>"]


@dataclasses.dataclass
class Group:
    """A prompt's completions. Only what JSON holds, so that unused groups can go into a checkpoint."""

    prompt: list[int]
    completions: list[list[int]]
    logp: list[list[float | None]]  # under the policy that sampled them; None on a token that was not sampled
    cut_off: list[bool]  # reached max_tokens without stopping
    scores: dict[str, list[float | None]]  # from each reward function
    rewards: list[float | None]  # their weighted sum; None if no function scored that completion
    records: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each completion as rewards saw it

    @property
    def scored(self) -> dict[int, float]:
        """The rewards that were given, by completion."""
        return {index: reward for index, reward in enumerate(self.rewards) if reward is not None}

    def sampled_logp(self, index: int) -> list[float]:
        return [logp for logp in self.logp[index] if logp is not None]

    def answer(self, index: int, trained: bool = True) -> list[Sequence]:
        """The prompt and one completion, with a loss mask on exactly the tokens that were sampled."""
        mask = [trained and logp is not None for logp in self.logp[index]]
        return [Sequence(self.prompt + self.completions[index], [False] * len(self.prompt) + mask)]

    def is_trained(self, index: int, skip_cut_off: bool) -> bool:
        return not (skip_cut_off and self.cut_off[index])

    def with_rewards(self, skip_cut_off: bool) -> Example | None:
        """For GRPO. A completion with no reward leaves the group. One that is skipped still counts in its mean."""
        if not (scored := self.scored):
            return None
        ids, flags = flatten([self.answer(i, self.is_trained(i, skip_cut_off)) for i in scored])
        logp = [logp for i in scored if self.is_trained(i, skip_cut_off) for logp in self.sampled_logp(i)]
        return Example(ids, flags, {"rewards": list(scored.values()), "logp": logp})

    def best_and_worst(self, skip_cut_off: bool) -> Example | None:
        """For DPO. A tied group gives no pair."""
        rewards = self.scored
        ranked = sorted((i for i in rewards if self.is_trained(i, skip_cut_off)), key=lambda i: rewards[i])
        if not ranked or rewards[ranked[0]] == rewards[ranked[-1]]:
            return None
        return Example(*flatten([self.answer(ranked[-1]), self.answer(ranked[0])]))

    def first(self, skip_cut_off: bool) -> Example:
        return Example(*flatten([self.answer(0, self.is_trained(0, skip_cut_off))]))


class Rollouts:
    def __init__(self, config: Config, sampler: Sampler, chunk_size: int, steps: int | None = None) -> None:
        self.config = settings = config.rollout
        self.sampler = dataclasses.replace(
            sampler, temperature=settings.temperature, top_k=settings.top_k, top_p=settings.top_p, slots=chunk_size
        )
        self.agent = Agent(config, self.sampler) if settings.tools or settings.environment else None
        self.functions = [RewardFunction(reward, settings.retries) for reward in config.reward_settings]
        if len({function.name for function in self.functions}) < len(self.functions):
            raise UserError("two of rollout.rewards have the same name. Give each a `name`")
        tags = set(map(sampler.tokenizer.backend.token_to_id, THINK_TAGS + config.data.new_tokens))
        self.hidden_ids = sampler.tokenizer.special_ids - (tags if settings.show_tags else set())  # from rewards
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=steps)  # as rewards see it
        self.logged: dict[str, tuple[float, int]] = {}  # by rewards in the last call: a sum and a count

    def __call__(self, examples: list[Example], seeds: list[tuple[int, ...]], size: int) -> list[Group]:
        """`size` completions for each prompt. A prompt's seed decides them, not its rank or its neighbours."""
        self.logged = {}
        repeated = [example for example in examples for _ in range(size)]
        rows = [(example.note or {})["row"] for example in repeated]
        numbered = [(*seed, i) for seed in seeds for i in range(size)]
        episodes = self.agent.play(rows, numbered) if self.agent else self.answer(repeated, numbered)
        for episode in episodes:
            episode.scores |= dict.fromkeys(function.name for function in self.functions)
        if kept := [index for index, episode in enumerate(episodes) if not episode.is_lost]:
            self.score([episodes[index] for index in kept], [rows[index] for index in kept])
        return [self.group(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def answer(self, examples: list[Example], seeds: list[tuple[int, ...]]) -> list[Episode]:
        """Episodes of one turn, in which no tool is run."""
        sampled = self.sampler.complete([example.ids.tolist() for example in examples], self.config.max_tokens, seeds)
        return [
            Episode(
                prompt=(example.note or {})["row"]["prompt"],
                prompt_ids=example.ids.tolist(),
                completion=self.completion(example, ids),
                ids=ids,
                logp=list(logp),
                cut_off=ids[-1] not in self.sampler.tokenizer.stop_ids,
            )
            for example, (ids, logp) in zip(examples, sampled, strict=True)
        ]

    def completion(self, example: Example, ids: list[int]) -> str | Messages:
        """As rewards see it. Given tools, the reply is read into its reasoning, content and calls, as in TRL."""
        row, tokenizer = (example.note or {})["row"], self.sampler.tokenizer
        shown = [i for i in ids if i not in self.hidden_ids]
        if isinstance(row["prompt"], str):
            return self.sampler.text(shown, after=example.ids.tolist(), special=True)
        if row.get("tools"):
            return [read_reply(tokenizer, self.sampler.text(ids, special=True), row["tools"])]
        _, tag, after = tokenizer.decode(example.ids[-16:], special=True).rpartition("<think>")
        opened = tag + after if tag and not after.strip() and self.config.show_tags else ""  # by the template
        return [{"role": "assistant", "content": opened + self.sampler.text(shown, special=True)}]

    def score(self, episodes: list[Episode], rows: list[dict[str, Any]]) -> None:
        def log_metric(name: str, value: float) -> None:
            total, count = self.logged.get(name, (0.0, 0))
            self.logged[name] = total + float(value), count + 1

        def log_extra(column: str, values: list[Any]) -> None:
            if len(values) != len(episodes):
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {len(episodes)} completions")
            for episode, value in zip(episodes, values, strict=True):
                episode.extras[column] = value

        names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
        columns: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        columns |= {
            "prompts": [episode.prompt for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [episode.ids for episode in episodes],
            "trainer_state": self.trainer_state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        if self.config.environment:
            columns["environments"] = [episode.environment for episode in episodes]
        for function in self.functions:
            for episode, score in zip(episodes, function(columns), strict=True):
                episode.scores[function.name] = score

    def reward(self, episode: Episode) -> float | None:
        """The environment's own score has weight 1. If no function applies, there is no reward."""
        weights = {function.name: function.weight for function in self.functions}
        terms = [weights.get(name, 1.0) * score for name, score in episode.scores.items() if score is not None]
        return sum(terms) if terms else self.config.unscored

    def group(self, episodes: list[Episode]) -> Group:
        """An environment may give each episode a prompt of its own. What they do not share opens the completion."""
        shared = len(os.path.commonprefix([episode.prompt_ids for episode in episodes]))
        records = [{"prompt": e.prompt, "completion": e.completion, **e.counts, "extras": e.extras} for e in episodes]
        return Group(
            prompt=episodes[0].prompt_ids[:shared],
            completions=[episode.prompt_ids[shared:] + episode.ids for episode in episodes],
            logp=[[None] * (len(episode.prompt_ids) - shared) + episode.logp for episode in episodes],
            cut_off=[episode.cut_off for episode in episodes],
            scores={name: [episode.scores[name] for episode in episodes] for name in episodes[0].scores},
            rewards=list(map(self.reward, episodes)),
            records=json.loads(json.dumps(records, default=str, skipkeys=True)),
        )
