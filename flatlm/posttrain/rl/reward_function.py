"""Loads a reward that the config names, and calls it as TRL's GRPOTrainer would."""

import inspect
import math
from typing import Any

import tenacity

from flatlm.common import named
from flatlm.common.console import warn
from flatlm.common.errors import UserError, first_line, suggest
from flatlm.posttrain.rl.tool_worker import accepted, awaited
from flatlm.posttrain.settings import Reward
from rewards import SHIPPED


def as_score(value: Any) -> float | None:
    """As in TRL, NaN means None: the reward does not apply."""
    if value is None or math.isnan(score := float(value)):
        return None
    if math.isinf(score):
        raise ValueError("it returned infinity. Return a finite number, or None where it does not apply")
    return score


class RewardFunction:
    """Loading one runs the user's code. A checkpoint's is loaded only to resume or evaluate it, if trusted."""

    def __init__(self, config: Reward, retries: int = 0) -> None:
        self.name = config.name or config.function.rpartition(":")[2]
        self.label = f"the reward {config.function}"
        self.weight = config.weight
        self.retries = retries
        if not self.name.isprintable():
            raise UserError(f"{self.name!r} cannot head a column of metrics.csv. Give {self.label} another `name`")
        try:
            function = named.find(config.function, "the function", SHIPPED)
            parameters = inspect.signature(function).parameters
            takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values()) and not inspect.isclass(function)
            is_factory = not (takes_all or {"prompts", "completions", "completion_ids"} & parameters.keys())
            self.function = function(**config.args) if is_factory else function
        except Exception as error:
            raise UserError(f"cannot load {self.label} ({first_line(error)}). Check rollout.rewards") from None
        self.args = {} if is_factory else config.args
        if strays := sorted(self.args.keys() - parameters.keys()):  # **kwargs would swallow a misspelt one
            raise UserError(
                f"{self.label} has no argument {strays[0]}. {suggest(strays[0], parameters)} "
                "Correct its `args` in rollout.rewards, or add that parameter to the function"
            )

    def __call__(self, columns: dict[str, Any]) -> list[float | None]:
        given = accepted(self.function, columns) | self.args
        try:
            inspect.signature(self.function).bind(**given)
        except TypeError as error:
            raise UserError(f"{self.label} is {error}. Add that column or `args`, or change rollout.rewards") from None
        values = self.attempt(given)
        if len(values) != len(columns["completions"]):
            raise UserError(f"{self.label} returned {len(values)} values for {len(columns['completions'])} completions")
        return values

    def attempt(self, given: dict[str, Any]) -> list[float | None]:
        def announce(state: Any) -> None:
            warn(f"{self.label} failed ({first_line(state.outcome.exception())}): trying again")

        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=tenacity.wait_exponential(max=60),
            before_sleep=announce,
            reraise=True,
        )
        try:
            return retrying(lambda: [as_score(value) for value in awaited(self.function(**given))])
        except Exception as error:
            raise UserError(
                f"{self.label} failed ({first_line(error)}). It was given: {', '.join(given)}. "
                "If such failures pass, set rollout.retries"
            ) from None
