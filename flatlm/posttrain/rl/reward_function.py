"""Loads a reward that the config names, and calls it as TRL's GRPOTrainer would."""

import asyncio
import difflib
import dis
import functools
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import tenacity

from config import Reward
from flatlm.common import named
from flatlm.common.console import warn
from flatlm.common.errors import UserError, first_line, suggest
from rewards import SHIPPED


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a reward's client may be bound to it. In a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(result: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(result, event_loop()).result() if inspect.iscoroutine(result) else result


def kwargs_name(function: Callable[..., Any]) -> str | None:
    """What it calls its **kwargs, if it has any."""
    parameters = inspect.signature(function).parameters.values()
    return next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)


def reads_kwargs(function: Callable[..., Any]) -> bool:
    """Nearly every reward takes **kwargs, and most only to ignore other columns. Its bytecode tells which."""
    name, code = kwargs_name(function), getattr(inspect.unwrap(function), "__code__", None)
    if not (name and code):
        return bool(name)
    operands = [step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.Bytecode(code)]
    return any(name in names for names in operands)


def accepted(function: Callable[..., Any], columns: dict[str, Any]) -> dict[str, Any]:
    """The columns that it can take. One named `self` would collide with a method's own first argument."""
    parameters, takes_all = inspect.signature(function).parameters, kwargs_name(function)
    if not inspect.isfunction(function):
        columns = {name: values for name, values in columns.items() if name != "self"}
    return {name: values for name, values in columns.items() if takes_all or name in parameters}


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
            takes_all = kwargs_name(function) and not inspect.isclass(function)
            is_factory = not (takes_all or {"prompts", "completions", "completion_ids"} & parameters.keys())
            self.function = function(**config.args) if is_factory else function
        except Exception as error:
            raise UserError(f"cannot load {self.label} ({first_line(error)}). Check rollout.rewards") from None
        self.args = {} if is_factory else config.args
        for stray in sorted(self.args.keys() - parameters.keys()):
            if not reads_kwargs(function) or difflib.get_close_matches(stray, parameters, cutoff=0.8):
                raise UserError(
                    f"{self.label} has no argument {stray}. {suggest(stray, parameters)} "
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
        if not all(value is None or math.isfinite(value) for value in values):
            raise UserError(f"{self.label} returned NaN or infinity. Return None where it does not apply")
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
            return retrying(lambda: [None if v is None else float(v) for v in awaited(self.function(**given))])
        except Exception as error:
            raise UserError(
                f"{self.label} failed ({first_line(error)}). It was given: {', '.join(given)}. "
                "If such failures pass, set rollout.retries"
            ) from None
