"""Normalizes messages from any supported dataset format into the form that chat templates take.

A message has a `role`, and text as its `content`. An assistant's message may also have reasoning and `tool_calls`. A
chat's `tools` are stored in its first message, so that they stay with the chat.
"""

import ast
import contextlib
import json
import re
from typing import Any

from flatlm.common.errors import UserError

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]  # JSON schemas

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES |= dict.fromkeys(("function_call", "tool_call"), "assistant")
ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text")
INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
OPENS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from)['"]\s*:\s*['"](system|user|human)['"]""")


def structured(value: Any) -> Any:
    """Parse a list or an object that a table holds as text: JSON, or the Python literal that pandas writes."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # NumPy prints no commas.
    return value


def maybe_messages(value: Any) -> Any:
    """Parse messages that were saved as text. Any other text stays text, JSON or not."""
    parsed = structured(value)
    if isinstance(parsed, str) and OPENS_LIKE_MESSAGES.match(parsed) and parsed.rstrip().endswith(("]", "...")):
        raise UserError(f"{parsed!r:.60} looks like messages, but is not JSON. Save the column as JSON")
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    spellings = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}
    return parsed if isinstance(first, dict) and any(first.keys() >= keys for keys in spellings) else value


def as_text(value: Any) -> str:
    """Return a cell, a content part or a list of parts as text."""
    if not isinstance(value, list | dict):
        return "" if value is None else str(value)
    text = ""
    for part in value if isinstance(value, list) else [value]:
        found = [part.get(name) for name in ("text", "value", "content")] if type_of(part) in TEXT_PARTS else []
        if not (found := [field for field in found if isinstance(field, str)]):
            raise UserError(f"expected text, not {part!r:.60}. Remove that part")
        text += found[0]
    return text


def type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def as_list(value: Any, what: str) -> list[dict[str, Any]]:
    """Read tools or calls, of which there may be one or several, as objects or as text."""
    value = structured(value)
    items = [structured(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) and isinstance(function_of(item).get("name"), str) for item in items):
        raise UserError(f"{value!r:.80} is not a list of {what}. Each needs to be an object with a `name`")
    return items


def function_of(item: dict[str, Any]) -> dict[str, Any]:
    """Return a tool or a call without its optional wrapper, {"type": "function", "function": ...}."""
    return item["function"] if isinstance(item.get("function"), dict) else item


def call_in(part: dict[str, Any]) -> Any:
    """Return the call in a content part. It is under a key of the part, or is the part itself."""
    itself = {name: value for name, value in part.items() if name != "type" and value is not None}
    return part.get("value") or part.get("tool_call") or itself


def as_message(value: Any) -> Message:
    fields = {name.lower(): field for name, field in value.items()} if isinstance(value, dict) else {}
    says_something = bool({"content", "value", "tool_calls", "function_call", *REASONING} & fields.keys())
    message = {name: field for name, field in fields.items() if field is not None}
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in ROLES or not says_something:
        raise UserError(f"{value!r:.80} is not a message. It needs `content` and a role: system, user, assistant, tool")
    role = ROLES[speaker]
    content = message.pop("content", None)
    if content in (None, "", []):
        content = message.pop("value", None)
    if speaker in ("function_call", "tool_call") and not message.get("tool_calls"):
        thought = INLINE_REASONING.match(content) if isinstance(content, str) else None
        message["tool_calls"] = content[thought.end() :] if thought else content
        content = thought[0] if thought else ""
    if isinstance(content, list):
        if calls := [call_in(part) for part in content if type_of(part) == "tool_call"]:
            message["tool_calls"] = as_list(message.get("tool_calls") or [], "tool calls") + calls
        if thoughts := [part for part in content if type_of(part) in REASONING]:
            texts = [part.get(part["type"]) or part.get("text") or part.get("value") for part in thoughts]
            message["reasoning_content"] = "".join(map(as_text, texts))
        content = [part for part in content if type_of(part) not in ("tool_call", *REASONING)]
    if calls := message.get("tool_calls") or message.pop("function_call", None):
        message["tool_calls"] = as_list(calls, "tool calls")
    try:
        content = as_text(content)
    except UserError:
        if role != "tool":
            raise
        content = json.dumps(content, ensure_ascii=False, default=str)  # A tool's result may be any value.
    return message | {"role": role, "content": content}


def as_messages(value: Any, role: str) -> Messages:
    """Return a list of normalized messages. A value that is only text becomes one message from `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": as_text(value)}]
    return [as_message(message) for message in (value if isinstance(value, list) else [value])]


def with_tools(messages: Messages, tools: Any) -> Messages:
    if not (messages and structured(tools)):
        return messages
    return [messages[0] | {"tools": as_list(tools, "tools")}, *messages[1:]]


def split_tools(messages: Messages) -> tuple[Messages, Tools | None]:
    if not (messages and isinstance(messages[0].get("tools"), list)):
        return messages, None
    first = dict(messages[0])
    tools = first.pop("tools")
    return [first, *messages[1:]], tools


def split_reasoning(message: Message) -> tuple[str, str]:
    """Return the reasoning and the answer, whether the reasoning has a field or opens the content."""
    content = message["content"] or ""  # Some templates need None beside a tool call.
    if reasoning := next((message[name] for name in REASONING if message.get(name)), None):
        return as_text(reasoning).strip(), content
    if inline := INLINE_REASONING.match(content):
        return inline[1].strip(), content[inline.end() :]
    return "", content


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(field) for name, field in value.items() if field is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
