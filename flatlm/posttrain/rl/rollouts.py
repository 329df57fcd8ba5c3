"""Samples groups of completions on one rank, and scores them with reward functions as TRL's GRPOTrainer would."""

import dataclasses
import inspect
import json
import os
import time
from types import SimpleNamespace
from typing import Any

import torch

from config import Config
from flatlm.common import named
from flatlm.common.console import warn
from flatlm.common.errors import UserError, first_line, suggest
from flatlm.dataset.examples import Example, Sequence
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat.messages import Messages
from flatlm.posttrain.chat.parse_reply import parse_reply
from flatlm.posttrain.rl.episodes import Agent, Episode, as_score
from flatlm.posttrain.rl.tool_worker import accepted, awaited
from flatlm.posttrain.settings import Reward
from rewards import SHIPPED, classifier


class RewardFunction:
    """Wraps a reward function. Loading one runs user code, so a checkpoint's is loaded only if it is trusted."""

    def __init__(self, config: Reward, retries: int = 0, device: torch.device | None = None) -> None:
        self.name = config.name or config.function.rpartition(":")[2]
        self.label = f"the reward {config.function}"
        self.weight, self.retries = config.weight, retries
        try:
            function = named.find(config.function, "the function", SHIPPED)
            parameters = inspect.signature(function).parameters
            takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values()) and not inspect.isclass(function)
            is_factory = not (takes_all or {"prompts", "completions", "completion_ids"} & parameters.keys())
            placed = {"device": device} if function is classifier else {}
            self.function = function(**placed | config.args) if is_factory else function
        except Exception as error:
            raise UserError(f"cannot load {self.label} ({first_line(error)}). Check rollout.rewards") from None
        self.args = {} if is_factory else config.args
        if strays := sorted(self.args.keys() - parameters.keys()):  # **kwargs would hide a misspelt argument.
            raise UserError(
                f"{self.label} has no argument {strays[0]}. {suggest(strays[0], parameters)} "
                "Correct its `args` in rollout.rewards, or add that parameter to the function"
            )

    def __call__(self, columns: dict[str, Any]) -> list[float | None]:
        given, count = accepted(self.function, columns) | self.args, len(columns["completions"])
        for attempt in range(self.retries + 1):
            try:
                if len(scores := list(map(as_score, awaited(self.function(**given))))) != count:
                    raise ValueError(f"it returned {len(scores)} values for {count} completions")
                return scores
            except Exception as error:
                problem = f"{self.label} failed ({first_line(error)})"
            if attempt < self.retries:
                warn(f"{problem}: trying again")
                time.sleep(min(60, 2**attempt))
        raise UserError(
            f"{problem}. It was given: {', '.join(given)}. Add any column or `args` that it needs, or change "
            "rollout.rewards. If the failure is temporary, set rollout.retries"
        )


@dataclasses.dataclass
class Group:
    """Holds a prompt's completions as plain JSON data, so that unused groups can go into a checkpoint."""

    prompt: list[int]
    completions: list[list[int]]
    logp: list[list[float | None]]  # under the policy that sampled them; None on a token that was not sampled
    cut_off: list[bool]  # True for a completion that reached a limit without a stop token
    scores: dict[str, list[float | None]]  # by the reward function's name
    rewards: list[float | None]  # their weighted sum; None if no function scored that completion
    records: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each completion as rewards saw it

    @property
    def scored(self) -> dict[int, float]:
        """Return the rewards that are not None, by the index of their completion."""
        return {index: reward for index, reward in enumerate(self.rewards) if reward is not None}

    def sampled_logp(self, index: int) -> list[float]:
        return [logp for logp in self.logp[index] if logp is not None]

    def answer(self, index: int, trained: bool = True) -> list[Sequence]:
        """Return the prompt and one completion, with a loss mask on exactly the tokens that were sampled."""
        mask = [trained and logp is not None for logp in self.logp[index]]
        return [Sequence(self.prompt + self.completions[index], [False] * len(self.prompt) + mask)]


class Rollouts:
    """Samples and scores groups of completions. With tools or an environment, each completion is an episode."""

    def __init__(self, config: Config, sampler: Sampler, chunk_size: int, steps: int | None = None) -> None:
        self.config = settings = config.rollout
        self.sampler = dataclasses.replace(
            sampler, temperature=settings.temperature, top_k=settings.top_k, top_p=settings.top_p, slots=chunk_size
        )
        self.agent = Agent(config, self.sampler) if settings.tools or settings.environment else None
        self.functions = [RewardFunction(reward, settings.retries, sampler.device) for reward in config.reward_settings]
        if len({function.name for function in self.functions}) < len(self.functions):
            raise UserError("two entries of rollout.rewards have the same name. Give each its own `name`")
        tags = set(map(sampler.tokenizer.backend.token_to_id, ["<think>", "</think>", *config.data.new_tokens]))
        self.hidden_ids = sampler.tokenizer.special_ids - (tags if settings.show_tags else set())  # hidden from rewards
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=steps)  # TRL gives this to rewards.
        self.logged: dict[str, tuple[float, int]] = {}  # the (sum, count) of each log_metric in the latest call

    def __call__(self, examples: list[Example], seeds: list[tuple[int, ...]], size: int) -> list[Group]:
        """Sample `size` completions for each prompt. A prompt's seed decides them, not its rank or its neighbours."""
        self.logged = {}
        repeated = [example for example in examples for _ in range(size)]
        rows = [(example.note or {})["row"] for example in repeated]
        numbered = [(*seed, i) for seed in seeds for i in range(size)]
        if self.agent:
            episodes = self.agent.play(rows, numbered)
        else:
            prompts, episodes = [example.ids.tolist() for example in repeated], []
            for i, (ids, logp) in enumerate(self.sampler.complete(prompts, self.config.max_tokens, numbered)):
                completion, cut_off = self.completion(repeated[i], ids), ids[-1] not in self.sampler.tokenizer.stop_ids
                episodes.append(Episode(rows[i]["prompt"], prompts[i], completion, ids, [*logp], cut_off))
        for episode in episodes:
            episode.scores |= dict.fromkeys(function.name for function in self.functions)
        if kept := [index for index, episode in enumerate(episodes) if not episode.is_lost]:
            self.score([episodes[index] for index in kept], [rows[index] for index in kept])
        return [self.group(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def completion(self, example: Example, ids: list[int]) -> str | Messages:
        """Decode a completion for the rewards. Given tools, it is parsed into reasoning, content and calls."""
        row, tokenizer = (example.note or {})["row"], self.sampler.tokenizer
        shown = [i for i in ids if i not in self.hidden_ids]
        if isinstance(row["prompt"], str):
            return self.sampler.text(shown, after=example.ids.tolist(), special=True)
        if row.get("tools"):
            return [parse_reply(tokenizer, self.sampler.text(ids, special=True), row["tools"])[0]]
        # A <think> that the template opened at the end of the prompt is shown as part of the completion.
        _, tag, after = tokenizer.decode(example.ids[-16:], special=True).rpartition("<think>")
        opened = tag + after if tag and not after.strip() and self.config.show_tags else ""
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
        """Return the weighted sum of the scores, or rollout.unscored if there are none. An environment's weighs 1."""
        weights = {function.name: function.weight for function in self.functions}
        terms = [weights.get(name, 1.0) * score for name, score in episode.scores.items() if score is not None]
        return sum(terms) if terms else self.config.unscored

    def group(self, episodes: list[Episode]) -> Group:
        """Join episodes into a group. If an environment gave them different prompts, the rest opens each completion."""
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
