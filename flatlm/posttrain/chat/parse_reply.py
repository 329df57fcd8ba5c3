"""Parses a model's completion into a message, with its reasoning, content and tool calls.

The chat template is rendered on a few probe messages, to find the markers that it writes around each part. The text
between a tool call's markers is parsed as JSON or as tags. For any other format of call, Transformers parses the
completion with the tokenizer's `response_template`. That is only the fallback, because many tokenizers have none, and
it also finds markers inside the strings of a call. Arguments are converted to the types in the tool's JSON schema.
"""

import contextlib
import functools
import json
import os
import re
from typing import Any, NamedTuple

from flatlm.common.errors import UserError
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.messages import Message, Tools, function_of, structured
from flatlm.posttrain.chat.template import CALL_ID, NAME, QUESTION, REPLY, calling
from flatlm.tokenizer import Tokenizer

THOUGHT = "probe_thought"
ARGUMENTS = {"probe_a": "probe_b", "probe_c": 271828}  # A template may write numbers and strings differently.
TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")
WORD = r"[\w.-]+"  # the name of a tool or of an argument
# Two models write calls differently from their templates. Llama 3 may put a tag first, and gpt-oss the channel.
PYTHON_TAG = r"\s*(?:<\|python_tag\|>)?"
CHANNEL_FIRST = re.compile(rf"<\|channel\|>commentary( to={WORD}) ?(?:<\|constrain\|>)?(?:json)?<\|message\|>")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Jinja writes these values as Python does.
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
TYPES |= {"null": type(None)}

Call = dict[str, Any]  # a tool's `name` and its `arguments`
Parsed = tuple[Message, list[Call], int]  # a turn's reasoning and content, its calls, and how many were malformed
Pieces = list[str]  # a template's own text as tags, words and punctuation, without the white space between them


def as_call(name: Any, arguments: Any) -> Call:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps(arguments, allow_nan=False)  # Python's parser accepts NaN and Infinity, which are not JSON.
    return {"name": name, "arguments": arguments}


class CallFormat(NamedTuple):
    """Describes how a template writes a tool call. All fields but `keys` are regular expressions."""

    lead: str  # what stands once before all of a turn's calls
    marker: str  # where this is found a call has begun, whether or not it can be parsed
    opening: str  # up to the JSON or the first argument. Its group is the tool's name, unless the JSON holds that
    closing: str
    keys: tuple[str, ...] = ()  # the keys of the name and the arguments, if a call is one JSON object
    argument: str = ""  # one argument's name and value, if arguments are written in tags

    def parse(self, text: str, start: int) -> tuple[list[Call], int]:
        """Return the call or JSON list of calls at `start`, and where it ends. Raise ValueError if it is malformed."""
        if not (opening := re.compile(rf"{self.opening}\s*").match(text, start)):
            raise ValueError("the call does not open as the template's do")
        if self.argument:
            value, end = {}, opening.end()
            while found := re.compile(self.argument, re.DOTALL).match(text, end):
                value[found[1]], end = found[2], found.end()
        else:
            value, end = json.JSONDecoder().raw_decode(text, opening.end())
        if not (closing := re.compile(self.closing and rf"\s*{self.closing}").match(text, end)):
            raise ValueError("the call does not close as the template's do")
        if not self.keys:
            return [as_call(opening[1], value)], closing.end()
        objects = value if isinstance(value, list) and value else [value]
        return [as_call(*(item[key] for key in self.keys)) for item in objects], closing.end()

    def find(self, text: str, thought: str) -> tuple[str, list[Call], int]:
        """Return the text before the first call, the calls, and the number of calls that are malformed.

        The text is read once from left to right, so a marker inside a call, or inside a `thought`, is not a marker.
        """
        if "channel" in self.opening:
            text = CHANNEL_FIRST.sub(r"\1<|channel|>commentary json<|message|>", text, count=1)
        calls: list[Call] = []
        content, malformed, position = text, 0, 0
        while found := re.compile(f"{thought}|(?P<call>{self.marker})", re.DOTALL).search(text, position):
            position = found.end()
            if found["call"] is None:
                continue
            try:
                parsed, position = self.parse(text, found.start())
            except (ValueError, TypeError, KeyError, RecursionError):
                malformed += 1
                closed = self.closing and re.compile(self.closing).search(text, position)
                position = closed.end() if closed else len(text)
                continue
            if not calls:
                content = re.sub(rf"{self.lead}\Z", "", text[: found.start()].rstrip())
            calls += parsed
        return content, calls, malformed


