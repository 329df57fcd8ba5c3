"""The user's tools and environment, under TRL's contract, and where each episode's calls run.

A tool is a function with type hints and a docstring. An environment is a class with an instance for each episode:
`reset(**row)` may return text to add to the prompt, `get_reward()` may score the episode, and its other public
methods are tools.
"""

import copy
import functools
import inspect
import os
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from flatlm.common.errors import UserError, first_line
from flatlm.posttrain.chat.argument_types import typed_arguments
from flatlm.posttrain.rl.reward_function import as_score
from flatlm.posttrain.rl.tool_worker import LocalWorker, NoAnswerError, Server, ToolError, Worker, load
from flatlm.posttrain.settings import RolloutConfig

NOT_TOOLS = ("reset", "get_reward")
CALLS_AT_ONCE = 64  # a call that waits for its turn is not yet timed


class Result(NamedTuple):
    name: str
    text: str
    failed: bool = False


def failure(name: str, reason: str) -> Result:
    return Result(name, str({"error": reason}), failed=True)  # as TRL words it


class EnvironmentProxy:
    """An environment as rewards see it: attributes are copied from its process, and methods are called there."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        kind, value = ("missing", None) if name.startswith("__") else self._ask("attribute", name)
        if kind == "missing":
            raise AttributeError(f"the environment has no attribute {name!r}")
        return (lambda *args, **kwargs: self._ask("method", name, args, kwargs)) if kind == "method" else value


class Sandbox:
    """Where one episode at a time runs. It guards against accidents, and is no security boundary.

    Functions run in a worker that is new for each episode. The environment has another, which lasts, since TRL's
    contract is that an environment is built once and reset often.
    """

    def __init__(self, toolbox: "Toolbox") -> None:
        self.toolbox = toolbox
        self.function_worker: Worker | LocalWorker | None = None
        self.environment_worker: Worker | LocalWorker | None = None
        self.seed, self.requests = "", 0

    @property
    def is_lost(self) -> bool:
        """Whether the environment's state is gone, so that nothing can score the episode."""
        return bool(self.environment_worker and self.environment_worker.is_lost)

    @property
    def environment(self) -> Any:
        if isinstance(self.environment_worker, LocalWorker):
            return self.environment_worker.host.environment
        return EnvironmentProxy(functools.partial(self.ask, self.environment_worker))

    def ask(self, worker: Any, request: str, *args: Any) -> Any:
        """Each request of an episode has its own seed, so that a tool's random draws are the same on resume."""
        self.requests += 1
        return worker.ask(f"{self.seed} {self.requests}", request, *args)

    def prepare(self, doing: str, seed: str, request: str, *args: Any) -> Any:
        """Asks for what comes before an episode. Unlike a tool's failure, a failure here is not the model's doing."""
        assert self.environment_worker
        try:
            return self.environment_worker.ask(seed, request, *args)
        except ToolError as error:
            advice = ". If it needs longer, raise rollout.tool_timeout" * self.environment_worker.has_timed_out
            raise UserError(f"rollout.environment failed in {doing} ({error}){advice}") from None

    def build(self) -> None:
        """Builds the environment, unless the last episode left it sound."""
        if (worker := self.environment_worker) and not (worker.is_lost or worker.has_timed_out):
            return
        if worker:
            worker.close()
        self.environment_worker = self.toolbox.new_worker()
        self.prepare("starting", uuid.uuid4().hex, "build")  # instances that pick a port or a name pick different ones

    def reset(self, row: dict[str, Any], seed: tuple[int, ...]) -> str:
        """The last part of `seed` numbers the episodes of one prompt. They share the rest, and so one task."""
        self.seed, self.requests = str(seed), 0
        if not self.toolbox.host.factory:
            return ""
        self.build()
        observation = self.prepare("reset", str(seed[:-1]), "reset", row)
        if not isinstance(observation, str | None):
            raise UserError(f"rollout.environment's reset returned {observation!r:.60}. Return text or None")
        return observation or ""

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name not in self.toolbox.names:
            return failure(name, f"Tool {name} not found.")
        arguments, problems = typed_arguments(name, arguments, self.toolbox.schemas)
        if problems:
            return failure(name, " ".join(problems))
        worker = self.environment_worker
        if name in self.toolbox.host.functions:
            if not self.function_worker or self.function_worker.is_lost:
                self.function_worker = self.toolbox.new_worker()
            worker = self.function_worker
        try:
            return Result(name, self.ask(worker, "call", name, arguments))
        except ToolError as error:
            return failure(name, error.text)

    def start(self, calls: list[dict[str, Any]]) -> Callable[[], list[Result]]:
        """Starts a turn's calls, one after the other. What is returned waits for their results."""
        return self.toolbox.start(lambda: [self.call(call["name"], call["arguments"]) for call in calls])

    def end_functions(self) -> None:
        if self.function_worker:
            self.function_worker.close()
            self.function_worker = None

    def score(self) -> float | None:
        """Calls get_reward. That may run the model's code, so a hang or an exit loses the episode and not the run."""
        assert self.environment_worker
        try:
            return as_score(self.ask(self.environment_worker, "method", "get_reward", (), {}))
        except (ToolError, TypeError, ValueError) as error:
            if not (isinstance(error, NoAnswerError) or self.environment_worker.has_timed_out):
                raise UserError(f"rollout.environment failed in get_reward ({error})") from None
        self.environment_worker.close()
        return None


