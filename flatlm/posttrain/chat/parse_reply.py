"""Parses what a model wrote back into a message: its reasoning, content and tool calls.

The chat template is rendered on a few probe messages, to find the markers that it writes around each part. A call is
what stands between its markers, and is parsed as JSON or as tags. A template with any other format of call needs the
tokenizer's `response_template`, which Transformers parses. That is not the first choice, since it looks for markers
inside the strings of a call, too.
"""

import contextlib
import functools
import json
import os
import re
from typing import Any, NamedTuple

from flatlm.common.errors import UserError
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.argument_types import Tools, typed_arguments
from flatlm.posttrain.chat.messages import Message, function_of
from flatlm.posttrain.chat.template_probe import CALL_ID, NAME, QUESTION, REPLY, calling
from flatlm.tokenizer import Tokenizer

THOUGHT = "probe_thought"
ARGUMENTS = {"probe_a": "probe_b", "probe_c": 271828}  # a template may write a number otherwise than a string
TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")
WORD = r"[\w.-]+"  # the name of a tool or of an argument
# Two models write a call otherwise than their templates do. Llama 3 may put a tag first, and gpt-oss the channel.
PYTHON_TAG = "<|python_tag|>"
CHANNEL_FIRST = re.compile(rf"<\|channel\|>commentary( to={WORD}) ?(?:<\|constrain\|>)?(?:json)?<\|message\|>")

Pieces = list[str]  # a template's own text as tags, words and signs, without the white space between them


class CallFormat(NamedTuple):
    """How a template writes a tool call. All but `keys` and `is_bare` are regular expressions."""

    lead: str  # what stands once before all of a turn's calls
    marker: str  # where this is found a call has begun, whether or not it can be parsed
    opening: str  # up to the JSON or the first argument. Its group is the tool's name, unless the JSON holds that
    closing: str
    keys: tuple[str, ...] = ()  # of the name and the arguments, if a call is one JSON object
    argument: str = ""  # one argument's name and value, if arguments are written in tags
    is_bare: bool = False  # nothing marks the JSON, as under Llama 3's template, so a call must be the whole reply


class ReplyFormat(NamedTuple):
    before_reasoning: Pieces  # empty if the prompt opens the reasoning
    after_reasoning: Pieces  # empty if the template writes no reasoning
    before_answer: Pieces
    after_answer: str
    call: CallFormat | None


def pattern(pieces: Pieces) -> str:
    """Returns a regular expression for the pieces, with any white space between them."""
    return r"\s*".join(WORD if piece in (NAME, CALL_ID) else re.escape(piece) for piece in pieces)


def common_prefix(a: Pieces, b: Pieces) -> Pieces:
    return list(os.path.commonprefix([a, b]))


def common_suffix(a: Pieces, b: Pieces) -> Pieces:
    return common_prefix(a[::-1], b[::-1])[::-1]


def without_suffix(pieces: Pieces, suffix: Pieces) -> Pieces:
    return pieces[: len(pieces) - len(suffix)]


def written(tokenizer: Tokenizer, message: Message) -> str:
    """Returns the text of an assistant's turn, or nothing if the template cannot write it."""
    with contextlib.suppress(UserError):
        return loss_mask.write_turns(tokenizer, [QUESTION], [message], keep_empty=True)[0].answer
    return ""


def split_calls(text: str) -> tuple[list[str], list[str]]:
    """Splits a turn into the text around the probe calls, and the calls from their name or brace to the last value."""
    value = rf"{ARGUMENTS['probe_c']}(?:\s*\}})*"
    as_object = rf'\{{\s*"\w+":\s*"{NAME}",\s*"\w+":\s*\{{.*?{value}'
    after_name = rf"{NAME}(?:(?!{NAME}).)*?{value}"
    parts = re.split(f"({as_object if re.search(as_object, text, re.DOTALL) else after_name})", text, flags=re.DOTALL)
    return parts[::2], parts[1::2]


def tagged_argument(call: str, after: Pieces) -> tuple[Pieces, str, Pieces] | None:
    """For arguments in tags, returns what follows the name, a pattern for one argument, and what follows the last."""
    probes = [str(word) for pair in ARGUMENTS.items() for word in pair]
    _, to_key, to_text, to_next_key, to_number, _ = re.split("|".join([NAME, *probes]), call)
    first, later = PIECE.findall(to_key), PIECE.findall(to_next_key)
    opening, closing = common_suffix(first, later), common_prefix(later, after)
    if not all("<" in "".join(pieces) for pieces in (opening, closing)):
        return None
    to_value = "|".join(pattern(PIECE.findall(text)) for text in (to_text, to_number))
    # A value keeps its white space, apart from the line break that the template puts on either side of it.
    space = r"\n?" if to_text.endswith("\n") else ""
    follows = f"{pattern(opening)}|{pattern(after[len(closing) :][:1])}"  # any other closing tag is part of the value
    value = rf"{space}(.*?){space}{pattern(closing)}(?=\s*(?:{follows}))"
    argument = rf"\s*{pattern(opening)}\s*({WORD})\s*(?:{to_value}){value}"
    return without_suffix(first, opening), argument, after[len(closing) :]