def pattern(pieces: Pieces) -> str:
    """Return a regular expression for the pieces, with any white space between them."""
    return r"\s*".join(WORD if piece in (NAME, CALL_ID) else re.escape(piece) for piece in pieces)


def split_repeated(before: Pieces, between: Pieces, after: Pieces) -> tuple[Pieces, Pieces, Pieces, Pieces]:
    """Split the text around two items into what leads the list, opens each item, closes each item and ends the list."""
    closes = len(os.path.commonprefix([between, after]))
    leads = len(before) - len(os.path.commonprefix([before[::-1], between[closes:][::-1]]))
    return before[:leads], before[leads:], after[:closes], after[closes:]


def written(tokenizer: Tokenizer, message: Message) -> str:
    """Return the text of an assistant's turn, or an empty string if the template cannot write it."""
    with contextlib.suppress(UserError):
        return loss_mask.write_turns(tokenizer, [QUESTION], [message], keep_empty=True)[0].answer
    return ""


def tagged_argument(call: str, after: Pieces) -> tuple[Pieces, str, Pieces] | None:
    """For arguments in tags, return what follows the name, a pattern for one argument, and what follows the last."""
    probes = [str(word) for pair in ARGUMENTS.items() for word in pair]
    _, to_key, to_text, to_next_key, to_number, _ = re.split("|".join([NAME, *probes]), call)
    after_name, opening, closing, after = split_repeated(PIECE.findall(to_key), PIECE.findall(to_next_key), after)
    if not all("<" in "".join(pieces) for pieces in (opening, closing)):
        return None
    to_value = "|".join(pattern(PIECE.findall(text)) for text in (to_text, to_number))
    # A value keeps its white space, apart from the line break that the template puts on either side of it.
    space = r"\n?" if to_text.endswith("\n") else ""
    follows = f"{pattern(opening)}|{pattern(after[:1])}"  # Any other closing tag is part of the value.
    value = rf"{space}(.*?){space}{pattern(closing)}(?=\s*(?:{follows}))"
    return after_name, rf"\s*{pattern(opening)}\s*({WORD})\s*(?:{to_value}){value}", after


def find_call_format(text: str, answer: str) -> CallFormat | None:
    """Find the format from `text`, a turn with one or two probe calls, and `answer`, a turn with no call."""
    # A probe call is matched from its brace or else its name, up to its last value.
    last_value = rf"{ARGUMENTS['probe_c']}(?:\s*\}})*"
    as_object = re.search(rf'\{{\s*"(\w+)":\s*"{NAME}",\s*"(\w+)":\s*\{{.*?{last_value}', text, re.DOTALL)
    if not (call := as_object or re.search(rf"{NAME}(?:(?!{NAME}).)*?{last_value}", text, re.DOTALL)):
        return None
    head, *between, tail = map(PIECE.findall, call.re.sub("\0", text).split("\0"))
    if between == [[","]]:  # The calls are a JSON list, so its brackets are parsed with them.
        head, between, tail = head[:-1], [], tail[1:]
    if between:
        lead, opening, closing, _ = split_repeated(head, between[0], tail)
    else:  # The rest of the turn closes its only call, except for the stop token.
        lead, opening, closing = [], head, tail[:-1] if tail and TAG.fullmatch(tail[-1]) else tail
    lead, opening = (lead, opening) if opening else ([], head)
    keys, argument, after_name = call.groups(), "", []
    if as_json := re.fullmatch(rf'{NAME}(.*)\{{\s*"probe_a":\s*"probe_b",.*', call[0], re.DOTALL):
        after_name = PIECE.findall(as_json[1])
    elif not keys:
        if not (all(key in call[0] for key in ARGUMENTS) and (tagged := tagged_argument(call[0], closing))):
            return None
        after_name, argument, closing = tagged
    elif not opening:  # Nothing marks the JSON, as under Llama 3, so a call is a whole reply with both keys.
        marker = rf'\A{PYTHON_TAG}\s*(?=[{{\[])(?=.*"{keys[0]}")(?=.*"{keys[1]}")'
        return CallFormat("", marker, PYTHON_TAG, rf"{pattern(closing)}\s*\Z", keys)
    # The first tag that an ordinary answer lacks marks a call. Without one, the whole heading does.
    heading = opening if keys else [*opening, NAME, *after_name]
    own_tags = [index for index, piece in enumerate(heading) if TAG.fullmatch(piece) and piece not in answer]
    marker = pattern(heading[: own_tags[0] + 1] if own_tags else heading)
    if not (own_tags or "<" in marker):  # Plain words, such as `Action:`, mark a call only at a line's start.
        marker = f"(?m:^){marker}"
    name = "" if keys else rf"\s*({WORD})\s*{pattern(after_name)}"
    return CallFormat(pattern(lead), marker, pattern(opening) + name, pattern(closing), keys, argument)


