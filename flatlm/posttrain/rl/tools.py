"""The user's tools and environment, under TRL's contract, and the threads in which they run.

A tool is a function with type hints and a docstring. An environment is a class with an instance for each episode:
`reset(**row)` may return text to add to the prompt, `get_reward()` may score the episode, and its other public
methods are tools.
"""

import functools
import inspect
import math
import numbers
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from config import RolloutConfig
from flatlm.common import named
from flatlm.common.errors import UserError, first_line
from flatlm.common.seeding import seeded
from flatlm.posttrain.rl.reward_function import accepted, awaited

NOT_TOOLS = ("reset", "get_reward")


class Result(NamedTuple):
    name: str
    text: str
    failed: bool = False


def failure(name: str, reason: str) -> Result:
    return Result(name, str({"error": reason}), failed=True)  # as TRL words it


def run_into(future: futures.Future, function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(awaited(function()))
        except (Exception, SystemExit) as error:  # a tool that runs the model's code may meet exit()
            future.set_exception(error)


class Worker:
    """One thread that runs what it is given in order. Unlike an executor's, one that hangs cannot block the exit."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self.work, daemon=True).start()

    def work(self) -> None:
        while job := self.jobs.get():
            run_into(*job)

    def close(self) -> None:
        self.jobs.put(None)


class Sandbox:
    """Where one episode's calls run: an instance of the environment, if there is one, and a thread.

    The instance is made and used in that one thread, as a SQLite connection in it demands. It is no security boundary.
    """

    def __init__(self, functions: list[Callable[..., Any]], factory: Any, timeout: float | None) -> None:
        self.timeout = timeout
        self.worker = Worker() if timeout else None
        self.is_stuck = False  # a call has timed out, and may still be running
        self.environment = self.outcome("starting", self.submit(factory)) if factory else None
        members = inspect.getmembers(type(self.environment), inspect.isfunction)  # an instance's would run properties
        methods = [getattr(self.environment, name) for name, _ in members if name[0] != "_" and name not in NOT_TOOLS]
        self.tools = {tool.__name__: tool for tool in [*functions, *methods]}
        if len(self.tools) < len(functions) + len(methods):
            raise UserError("two tools have the same name, in rollout.tools or rollout.environment. Rename one")
        if factory and not hasattr(self.environment, "reset"):
            raise UserError("rollout.environment needs a method reset(self, **row)")

    def submit(self, function: Callable[[], Any]) -> futures.Future:
        future: futures.Future = futures.Future()
        if self.worker:
            self.worker.jobs.put((future, function))
        else:
            run_into(future, function)
        return future

    def outcome(self, doing: str, future: futures.Future) -> Any:
        """Of the environment's own work. Unlike a tool's failure, its failure is not the model's doing."""
        if error := future.exception():
            raise UserError(f"rollout.environment failed in {doing} ({first_line(error)})")
        return future.result()

    def reset(self, row: dict[str, Any], seed: tuple[int, ...]) -> str:
        if self.environment is None:
            return ""
        reset = self.environment.reset
        with seeded(str(seed)):  # so that a task drawn at random is the same on resume
            observation = self.outcome("reset", self.submit(lambda: reset(**accepted(reset, row))))
        if not isinstance(observation, str | None):
            raise UserError(f"rollout.environment's reset returned {observation!r:.60}. Return text or None")
        return observation or ""

    def start(self, calls: list[dict[str, Any]]) -> Callable[[], list[Result]]:
        """Starts a turn's calls, one after the other. What is returned waits for their results."""
        began = time.monotonic()
        started = [(call["name"], self.submit(functools.partial(self.call, call))) for call in calls]

        def results() -> list[Result]:
            found = [self.result(name, future, began, turn) for turn, (name, future) in enumerate(started, 1)]
            if self.worker and not all(future.done() and not future.cancelled() for _, future in started):
                self.worker.close()
                self.worker, self.is_stuck = Worker(), True
            return found

        return results

    def call(self, call: dict[str, Any]) -> str:
        if call["name"] not in self.tools:
            raise ValueError(f"Tool {call['name']} not found.")
        return str(awaited(self.tools[call["name"]](**call["arguments"])))

    def result(self, name: str, future: futures.Future, began: float, place: int) -> Result:
        futures.wait([future], max(0, began + place * (self.timeout or 0) - time.monotonic()))
        if not future.done():
            future.cancel()
            return failure(name, f"Timed out after {self.timeout:g} seconds.")
        error = future.exception()
        return failure(name, str(error) or type(error).__name__) if error else Result(name, future.result())

    def start_scoring(self) -> Callable[[], dict[str, float | None]]:
        """Starts the environment's get_reward, if it has one. Its score goes under the name of its class."""
        if not (get_reward := getattr(self.environment, "get_reward", None)):
            return dict
        future = self.submit(get_reward)

        def scores() -> dict[str, float | None]:
            if self.is_stuck and (not futures.wait([future], self.timeout).done or future.exception()):
                return {type(self.environment).__name__: None}  # its state belongs to the thread that was abandoned
            score = self.outcome("get_reward", future)
            if not (score is None or (isinstance(score, numbers.Real | np.bool_) and math.isfinite(score))):
                raise UserError(f"rollout.environment's get_reward returned {score!r:.60}. Return a number or None")
            return {type(self.environment).__name__: None if score is None else float(score)}

        return scores

    def close(self) -> None:
        if self.worker:
            self.worker.close()


class Toolbox:
    """Loading it runs the user's code. A checkpoint's is loaded only to resume or evaluate it, if trusted."""

    def __init__(self, config: RolloutConfig) -> None:
        self.timeout = config.tool_timeout
        self.functions = [named.find(name, "an entry of rollout.tools") for name in config.tools]
        self.factory = named.find(config.environment, "rollout.environment") if config.environment else None
        self.sandboxes: list[Sandbox] = []
        weakref.finalize(self, close_all, self.sandboxes)
        self.schemas = [schema_of(tool) for tool in self.take(1)[0].tools.values()]

    def take(self, count: int) -> list[Sandbox]:
        """As in TRL, an environment is built once and reset often."""
        close_all([sandbox for sandbox in self.sandboxes if sandbox.is_stuck])
        self.sandboxes[:] = [sandbox for sandbox in self.sandboxes if not sandbox.is_stuck]
        while len(self.sandboxes) < count:
            self.sandboxes.append(Sandbox(self.functions, self.factory, self.timeout))
        return self.sandboxes[:count]


def close_all(sandboxes: list[Sandbox]) -> None:
    for sandbox in sandboxes:
        sandbox.close()


def schema_of(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(
            f"the tool {tool.__name__} needs type hints, and a docstring with an `Args:` section ({first_line(error)})"
        ) from None
