"""Finds what a chat template left out. A template ignores what it does not know, and says nothing."""

import re
from collections.abc import Iterator
from typing import Any

from flatlm.common.errors import UserError
from flatlm.posttrain.chat.messages import Message, Messages, function_of, split_reasoning, split_tools


def is_written(text: str, rendered: str) -> bool:
    """Word by word if need be, since a template may quote or trim what it writes."""
    return text.strip() in rendered or all(word in rendered for word in set(re.findall(r"\w+", text)))


def leaves(value: Any) -> Iterator[str]:
    """The names and texts in a call. Templates spell other values in their own ways."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, field in value.items():
            yield from leaves([name, field] if field is not None else [])
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item)


def has_call(call: dict[str, Any], rendered: str) -> bool:
    return all(is_written(text, rendered) for text in leaves(list(function_of(call).values())))


def cannot_hold(what: str) -> UserError:
    return UserError(
        f"the chat template does not write {what}, so it cannot be trained. Set data.chat_template=default"
    )


def missing_from_answer(message: Message, answer: str) -> list[str]:
    """Without its reasoning, or the words beside a call, a turn is still worth training. Without the rest it is not."""
    reasoning, content = split_reasoning(message)
    calls = message.get("tool_calls", [])
    if not all(has_call(call, answer) for call in calls):
        raise cannot_hold("this tool call")
    has_reasoning = not reasoning or answer.count(reasoning) > content.count(reasoning)
    has_content = is_written(content, answer)
    if not calls and not (has_content if content.strip() else has_reasoning):
        raise cannot_hold("the assistant's turn")
    written = {"the reasoning": has_reasoning, "the text beside a tool call": has_content}
    return [what for what, is_there in written.items() if not is_there]


def missing_from_prompt(messages: Messages, prompt: str) -> list[str]:
    """Of the turns that repeat, the last of each kind stands for all, which keeps this linear."""
    messages, tools = split_tools(messages)
    latest = {message["role"]: message for message in messages if message["role"] != "assistant"}
    checked = [*latest.values(), *(message for message in messages if message["role"] == "system")]
    missing = [f"a {message['role']} message" for message in checked if not is_written(message["content"], prompt)]
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    if calls and not has_call(calls[-1], prompt):
        missing.append("an earlier tool call")
    described = [function_of(tool).get(part) or "" for tool in tools or [] for part in ("name", "description")]
    if not all(is_written(str(text), prompt) for text in described):
        missing.append("the list of tools")
    return missing