class ReplyFormat:
    """Holds the pieces that a template writes around the reasoning, the answer and the calls of a turn."""

    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        """`template` is the tokenizer's. It is passed only to be in the cache's key, because it can change."""
        answer = written(tokenizer, REPLY)
        before, found, after = written(tokenizer, REPLY | {"reasoning_content": THOUGHT}).partition(THOUGHT)
        self.before_reasoning = PIECE.findall(before) if found else []  # empty if the prompt opens the reasoning
        closing = PIECE.findall(after.partition(REPLY["content"])[0])
        if closing and TAG.fullmatch(closing[0]):  # An answer's heading may follow, which a call lacks.
            closing[1:] = split_repeated(closing[1:], PIECE.findall(answer.partition(REPLY["content"])[0]), [])[0]
        self.after_reasoning = closing  # empty if the template writes no reasoning
        empty_reasoning = re.compile(r"^\s*" + pattern(self.before_reasoning + closing))
        before, _, after = empty_reasoning.sub("", answer).partition(REPLY["content"])
        self.before_answer, self.after_answer = PIECE.findall(before), after.strip()
        one = calling(ARGUMENTS)
        calls = written(tokenizer, one | {"tool_calls": one["tool_calls"] * 2}) or written(tokenizer, one)
        self.call = find_call_format(empty_reasoning.sub("", calls), answer)


find_format = functools.lru_cache(maxsize=8)(ReplyFormat)


def alternatives(schema: Any) -> list[dict[str, Any]]:
    """Return a schema of a single type for each type that `schema` allows, or none if it allows any value."""
    if not isinstance(schema, dict):
        return []
    names = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    found = [schema | {"type": name} for name in names if isinstance(name, str) and name in TYPES]
    found += [option for part in schema.get("anyOf") or schema.get("oneOf") or [] for option in alternatives(part)]
    return [*found, {"type": "null"}] if found and schema.get("nullable") else found


def readings(value: Any, from_tags: bool) -> list[Any]:
    """Return what a value may stand for, the likeliest first. Between tags, 7 and "7" look the same."""
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        if type(value) is int:
            return [value, float(value)]
        if type(value) is float and value.is_integer():
            return [value, int(value)]
        if isinstance(value, str):
            parsed = structured(value)
            parsed = json.loads(PYTHON_WORDS.get(value.strip(), value)) if parsed is value else parsed
            parsed = json.loads(json.dumps(parsed, allow_nan=False))  # This rejects what JSON cannot hold.
            if not isinstance(parsed, str):
                return [*readings(parsed, False), value] if from_tags else [value, *readings(parsed, False)]
    return [value]