class Toolbox:
    """Loading it runs the user's code. A checkpoint's is loaded only to resume or evaluate it, if trusted."""

    def __init__(self, config: RolloutConfig) -> None:
        if config.tool_timeout and not hasattr(os, "fork"):
            raise UserError("tools run in forked processes, which this system lacks. Set rollout.tool_timeout=null")
        self.host = load(config.tools, config.environment)
        self.server = Server(config.tools, config.environment, config.tool_timeout) if config.tool_timeout else None
        self.threads = ThreadPoolExecutor(CALLS_AT_ONCE)  # each waits for a worker while the model goes on decoding
        self.sandboxes: list[Sandbox] = []
        self.environment_class: type = type(None)
        if self.host.factory:
            [sandbox] = self.take(1)
            sandbox.build()
            self.environment_class = sandbox.prepare("starting", "", "environment_class")
            if not hasattr(self.environment_class, "reset"):
                raise UserError("rollout.environment needs a method reset(self, **row)")
        members = inspect.getmembers(self.environment_class, inspect.isfunction)
        methods: dict[str, Any] = {name: tool for name, tool in members if name[0] != "_" and name not in NOT_TOOLS}
        self.names = self.host.functions.keys() | methods.keys()
        if len(self.names) < len(config.tools) + len(methods):
            raise UserError("two tools have the same name, in rollout.tools or rollout.environment. Rename one")
        self.schemas = [schema_of(tool) for tool in [*self.host.functions.values(), *methods.values()]]
        self.has_reward = hasattr(self.environment_class, "get_reward")

    def new_worker(self) -> Worker | LocalWorker:
        return Worker(self.server) if self.server else LocalWorker(copy.copy(self.host))

    def take(self, count: int) -> list[Sandbox]:
        # With a weak reference, the toolbox is freed as soon as its run ends, and that ends the processes.
        self.sandboxes += [Sandbox(weakref.proxy(self)) for _ in range(count - len(self.sandboxes))]
        return self.sandboxes[:count]

    def start(self, job: Callable[[], Any]) -> Callable[[], Any]:
        """Returns a function that waits for the job's result."""
        if self.server:
            return self.threads.submit(job).result
        result = job()
        return lambda: result

    def close(self) -> None:
        """Ends the calls that are running, after an error."""
        self.threads.shutdown(wait=False, cancel_futures=True)
        if self.server:
            self.server.close()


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
