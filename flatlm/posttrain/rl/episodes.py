"""Episodes of several turns: the model calls tools in its chat template's syntax, and reads their results.

An episode is one sequence of ids. What was sampled is never decoded and encoded again, and the chat is never rendered
again, since many templates rewrite earlier turns. Only the template's own text around the results is appended.
"""

import dataclasses
import functools
from typing import Any

from config import Config
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.models.sampling import Reply, Sampler
from flatlm.posttrain.chat import loss_mask, parse_reply
from flatlm.posttrain.chat.messages import Messages, as_messages, with_tools
from flatlm.posttrain.chat.template import render
from flatlm.posttrain.chat.template_probe import ARGUMENTS, NAME, QUESTION, adapt, calling
from flatlm.posttrain.rl.tools import Result, Sandbox, Toolbox, failure
from flatlm.tokenizer import Tokenizer, escape, marker_pattern

MALFORMED = failure("unknown", "The tool call could not be parsed.")


@dataclasses.dataclass
class Episode:
    """A prompt and what followed it, both as rewards see them and as ids."""

    prompt: str | Messages
    prompt_ids: list[int]
    completion: Any = dataclasses.field(default_factory=list)  # text, or messages
    ids: list[int] = dataclasses.field(default_factory=list)
    logp: list[float | None] = dataclasses.field(default_factory=list)  # None on a token that was not sampled
    cut_off: bool = False  # it was ended by a limit, and not by the model
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # of turns, tool calls and their failures
    scores: dict[str, float | None] = dataclasses.field(default_factory=dict)  # by reward function
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # from their log_extra
    environment: Any = None
    is_lost: bool = False  # its environment hung or ended its process, so nothing can score it


@functools.lru_cache(maxsize=8)
def added_tags(tokenizer: Tokenizer) -> Any:
    """Also those that are not special, such as Qwen's </tool_response>, with which a result could close itself."""
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    return marker_pattern(token for token in added if token.startswith(("<", "[")))


def result_ids(tokenizer: Tokenizer, results: list[Result]) -> list[int]:
    """What the template writes from the stop token of a turn with calls up to the start of the next turn."""

    def as_text(text: str) -> str:
        return escape(text.encode(errors="replace").decode(), added_tags(tokenizer))

    turn = calling(ARGUMENTS)
    [call] = turn["tool_calls"]
    call["function"]["name"] = as_text(results[0].name)  # some templates head a result with the name in the call
    messages = [
        {"role": "tool", "name": as_text(result.name), "tool_call_id": call["id"], "content": as_text(result.text)}
        for result in results
    ]
    text = render(tokenizer, adapt(tokenizer, [QUESTION, turn, *messages]), prompt=True)
    after_call = text.partition(next(iter(ARGUMENTS)))[2]
    stops = marker_pattern(tokenizer.decode([i], special=True) for i in tokenizer.stop_ids)
    if not (stop := stops.search(after_call)):
        raise UserError("the chat template ends a tool call without a stop token. Try data.chat_template=default")
    return loss_mask.continuation(tokenizer, stop[0], after_call[stop.end() :])


def check_template(tokenizer: Tokenizer, schemas: parse_reply.Tools, allow_omissions: bool) -> None:
    advice = "Set data.chat_template to one that does, such as `default`, and teach it to the model with SFT"
    if not parse_reply.can_parse_calls(tokenizer):
        raise UserError(f"the chat template writes no tool call as JSON or in tags, so none can be run. {advice}")
    if "probe_result" not in tokenizer.decode(result_ids(tokenizer, [Result(NAME, "probe_result")])):
        raise UserError(f"the chat template does not write a tool's result after its call. {advice}")
    if loss_mask.write_prompt(tokenizer, with_tools([QUESTION], schemas)).missing and not allow_omissions:
        raise UserError(f"the chat template does not list the tools. {advice}; or set data.allow_omissions=true")