def typed(value: Any, schema: Any, from_tags: bool = False) -> Any:
    """Return `value` as a type that `schema` allows. Raise ValueError if it can be none of them."""
    if not (options := alternatives(schema)):
        return value
    for reading in readings(value, from_tags):
        for option in (option for option in options if type(reading) is TYPES[option["type"]]):
            with contextlib.suppress(ValueError):
                if isinstance(reading, list):
                    return [typed(item, option.get("items")) for item in reading]
                if isinstance(reading, dict):
                    fields, others = option.get("properties") or {}, option.get("additionalProperties")
                    return {key: typed(item, fields.get(key, others)) for key, item in reading.items()}
                return reading
    names = [option["type"] for option in options]
    if "string" in names and isinstance(value, int | float):
        return json.dumps(value)
    raise ValueError(f"must be of type {' or '.join(names)}")


def typed_arguments(call: Call, tools: Tools, from_tags: bool = False) -> tuple[dict[str, Any], list[str]]:
    """Return the call's arguments with their types, and a sentence on each one that could not be converted."""
    tool = next((tool for tool in map(function_of, tools) if tool.get("name") == call["name"]), {})
    schema, arguments, problems = tool.get("parameters") or {}, dict(call["arguments"]), []
    for key, value in arguments.items():
        try:
            arguments[key] = typed(value, (schema.get("properties") or {}).get(key), from_tags)
        except ValueError as error:
            if value is not None or key in schema.get("required", []):  # Null is allowed for `limit: int = None`.
                problems.append(f"Argument {key} {error}.")
    return arguments, problems


def parse_with_transformers(tokenizer: Tokenizer, text: str, tools: Tools, stop: str) -> Parsed:
    from transformers.utils.chat_parsing import parse_response

    prefix = loss_mask.write_prompt(tokenizer, [QUESTION]).prompt  # The prompt may open the reasoning.
    try:
        message = parse_response(text + stop, tokenizer.settings["response_template"], prefix=prefix, tools=tools)
        functions = map(function_of, message.pop("tool_calls", None) or [])
        calls = [as_call(function.get("name"), function.get("arguments")) for function in functions]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {"content": text.strip()}, [], 1
    return message | {"content": (message.get("content") or "").removesuffix(stop).strip()}, calls, 0


def parse_with_format(form: ReplyFormat, text: str) -> Parsed:
    message: Message = {}
    # Reasoning that is never closed lasts to the end of the turn. A call that is only thought about is not made.
    thought = rf"{pattern(form.before_reasoning)}(.*?)(?:{pattern(form.after_reasoning)}|\Z)"
    if form.after_reasoning and (found := re.match(rf"\s*{thought}", text, re.DOTALL)):
        text = text[found.end() :]
        if reasoning := found[1].strip():
            message["reasoning_content"] = reasoning
    if not form.before_reasoning:  # A model may think in these tags under any template.
        thought = r"<think>.*?(?:</think>|\Z)"
    text, calls, malformed = form.call.find(text, thought) if form.call else (text, [], 0)
    message["content"] = re.sub(f"^{pattern(form.before_answer)}", "", text.lstrip()).strip()
    return message, calls, malformed


def parse_reply(tokenizer: Tokenizer, text: str, tools: Tools, stop: str = "") -> tuple[Message, int]:
    """Return the message, and the number of calls that were begun and could not be parsed.

    `text` is decoded with its special tokens, and without the token that ended it, which is `stop`.
    """
    form = find_format(tokenizer, tokenizer.chat_template)
    if not form.call and tokenizer.settings.get("response_template"):
        message, calls, malformed = parse_with_transformers(tokenizer, text, tools, stop or form.after_answer)
    else:
        message, calls, malformed = parse_with_format(form, text)
    for call in calls:
        call["arguments"], _ = typed_arguments(call, tools, from_tags=bool(form.call and form.call.argument))
        message.setdefault("tool_calls", []).append({"type": "function", "function": call})
    return {"role": "assistant"} | message, malformed


def can_parse_calls(tokenizer: Tokenizer) -> bool:
    return bool(find_format(tokenizer, tokenizer.chat_template).call or tokenizer.settings.get("response_template"))
