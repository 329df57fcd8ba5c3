"""Puts messages into the spelling that a template takes, which is found by trying it on a small chat."""

import functools
import json
import re
from typing import Any, NamedTuple

from flatlm.common.errors import UserError
from flatlm.posttrain.chat.messages import REASONING, Message, Messages, function_of, structured
from flatlm.posttrain.chat.template import try_render
from flatlm.tokenizer import Tokenizer, escape, marker_pattern

QUESTION = {"role": "user", "content": "probe_question"}
REPLY = {"role": "assistant", "content": "probe_reply"}
NAME = "probe_tool"
CALL_ID = "call00001"  # Mistral's template demands nine letters and digits
ARGUMENTS = {"probe_key": 1}


class Conventions(NamedTuple):
    """How a template wants its messages."""

    markers: re.Pattern[str]  # the control tokens, which a message's own text must not become
    text_arguments: bool  # a call's arguments may be JSON text
    object_arguments: bool  # they may be an object
    bare_tools: bool  # a tool need not be wrapped as {"type": "function", "function": ...}
    null_content: bool  # calls are written only where the content is None, as under DeepSeek-R1's


def calling(arguments: Any) -> Message:
    call = {"type": "function", "id": CALL_ID, "function": {"name": NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def control_tokens(tokenizer: Tokenizer) -> list[str]:
    """The special tokens, and other added ones that frame a turn. Inline reasoning means its tags."""
    frame = try_render(tokenizer, [QUESTION, REPLY])
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    framing = [token for token in added if token in frame and token.startswith(("<", "["))]
    return [token for token in [*tokenizer.special_texts, *framing] if token not in ("<think>", "</think>")]


@functools.lru_cache(maxsize=8)
def find_conventions(tokenizer: Tokenizer, template: str | None) -> Conventions:
    """`template` is the tokenizer's. It is an argument because that can change."""
    spelled = json.dumps(ARGUMENTS)
    for content in ("", None):
        calls = [calling(arguments) | {"content": content} for arguments in (spelled, ARGUMENTS)]
        from_text, from_object = (try_render(tokenizer, [QUESTION, call]) for call in calls)
        if writes_calls := NAME in from_text + from_object:
            break
    takes_objects = NAME in from_object and repr(ARGUMENTS) not in from_object
    tool = {"name": NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
    return Conventions(
        markers=marker_pattern(control_tokens(tokenizer)),
        text_arguments=spelled in from_text and (from_text == from_object or not takes_objects),
        object_arguments=takes_objects,
        bare_tools=NAME in try_render(tokenizer, [QUESTION | {"tools": [tool]}]),
        null_content=writes_calls and content is None,
    )


def adapt_call(call: dict[str, Any], conventions: Conventions) -> dict[str, Any]:
    function = function_of(call)
    arguments = function.get("arguments", function.get("parameters")) or {}
    parsed = structured(arguments)
    if not isinstance(parsed, dict):
        raise UserError(f"the arguments of {function['name']} must be a JSON object, not {arguments!r:.60}")
    if not (isinstance(arguments, str) and conventions.text_arguments):
        arguments = parsed if conventions.object_arguments else json.dumps(parsed, ensure_ascii=False, default=str)
    wrapper = {name: value for name, value in call.items() if name in ("id", "type") and value}
    return {"type": "function", **wrapper, "function": {"name": function["name"], "arguments": arguments}}


def adapt_message(message: Message, conventions: Conventions) -> Message:
    if message.keys() == {"role", "content"}:
        return message
    adapted = {name: value for name, value in message.items() if name not in ("tool_calls", *REASONING)}
    if any(message.get(name) for name in REASONING):
        adapted["reasoning_content"] = adapted["thinking"] = next(filter(None, map(message.get, REASONING)))
    if message.get("tool_calls"):
        adapted["tool_calls"] = [adapt_call(call, conventions) for call in message["tool_calls"]]
        if conventions.null_content and not message["content"].strip():
            adapted["content"] = None
    if isinstance(message.get("tools"), list) and not conventions.bare_tools:
        adapted["tools"] = [{"type": "function", "function": function_of(tool)} for tool in message["tools"]]
    return adapted


def escaped(value: Any, markers: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return escape(value, markers)
    if isinstance(value, dict):
        return {escaped(name, markers): escaped(field, markers) for name, field in value.items()}
    return [escaped(item, markers) for item in value] if isinstance(value, list) else value


def adapt(tokenizer: Tokenizer, messages: Messages) -> Messages:
    conventions = find_conventions(tokenizer, tokenizer.chat_template)
    adapted = [adapt_message(message, conventions) for message in messages]
    return escaped(adapted, conventions.markers) if conventions.markers.search(str(adapted)) else adapted
