"""Runs multi-turn episodes, in which the model calls tools in its chat template's syntax and reads their results.

The interface is TRL's. A tool is a function with type hints and a docstring. An environment is a class, with one
instance for each episode: `reset(**row)` may return text to add to the prompt, `get_reward()` may score the episode,
and the other public methods are tools.

An episode is one sequence of token ids. Sampled tokens are never decoded and encoded again, and the chat is never
rendered again, because many templates rewrite earlier turns. Only the tool results, and the text that the template puts
around them, are appended.
"""

import copy
import dataclasses
import inspect
import math
import os
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from config import Config
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.models.sampling import Reply, Sampler
from flatlm.posttrain.chat import loss_mask, parse_reply
from flatlm.posttrain.chat.messages import Message, Messages, as_messages, with_tools
from flatlm.posttrain.chat.template import ARGUMENTS, CALL_ID, NAME, QUESTION, adapt, calling, render
from flatlm.posttrain.rl.tool_worker import Host, Server, ToolError, ToolWorker
from flatlm.tokenizer import escape, marker_pattern

CALLS_AT_ONCE = 64  # Further calls wait in a queue, and their timeout starts only when they run.
COUNTS = ("turns", "tool_calls", "tool_failures")  # the metrics that are counted in each episode


@dataclasses.dataclass
class Episode:
    """Holds a prompt and its completion, both as token ids and in the form that reward functions see."""

    prompt: str | Messages
    prompt_ids: list[int]
    completion: Any = dataclasses.field(default_factory=list)  # text, or messages
    ids: list[int] = dataclasses.field(default_factory=list)
    logp: list[float | None] = dataclasses.field(default_factory=list)  # None on a token that was not sampled
    cut_off: bool = False  # True if a limit ended it, and not the model
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # see COUNTS
    scores: dict[str, float | None] = dataclasses.field(default_factory=dict)  # by the reward function's name
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # what reward functions gave to log_extra
    environment: Any = None
    is_lost: bool = False  # True if its environment hung or ended its process, so that nothing can score it


def as_score(value: Any) -> float | None:
    """Return a reward as a finite number, or None if it does not apply. As in TRL, NaN means None."""
    if value is None or math.isnan(score := float(value)):
        return None
    if math.isinf(score):
        raise ValueError("it returned infinity. Return a finite number, or None where it does not apply")
    return score


class EnvironmentProxy:
    """An environment as rewards see it: attributes are copied from its process, and methods are called there."""

    def __init__(self, sandbox: "Sandbox") -> None:
        self._ask = lambda *request: sandbox.ask(sandbox.environment, *request)

    def __getattr__(self, name: str) -> Any:
        kind, value = ("missing", None) if name.startswith("__") else self._ask("attribute", name)
        if kind == "missing":
            raise AttributeError(f"the environment has no attribute {name!r}")
        return (lambda *args, **kwargs: self._ask("method", name, args, kwargs)) if kind == "method" else value


class Sandbox:
    """Runs the user's code for one episode at a time. It guards against accidents, and is no security boundary.

    Functions run in a worker that is new for each episode. The environment has another worker, which lasts, since TRL's
    contract is that an environment is built once and reset often.
    """

    def __init__(self, host: Host, server: Server | None) -> None:
        self.new_worker: Callable[[], ToolWorker | Host] = lambda: ToolWorker(server) if server else copy.copy(host)
        self.functions, self.environment = self.new_worker(), self.new_worker()
        self.seed, self.requests = "", 0
        # The seed is random, so that instances that pick a port or a name pick different ones.
        self.environment_class = self.prepare(uuid.uuid4().hex, "build") if host.factory else object

    def ask(self, worker: ToolWorker | Host, request: str, *args: Any) -> Any:
        """Send each request of an episode with its own seed, so that a tool's random draws are the same on resume."""
        self.requests += 1
        return worker.ask(f"{self.seed} {self.requests}", request, *args)

    def prepare(self, seed: str, request: str, *args: Any) -> Any:
        """Build or reset the environment. A failure here is not the model's doing, so it stops the run."""
        try:
            return self.environment.ask(seed, request, *args)
        except ToolError as error:
            advice = ". If it needs longer, raise rollout.tool_timeout" * self.environment.has_timed_out
            raise UserError(f"rollout.environment failed to {request} ({error}){advice}") from None

    def reset(self, row: dict[str, Any], seed: tuple[int, ...]) -> str:
        """Reset the environment. A prompt's episodes differ only in the last part of `seed`, and so get one task."""
        if self.environment.is_lost or self.environment.has_timed_out:
            self.environment.close()
            self.environment = self.new_worker()
            self.prepare(uuid.uuid4().hex, "build")
        if not isinstance(observation := self.prepare(str(seed[:-1]), "reset", row), str | None):
            raise UserError(f"rollout.environment's reset returned {observation!r:.60}. Return text or None")
        return observation or ""

    def score(self) -> float | None:
        """Call get_reward. That may run the model's code, so a hang or an exit loses the episode and not the run."""
        try:
            return as_score(self.ask(self.environment, "method", "get_reward", (), {}))
        except (ToolError, TypeError, ValueError) as error:
            if not (self.environment.is_lost or self.environment.has_timed_out):
                raise UserError(f"rollout.environment failed in get_reward ({error})") from None
        self.environment.close()
        return None