def find_call_format(tokenizer: Tokenizer, reasoning: str, answer: str) -> CallFormat | None:
    """`reasoning` is a pattern for an empty block of reasoning, and `answer` is a turn with no call."""
    one = calling(ARGUMENTS)
    text = written(tokenizer, one | {"tool_calls": one["tool_calls"] * 2}) or written(tokenizer, one)
    around, calls = split_calls(re.sub(f"^{reasoning}", "", text))
    if not calls:
        return None
    head, *between, tail = map(PIECE.findall, around)
    if between == [[","]]:  # the calls are a JSON list
        head, between, tail = head[:-1], [], tail[1:]
    if between:  # what both calls have on either side belongs to each call, and the rest to the turn
        closing = common_prefix(between[0], tail)
        opening = common_suffix(head, between[0][len(closing) :]) or head
    else:
        opening, closing = head, tail[:-1] if tail and TAG.fullmatch(tail[-1]) else tail  # without the stop token
    keys, argument, after_name = (), "", []
    if calls[0].startswith("{"):
        keys = tuple(re.findall(r'"(\w+)":', calls[0])[:2])
    elif found := re.fullmatch(rf'{NAME}(.*)\{{\s*"probe_a":\s*"probe_b",.*', calls[0], re.DOTALL):
        after_name = PIECE.findall(found[1])
    elif all(key in calls[0] for key in ARGUMENTS) and (tagged := tagged_argument(calls[0], closing)):
        after_name, argument, closing = tagged
    else:
        return None
    # The first tag that an ordinary answer lacks marks a call. Without one, the whole heading does.
    heading = opening if keys else [*opening, NAME, *after_name]
    own_tags = [index for index, piece in enumerate(heading) if TAG.fullmatch(piece) and piece not in answer]
    marker = pattern(heading[: own_tags[0] + 1] if own_tags else heading)
    is_bare = bool(keys) and not opening
    if not (own_tags or is_bare or "<" in marker):  # plain words, such as `Action:`, mark a call at a line's start
        marker = f"(?m:^){marker}"
    name = "" if keys else rf"\s*({WORD})\s*{pattern(after_name)}"
    lead = pattern(without_suffix(head, opening))
    return CallFormat(lead, marker, pattern(opening) + name, pattern(closing), keys, argument, is_bare)


@functools.lru_cache(maxsize=8)
def find_format(tokenizer: Tokenizer, template: str | None) -> ReplyFormat:
    """`template` is the tokenizer's. It is an argument because that can change."""
    answer = written(tokenizer, REPLY)
    before, found, after = written(tokenizer, REPLY | {"reasoning_content": THOUGHT}).partition(THOUGHT)
    before_reasoning = PIECE.findall(before) if found else []
    after_reasoning = PIECE.findall(after.partition(REPLY["content"])[0])
    if after_reasoning and TAG.fullmatch(after_reasoning[0]):  # an answer's heading may follow, which a call lacks
        heading = common_suffix(after_reasoning[1:], PIECE.findall(answer.partition(REPLY["content"])[0]))
        after_reasoning = without_suffix(after_reasoning, heading)
    empty_reasoning = r"\s*" + pattern(before_reasoning + after_reasoning)
    before, _, after = re.sub(f"^{empty_reasoning}", "", answer).partition(REPLY["content"])
    call = find_call_format(tokenizer, empty_reasoning, answer)
    return ReplyFormat(before_reasoning, after_reasoning, PIECE.findall(before), after.strip(), call)


def expect(expression: str, text: str, position: int) -> re.Match[str]:
    if not (found := re.compile(expression, re.DOTALL).match(text, position)):
        raise ValueError("the text does not go on as a call does")
    return found


def as_call(name: Any, arguments: Any, tools: Tools, from_tags: bool = False) -> dict[str, Any]:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps(arguments, allow_nan=False)  # Python's parser accepts NaN and Infinity, which are not JSON
    arguments, _ = typed_arguments(name, arguments, tools, from_tags)
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def parse_call(text: str, start: int, form: CallFormat, tools: Tools) -> tuple[list[dict[str, Any]], int]:
    """Returns the call or JSON list of calls at `start`, and where it ends. Raises ValueError if it is malformed."""
    opening = expect(form.opening, text, start)
    end = opening.end()
    if form.argument:
        arguments = {}
        while found := re.compile(form.argument, re.DOTALL).match(text, end):
            arguments[found[1]], end = found[2], found.end()
        calls = [as_call(opening[1], arguments, tools, from_tags=True)]
    else:
        value, end = json.JSONDecoder().raw_decode(text, expect(r"\s*", text, end).end())
        if form.keys:
            objects = value if isinstance(value, list) and value else [value]
            fields = [[item.get(key) if isinstance(item, dict) else None for key in form.keys] for item in objects]
            calls = [as_call(name, arguments, tools) for name, arguments in fields]
        else:
            calls = [as_call(opening[1], value, tools)]
    closing = rf"\s*{form.closing}" if form.closing else ""
    return calls, expect(closing + (r"\s*\Z" if form.is_bare else ""), text, end).end()


