"""Reads what a model wrote back into a message: its reasoning, content and tool calls.

Transformers' `parse_response` does that for a tokenizer that comes with a `response_template`. Most come with none,
so for those the chat template is rendered on a few probe messages, to see how it spells each part.
"""

import contextlib
import functools
import json
import os
import re
from typing import Any, NamedTuple

from flatlm.common.errors import UserError
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.messages import Message, function_of
from flatlm.posttrain.chat.template_probe import ARGUMENTS, NAME, QUESTION, REPLY, calling
from flatlm.tokenizer import Tokenizer

THOUGHT = "probe_thought"
TEXT_ARGUMENTS = {"probe_a": "probe_b", "probe_c": "probe_d"}
CUE = 9  # characters before a tool's name that are the same for the first call and for later ones
TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")

Tools = list[dict[str, Any]]  # JSON schemas


class Spelling(NamedTuple):
    """What the template writes around each part of a turn. Empty where it does not write that part."""

    before_answer: str  # when there is no reasoning
    after_answer: str
    before_reasoning: str
    after_reasoning: str
    before_name: str
    before_arguments: str
    argument: str  # if they are not JSON but tags, as in Qwen3.5 and GLM: a regex for one's name and value


def between(tokenizer: Tokenizer, message: Message, *probes: str) -> list[str]:
    """The turn's text before the first of the probes, between each and the next, and after the last."""
    with contextlib.suppress(UserError):
        [turn] = loss_mask.write_turns(tokenizer, [QUESTION], [message], keep_empty=True)
        if found := re.match("".join(f"(.*?){re.escape(probe)}" for probe in probes) + "(.*)", turn.answer, re.DOTALL):
            return list(found.groups())
    return [""] * (len(probes) + 1)


def common_suffix(a: str, b: str) -> str:
    return os.path.commonprefix([a[::-1], b[::-1]])[::-1]


@functools.lru_cache(maxsize=8)
def find_spelling(tokenizer: Tokenizer, template: str | None) -> Spelling:
    """`template` is the tokenizer's. It is an argument because that can change."""
    around_answer = between(tokenizer, REPLY, REPLY["content"])
    thinking = REPLY | {"reasoning_content": THOUGHT}
    *around_thought, _ = between(tokenizer, thinking, THOUGHT, REPLY["content"])
    before_name, before_arguments, _ = between(tokenizer, calling(ARGUMENTS), NAME, json.dumps(ARGUMENTS))
    argument = ""
    if not before_arguments:
        probes = [word for pair in TEXT_ARGUMENTS.items() for word in pair]
        head, to_key, to_value, to_next_key, _, tail = between(tokenizer, calling(TEXT_ARGUMENTS), NAME, *probes)
        opening, closing = common_suffix(to_key, to_next_key), os.path.commonprefix([to_next_key, tail])
        if "<" in opening and "<" in closing:
            before_name = head
            argument = rf"{re.escape(opening)}([\w.-]+){re.escape(to_value)}(.*?)(?={re.escape(closing[:-1])})"
    return Spelling._make([*around_answer, *around_thought, before_name, before_arguments, argument])


def typed(name: str, arguments: dict[str, str], tools: Tools) -> dict[str, Any]:
    """Between tags, 7 and "7" look the same. The tool's schema tells them apart."""
    schema = next((function for function in map(function_of, tools) if function.get("name") == name), {})
    parameters = (schema.get("parameters") or {}).get("properties") or {}
    values: dict[str, Any] = dict(arguments)
    for key, text in arguments.items():
        if parameters.get(key, {}).get("type", "string") != "string":
            with contextlib.suppress(ValueError, RecursionError):
                values[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return values


def find_calls(text: str, spelling: Spelling, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
    """The text before the first call, and the calls. One whose JSON is not valid stays text."""
    if not spelling.before_name:
        return text, []
    cue = spelling.before_name[-CUE:]
    calls: list[dict[str, Any]] = []
    content = text
    for found in re.finditer(re.escape(cue) + r"([\w.-]+)" + re.escape(spelling.before_arguments), text):
        arguments = None
        if spelling.argument:
            own_text = text[found.end() :].partition(cue)[0]
            arguments = typed(found[1], dict(re.findall(spelling.argument, own_text, re.DOTALL)), tools)
        else:
            with contextlib.suppress(ValueError, RecursionError):
                arguments, _ = json.JSONDecoder().raw_decode(text, found.end())
        if isinstance(arguments, dict):
            if not calls:
                before = text[: found.start(1)]
                content = before.removesuffix(common_suffix(before, spelling.before_name))
            calls.append({"type": "function", "function": {"name": found[1], "arguments": arguments}})
    return content, calls


def find_reasoning(text: str, spelling: Spelling) -> tuple[str, str]:
    """The reasoning, and the text after it."""
    opening = spelling.before_reasoning.strip()
    closing = spelling.after_reasoning.strip()
    if not (closing and text.lstrip().startswith(opening)):
        return "", text
    marker = "".join(closing.partition(">")[:2])  # the rest is the answer's heading, which a call does not have
    reasoning, closed, rest = text.lstrip().removeprefix(opening).partition(marker)
    return (reasoning.strip(), rest.removeprefix(closing.removeprefix(marker))) if closed else ("", text)


def read_by_transformers(tokenizer: Tokenizer, text: str, tools: Tools, stop: str) -> Message:
    from transformers.utils.chat_parsing import parse_response

    prefix = loss_mask.write_prompt(tokenizer, [QUESTION]).prompt  # which may open the reasoning
    try:
        message = parse_response(text + stop, tokenizer.settings["response_template"], prefix=prefix, tools=tools)
    except (ValueError, TypeError, RecursionError):
        message = {"content": text}
    functions = [function_of(call) for call in message.pop("tool_calls", None) or [] if isinstance(call, dict)]
    calls = [
        {"type": "function", "function": function}
        for function in functions
        if isinstance(function.get("name"), str) and isinstance(function.get("arguments"), dict)
    ]
    message |= {"role": "assistant", "content": (message.get("content") or "").removesuffix(stop).strip()}
    return message | {"tool_calls": calls} if calls else message


def read_reply(tokenizer: Tokenizer, text: str, tools: Tools | None = None, stop: str = "") -> Message:
    """`text` is decoded with its special tokens, and without the token that ended it, which is `stop`."""
    spelling = find_spelling(tokenizer, tokenizer.chat_template)
    if tokenizer.settings.get("response_template"):
        return read_by_transformers(tokenizer, text, tools or [], stop or spelling.after_answer.strip())
    message: Message = {"role": "assistant"}
    reasoning, rest = find_reasoning(text, spelling)  # first, since a call that is only thought about is not made
    content, calls = find_calls(rest, spelling, tools or [])
    if reasoning:
        message["reasoning_content"] = reasoning
    message["content"] = content.strip().removeprefix(spelling.before_answer.strip()).strip()
    return message | {"tool_calls": calls} if calls else message


def can_read_calls(tokenizer: Tokenizer) -> bool:
    return bool(
        tokenizer.settings.get("response_template") or find_spelling(tokenizer, tokenizer.chat_template).before_name
    )


def calls_begun(tokenizer: Tokenizer, text: str) -> int:
    """Whether or not they can be read. Each has the tag that the template writes last before a tool's name."""
    spelling = find_spelling(tokenizer, tokenizer.chat_template)
    _, rest = find_reasoning(text, spelling)
    if tags := [tag for tag in TAG.findall(spelling.before_name) if tag not in spelling.before_answer]:
        return rest.count(tags[-1])
    return bool(spelling.before_name) and rest.startswith(spelling.before_name)  # Llama 3's is bare JSON