class Agent:
    """Plays episodes. Building one runs the user's code, so a checkpoint's is built only if that code is trusted."""

    def __init__(self, config: Config, sampler: Sampler) -> None:
        from transformers.utils import get_json_schema

        self.config = settings = config.rollout
        self.tokenizer = sampler.tokenizer
        self.window = config.data.row_length  # The trainer reads this many tokens, and predicts one more.
        within_window = dataclasses.replace(sampler.config, max_positions=self.window)
        self.sampler = dataclasses.replace(sampler, config=within_window, slides=False)
        # Some tags are not special tokens, such as Qwen's </tool_response>, with which a result could close itself.
        self.tags = marker_pattern(token for token in self.tokenizer.added if token.startswith(("<", "[")))

        if settings.tool_timeout and not hasattr(os, "fork"):
            raise UserError("tools run in forked processes, which this system lacks. Set rollout.tool_timeout=null")
        names = [settings.environment, *settings.tools]
        self.host = Host(*names)
        self.has_failed: set[str] = set()  # the tools whose first failure has been reported
        self.server = Server(names, settings.tool_timeout) if settings.tool_timeout else None
        self.threads = ThreadPoolExecutor(CALLS_AT_ONCE)  # Each waits for a worker while the model goes on decoding.
        self.sandboxes = [Sandbox(self.host, self.server)]
        self.environment_class = self.sandboxes[0].environment_class
        if settings.environment and not hasattr(self.environment_class, "reset"):
            raise UserError("rollout.environment needs a method reset(self, **row)")
        if not (settings.rewards or hasattr(self.environment_class, "get_reward")):
            raise UserError("the episodes have no reward. Set rollout.rewards, or give the environment a get_reward()")

        members = inspect.getmembers(self.environment_class, inspect.isfunction)
        methods = {name: tool for name, tool in members if name[0] != "_" and name not in ("reset", "get_reward")}
        self.tools = self.host.functions | methods
        if len(self.tools) < len(settings.tools) + len(methods):
            raise UserError("two tools have the same name, in rollout.tools or rollout.environment. Rename one")
        try:
            self.schemas = [get_json_schema(tool) for tool in self.tools.values()]
        except Exception as error:
            raise UserError(f"each tool needs type hints, and a docstring with an `Args:` section: {error}") from None
        if self.schemas and (problem := self.template_problem(config.data.allow_omissions)):
            raise UserError(
                f"the chat template does not {problem}. Set data.chat_template to a template that does, such as "
                "`default`, and teach that format to the model with SFT"
            )

    def template_problem(self, allow_omissions: bool) -> str | None:
        """Name what the chat template would have to do for the model to use tools, if it lacks anything."""
        if not parse_reply.can_parse_calls(self.tokenizer):
            return "write tool calls as JSON or in tags"
        if "probe_result" not in self.tokenizer.decode(self.result_ids([{"name": NAME, "content": "probe_result"}])):
            return "write a tool's result after its call"
        if loss_mask.write_prompt(self.tokenizer, with_tools([QUESTION], self.schemas)).missing and not allow_omissions:
            return "list the tools (data.allow_omissions=true accepts that)"
        return None

    def start(self, job: Callable[[], Any]) -> Callable[[], Any]:
        """Start a job, and return a function that waits for its result. Without workers, that function runs the job."""
        return self.threads.submit(job).result if self.server else job

    def play(self, rows: list[dict[str, Any]], seeds: list[tuple[int, ...]]) -> list[Episode]:
        """Return an episode for each row. An environment's own score is stored under the name of its class."""
        self.sandboxes += [Sandbox(self.host, self.server) for _ in rows[len(self.sandboxes) :]]
        sandboxes = self.sandboxes[: len(rows)]
        episodes = list(map(self.begin, rows, sandboxes, seeds))

        def respond(number: int, ids: list[int], logp: list[float]) -> Reply | None:
            if not (reply := self.take_turn(episodes[number], sandboxes[number], ids, logp)):
                sandboxes[number].functions.close()  # Closing it now keeps the number of processes low.
            return reply

        try:
            self.sampler.episodes([episode.prompt_ids for episode in episodes], self.config.max_tokens, seeds, respond)
            if hasattr(self.environment_class, "get_reward"):
                for episode, score in zip(episodes, [self.start(sandbox.score) for sandbox in sandboxes], strict=True):
                    episode.scores[self.environment_class.__name__] = score()
        except BaseException:  # End the calls that are still running.
            self.threads.shutdown(wait=False, cancel_futures=True)
            if self.server:
                self.server.close()
            raise
        for episode, sandbox in zip(episodes, sandboxes, strict=True):
            sandbox.functions.close()
            episode.is_lost = sandbox.environment.is_lost
        if lost := sum(episode.is_lost for episode in episodes):
            warn(
                f"{lost} of {len(episodes)} episodes have no reward, because rollout.environment hung or ended its "
                "process. Raise rollout.tool_timeout, or give such episodes a low reward with rollout.unscored"
            )
        return episodes

    def begin(self, row: dict[str, Any], sandbox: Sandbox, seed: tuple[int, ...]) -> Episode:
        prompt, environment = as_messages(row["prompt"], "user"), None
        sandbox.seed, sandbox.requests = str(seed), 0
        if self.config.environment:
            prompt[-1]["content"] += sandbox.reset(row, seed)
            worker = sandbox.environment
            environment = worker.environment if isinstance(worker, Host) else EnvironmentProxy(sandbox)
        ids = loss_mask.encode_prompt(self.tokenizer, with_tools(prompt, self.schemas))
        if len(ids) > self.window:
            raise UserError(
                f"a prompt has {len(ids):,} tokens, including its tools and any text from the environment, and does "
                f"not fit in a sequence. Set data.seq_len={len(ids) + self.config.max_tokens}"
            )
        return Episode(prompt, ids, counts=dict.fromkeys(COUNTS, 0), environment=environment)

    def take_turn(self, episode: Episode, sandbox: Sandbox, ids: list[int], logp: list[float]) -> Reply | None:
        """Record a sampled turn, and start its calls. Return a function that waits for them, or None at the end."""
        episode.ids += ids
        episode.logp += logp
        episode.counts["turns"] += 1
        episode.cut_off = ids[-1] not in self.tokenizer.stop_ids
        text = self.sampler.text(ids, special=True)
        stop = "" if episode.cut_off else self.tokenizer.decode(ids[-1:], special=True)
        message, malformed = parse_reply.parse_reply(self.tokenizer, text, self.schemas, stop)
        episode.completion.append(message)
        calls = [call["function"] for call in message.get("tool_calls", [])] + [None] * malformed
        if episode.cut_off or not (self.schemas and calls):
            return None
        if episode.counts["turns"] == self.config.max_turns:
            episode.cut_off = True
            return None
        results = self.start(lambda: [self.result_of(call, episode, sandbox) for call in calls])
        return lambda: self.append(episode, results())

    def result_of(self, call: parse_reply.Call | None, episode: Episode, sandbox: Sandbox) -> Message:
        """Run a call, and return its result or its error as a tool's message. A malformed call is passed as None."""
        name = call["name"] if call else "unknown"
        episode.counts["tool_calls"] += 1
        if sandbox.functions.is_lost:
            sandbox.functions = sandbox.new_worker()
        try:
            if not call or name not in self.tools:
                raise ToolError(f"Tool {name} not found." if call else "The tool call could not be parsed.")
            arguments, problems = parse_reply.typed_arguments(call, self.schemas)
            if problems:
                raise ToolError(" ".join(problems))
            worker = sandbox.functions if name in self.host.functions else sandbox.environment
            content = sandbox.ask(worker, "call", name, arguments)
        except ToolError as error:
            episode.counts["tool_failures"] += 1
            if name in self.tools and name not in self.has_failed:
                self.has_failed.add(name)
                warn(
                    f"the tool {name} failed, and the model was told {error.text:.200}. Later failures are only counted"
                )
            content = str({"error": error.text})  # This is TRL's wording.
        return {"role": "tool", "name": name, "content": content}

    def append(self, episode: Episode, results: Messages) -> list[int] | None:
        """Add the results to the episode, and return their ids. If they leave no room to answer, end the episode."""
        room = min(self.config.max_tokens, self.window + 1 - len(episode.prompt_ids)) - len(episode.ids)
        # Tokenizing takes hundreds of bytes a character, so what cannot possibly fit is not tokenized.
        may_fit = sum(len(result["content"]) for result in results) <= room * self.tokenizer.token_bytes.max()
        if not may_fit or len(ids := self.result_ids(results)) >= room:
            episode.cut_off = True
            return None
        episode.completion += results
        episode.ids += ids
        episode.logp += [None] * len(ids)
        return ids

    def result_ids(self, results: Messages) -> list[int]:
        """Encode what the template writes from the stop token of a turn with calls up to the start of the next turn."""
        answers = []
        for result in results:
            texts = {key: escape(text.encode(errors="replace").decode(), self.tags) for key, text in result.items()}
            answers.append({"role": "tool", "name": texts["name"], "tool_call_id": CALL_ID} | texts)
        call = calling(ARGUMENTS, answers[0]["name"])  # Some templates head a result with the name of its call.
        rendered = render(self.tokenizer, adapt(self.tokenizer, [QUESTION, call, *answers]), prompt=True)
        after_call = rendered.partition(next(iter(ARGUMENTS)))[2]
        stops = marker_pattern(self.tokenizer.decode([i], special=True) for i in self.tokenizer.stop_ids)
        if not (stop := stops.search(after_call)):
            raise UserError("the chat template ends a tool call without a stop token. Try data.chat_template=default")
        return loss_mask.Parts(self.tokenizer).continuation(stop[0], after_call[stop.end() :])