def find_bare_call(text: str, form: CallFormat, tools: Tools) -> tuple[str, list[dict[str, Any]], int]:
    """An answer may be JSON too, so only what begins with both of a call's keys can be a malformed call."""
    call = text.lstrip().removeprefix(PYTHON_TAG)
    try:
        return "", parse_call(call, 0, form, tools)[0], 0
    except (ValueError, RecursionError):
        return text, [], int(call.lstrip().startswith("{") and all(f'"{key}"' in call for key in form.keys))


def find_calls(text: str, form: CallFormat, thought: str, tools: Tools) -> tuple[str, list[dict[str, Any]], int]:
    """Returns the text before the first call, the calls, and the number that are malformed.

    The text is read once from left to right, so a marker inside a call, or inside a `thought`, is not a marker.
    """
    calls: list[dict[str, Any]] = []
    content, malformed, position = text, 0, 0
    while found := re.compile(f"{thought}|(?P<call>{form.marker})", re.DOTALL).search(text, position):
        position = found.end()
        if found["call"] is None:
            continue
        try:
            parsed, position = parse_call(text, found.start(), form, tools)
        except (ValueError, RecursionError):
            malformed += 1
            closed = form.closing and re.compile(form.closing).search(text, position)
            position = closed.end() if closed else len(text)
            continue
        if not calls:
            content = re.sub(rf"{form.lead}\Z", "", text[: found.start()].rstrip())
        calls += parsed
    return content, calls, malformed


def parse_with_transformers(tokenizer: Tokenizer, text: str, tools: Tools, stop: str) -> tuple[Message, int]:
    from transformers.utils.chat_parsing import parse_response

    prefix = loss_mask.write_prompt(tokenizer, [QUESTION]).prompt  # which may open the reasoning
    try:
        message = parse_response(text + stop, tokenizer.settings["response_template"], prefix=prefix, tools=tools)
        functions = map(function_of, message.pop("tool_calls", None) or [])
        calls = [as_call(function.get("name"), function.get("arguments"), tools) for function in functions]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {"role": "assistant", "content": text.strip()}, 1
    message |= {"role": "assistant", "content": (message.get("content") or "").removesuffix(stop).strip()}
    return message | {"tool_calls": calls} if calls else message, 0


def parse_reply(tokenizer: Tokenizer, text: str, tools: Tools, stop: str = "") -> tuple[Message, int]:
    """Returns the message, and the number of calls that were begun and could not be parsed.

    `text` is decoded with its special tokens, and without the token that ended it, which is `stop`.
    """
    form = find_format(tokenizer, tokenizer.chat_template)
    if not form.call and tokenizer.settings.get("response_template"):
        return parse_with_transformers(tokenizer, text, tools, stop or form.after_answer)
    message: Message = {"role": "assistant"}
    # Reasoning that is never closed lasts to the end of the turn. A call that is only thought about is not made.
    thought = rf"{pattern(form.before_reasoning)}(.*?)(?:{pattern(form.after_reasoning)}|\Z)"
    if form.after_reasoning and (found := re.match(rf"\s*{thought}", text, re.DOTALL)):
        text = text[found.end() :]
        if reasoning := found[1].strip():
            message["reasoning_content"] = reasoning
    if not form.before_reasoning:  # a model may think in these tags under any template
        thought = r"<think>.*?(?:</think>|\Z)"
    calls: list[dict[str, Any]] = []
    malformed = 0
    if form.call and form.call.is_bare:
        text, calls, malformed = find_bare_call(text, form.call, tools)
    elif form.call:
        if "channel" in form.call.opening:
            text = CHANNEL_FIRST.sub(r"\1<|channel|>commentary json<|message|>", text, count=1)
        text, calls, malformed = find_calls(text, form.call, thought, tools)
    message["content"] = re.sub(f"^{pattern(form.before_answer)}", "", text.lstrip()).strip()
    return message | {"tool_calls": calls} if calls else message, malformed


def read_reply(tokenizer: Tokenizer, text: str, tools: Tools | None = None) -> Message:
    """Returns the message alone. A malformed call stays in its content."""
    return parse_reply(tokenizer, text, tools or [])[0]


def can_parse_calls(tokenizer: Tokenizer) -> bool:
    return bool(find_format(tokenizer, tokenizer.chat_template).call or tokenizer.settings.get("response_template"))