class Agent:
    """Plays episodes with rollout.tools and rollout.environment."""

    def __init__(self, config: Config, sampler: Sampler) -> None:
        self.config = config.rollout
        self.tokenizer = sampler.tokenizer
        self.window = config.data.row_length  # what the trainer reads of a sequence: all but its last token
        within_window = dataclasses.replace(sampler.config, max_positions=self.window)
        self.sampler = dataclasses.replace(sampler, config=within_window, slides=False)
        self.toolbox = Toolbox(config.rollout)
        self.has_failed: set[str] = set()  # the tools whose first failure has been shown
        if not (self.config.rewards or self.toolbox.has_reward):
            raise UserError("nothing scores an episode. Set rollout.rewards, or give the environment a get_reward()")
        if self.toolbox.schemas:
            check_template(self.tokenizer, self.toolbox.schemas, config.data.allow_omissions)

    def play(self, rows: list[dict[str, Any]], seeds: list[tuple[int, ...]]) -> list[Episode]:
        """Returns an episode for each row, with its environment's score."""
        sandboxes = self.toolbox.take(len(rows))
        episodes = [self.begin(row, box, seed) for row, box, seed in zip(rows, sandboxes, seeds, strict=True)]

        def respond(number: int, ids: list[int], logp: list[float]) -> Reply | None:
            if not (reply := self.take_turn(episodes[number], sandboxes[number], ids, logp)):
                sandboxes[number].end_functions()  # now, so that there are few processes at a time
            return reply

        try:
            self.sampler.episodes([episode.prompt_ids for episode in episodes], self.config.max_tokens, seeds, respond)
            self.finish(episodes, sandboxes)
        except BaseException:
            self.toolbox.close()
            raise
        return episodes

    def finish(self, episodes: list[Episode], sandboxes: list[Sandbox]) -> None:
        """An environment's score goes under the name of its class."""
        scores = [self.toolbox.start(sandbox.score) for sandbox in sandboxes if self.toolbox.has_reward]
        for episode, score in zip(episodes, scores, strict=False):
            episode.scores[self.toolbox.environment_class.__name__] = score()
        for episode, sandbox in zip(episodes, sandboxes, strict=True):
            sandbox.end_functions()
            episode.is_lost = sandbox.is_lost
        if lost := sum(episode.is_lost for episode in episodes):
            warn(
                f"{lost} of {len(episodes)} episodes have no reward, since rollout.environment hung or ended its "
                "process. If it needs longer, raise rollout.tool_timeout. To punish such episodes, set rollout.unscored"
            )

    def begin(self, row: dict[str, Any], sandbox: Sandbox, seed: tuple[int, ...]) -> Episode:
        *earlier, last = as_messages(row["prompt"], "user")
        prompt = [*earlier, last | {"content": last["content"] + sandbox.reset(row, seed)}]
        ids = loss_mask.encode_prompt(self.tokenizer, with_tools(prompt, self.toolbox.schemas))
        if len(ids) > self.window:
            raise UserError(
                f"with its tools, and any text from the environment, a prompt has {len(ids):,} tokens. "
                f"Set data.seq_len={len(ids) + self.config.max_tokens}"
            )
        counts = {"turns": 0, "tool_calls": 0, "tool_failures": 0}
        return Episode(prompt, ids, counts=counts, environment=sandbox.environment)

    def take_turn(self, episode: Episode, sandbox: Sandbox, ids: list[int], logp: list[float]) -> Reply | None:
        """Records what was sampled, and starts its calls. Returns what waits for them, if the episode goes on."""
        episode.ids += ids
        episode.logp += logp
        episode.counts["turns"] += 1
        episode.cut_off = ids[-1] not in self.tokenizer.stop_ids
        text = self.sampler.text(ids, special=True)
        stop = "" if episode.cut_off else self.tokenizer.decode(ids[-1:], special=True)
        message, malformed = parse_reply.parse_reply(self.tokenizer, text, self.toolbox.schemas, stop)
        episode.completion.append(message)
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if episode.cut_off or not (self.toolbox.schemas and (calls or malformed)):
            return None
        if episode.counts["turns"] == self.config.max_turns:
            episode.cut_off = True
            return None
        results = sandbox.start(calls)
        return lambda: self.append(episode, results() + [MALFORMED] * malformed)

    def append(self, episode: Episode, results: list[Result]) -> list[int] | None:
        """Results that would leave the model no room to answer are taken back, and the episode ends."""
        episode.counts["tool_calls"] += len(results)
        episode.counts["tool_failures"] += sum(result.failed for result in results)
        for name, text, failed in results:
            if failed and name in self.toolbox.names - self.has_failed:
                self.has_failed.add(name)
                warn(f"the tool {name} failed, and the model was told {text:.200}. Later failures are only counted")
        ids = result_ids(self.tokenizer, results)
        room = min(self.config.max_tokens, self.window + 1 - len(episode.prompt_ids)) - len(episode.ids)
        if len(ids) >= room:
            episode.cut_off = True
            return None
        episode.completion += [{"role": "tool", "name": result.name, "content": result.text} for result in results]
        episode.ids += ids
        episode.logp += [None] * len(ids)
        return ids
