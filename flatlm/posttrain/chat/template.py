"""Chooses a chat template, renders chats with it as Transformers does, and adapts messages to what it expects.

Templates expect tools and tool calls in different forms. Rendering a few probe messages shows which form one needs.
"""

import datetime
import functools
import json
import math
import re
from pathlib import Path
from typing import Any

from config import DataConfig
from flatlm.common.errors import UserError, first_line
from flatlm.common.textfiles import open_text
from flatlm.posttrain.chat.messages import REASONING, Message, Messages, function_of, split_tools, structured
from flatlm.tokenizer import Tokenizer, escape, marker_pattern

DEFAULT_TEMPLATE = r"""
{%- if tools %}{{ 'Tools:\n' }}{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n{"name": ' + function.name | tojson + ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else (function.arguments or {}) | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' }}{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
""".strip()
# Older checkpoints store this template. For a chat without tools or reasoning, the default writes the same text.
TEXT_ONLY_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# A run stores its date and data.template_args in comments before the template, so every user of it gets them too.
HEADER = re.compile(r"(?:\{# today: (?P<today>[\d-]+) #\})?(?:\{# arguments: (?P<arguments>[^#]*) #\})?")
ASSIGNED = "{# template_args #}"  # Exports and older runs store the arguments as Jinja assignments before this.
CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
RESERVED = ("messages", "conversations", "chat_template", "tools", "add_generation_prompt")

QUESTION = {"role": "user", "content": "probe_question"}
REPLY = {"role": "assistant", "content": "probe_reply"}
NAME = "probe_tool"
CALL_ID = "call00001"  # Mistral's template demands nine letters and digits.
ARGUMENTS = {"probe_key": 1}


def unpack(stored: str) -> tuple[str, str | None, dict[str, Any]]:
    """Return a stored template's source, the day on which its run began if it reads the clock, and its arguments."""
    header: Any = HEADER.match(stored)
    return stored[header.end() :], header["today"], json.loads(header["arguments"] or "{}")


def choose_template(tokenizer: Tokenizer, data: DataConfig) -> str:
    default = ("{{ bos_token }}" if tokenizer.bos else "") + DEFAULT_TEMPLATE
    source, today, arguments = unpack(tokenizer.chat_template or default)
    source = source.replace(TEXT_ONLY_TEMPLATE, DEFAULT_TEMPLATE)
    if data.chat_template == "default":
        source, arguments = default, {}
    elif data.chat_template:
        with open_text(Path(data.chat_template)) as file:
            source, arguments = file.read(), {}
    for name in data.template_args:
        if not name.isidentifier() or name in RESERVED:
            raise UserError(f"data.template_args cannot set {name!r}. Use the name of one of the template's options")
    if data.template_args:
        source, arguments = source.rpartition(ASSIGNED)[2], data.template_args
    header = f"{{# today: {today or datetime.date.today()} #}}" if CLOCK.search(source) else ""
    if arguments:
        spelled = json.dumps(arguments, default=str).replace("#", r"\u0023")  # A YAML date becomes its text.
        header += f"{{# arguments: {spelled} #}}"
    return header + source


def portable(template: str) -> str:
    """Return a checkpoint's template for use elsewhere: it reads the real clock, and holds its own arguments."""
    source, _, arguments = unpack(template)
    assignments = "".join(f"{{% set {name} = {literal(value)} %}}" for name, value in arguments.items())
    return assignments + (ASSIGNED if arguments else "") + source.replace(TEXT_ONLY_TEMPLATE, DEFAULT_TEMPLATE)


def literal(value: Any) -> str:
    """Write a JSON value as a Jinja literal. Those are Python's, except for NaN and infinity."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    return f"('{value}' | float)" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def render(tokenizer: Tokenizer, messages: Messages, prompt: bool = False) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # It runs the template in a sandbox.

    messages, tools = split_tools(messages)
    source, today, arguments = unpack(tokenizer.chat_template or "")
    if today:
        source = CLOCK.sub(lambda call: repr(datetime.date.fromisoformat(today).strftime(call[2])), source)
    variables: dict[str, Any] = {**tokenizer.special, **arguments, "tools": tools, "add_generation_prompt": prompt}
    try:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]
    except Exception as error:  # A template is a program, and can fail in any way.
        raise UserError(
            f"the chat template refuses this conversation ({first_line(error)}). Correct the conversation, or set "
            "data.chat_template"
        ) from None


def try_render(tokenizer: Tokenizer, messages: Messages) -> str:
    """Return the rendered chat, or an empty string if the template refuses it."""
    try:
        return render(tokenizer, messages)
    except UserError:
        return ""


def calling(arguments: Any, name: str = NAME) -> Message:
    call = {"type": "function", "id": CALL_ID, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Conventions:
    """Records the form in which a chat template expects tools and calls, and converts messages to that form."""

    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        """`template` is the tokenizer's. It is passed only to be in the cache's key, because it can change."""
        spelled = json.dumps(ARGUMENTS)
        for content in ("", None):
            calls = [calling(arguments) | {"content": content} for arguments in (spelled, ARGUMENTS)]
            from_text, from_object = (try_render(tokenizer, [QUESTION, call]) for call in calls)
            if writes_calls := NAME in from_text + from_object:
                break
        self.needs_null_content = writes_calls and content is None  # DeepSeek-R1's writes calls only then.
        self.takes_object_arguments = NAME in from_object and repr(ARGUMENTS) not in from_object
        self.takes_json_text = spelled in from_text and (from_text == from_object or not self.takes_object_arguments)
        tool = {"name": NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
        self.takes_bare_tools = NAME in try_render(tokenizer, [QUESTION | {"tools": [tool]}])
        # Control tokens are the special tokens, and any added token around a turn. A message may hold <think> tags.
        frame = try_render(tokenizer, [QUESTION, REPLY])
        framing = [token for token in tokenizer.added if token in frame and token.startswith(("<", "["))]
        self.control_tokens = marker_pattern({*tokenizer.special_texts, *framing} - {"<think>", "</think>"})

    def call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        arguments = function.get("arguments", function.get("parameters")) or {}
        if not isinstance(parsed := structured(arguments), dict):
            raise UserError(f"the arguments of {function['name']} must be a JSON object, not {arguments!r:.60}")
        if not (isinstance(arguments, str) and self.takes_json_text):
            arguments = parsed if self.takes_object_arguments else json.dumps(parsed, ensure_ascii=False, default=str)
        wrapper = {name: value for name, value in call.items() if name in ("id", "type") and value}
        return {"type": "function", **wrapper, "function": {"name": function["name"], "arguments": arguments}}

    def message(self, message: Message) -> Message:
        adapted = {name: value for name, value in message.items() if name not in ("tool_calls", *REASONING)}
        if reasoning := next(filter(None, map(message.get, REASONING)), None):
            adapted["reasoning_content"] = adapted["thinking"] = reasoning
        if message.get("tool_calls"):
            adapted["tool_calls"] = [self.call(call) for call in message["tool_calls"]]
            if self.needs_null_content and not message["content"].strip():
                adapted["content"] = None
        if isinstance(message.get("tools"), list) and not self.takes_bare_tools:
            adapted["tools"] = [{"type": "function", "function": function_of(tool)} for tool in message["tools"]]
        return adapted


find_conventions = functools.lru_cache(maxsize=8)(Conventions)


def escaped(value: Any, markers: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {escaped(name, markers): escaped(field, markers) for name, field in value.items()}
    if isinstance(value, list):
        return [escaped(item, markers) for item in value]
    return escape(value, markers) if isinstance(value, str) else value


def adapt(tokenizer: Tokenizer, messages: Messages) -> Messages:
    """Convert the messages to the form that the template expects, and escape any control token in their text."""
    conventions = find_conventions(tokenizer, tokenizer.chat_template)
    return escaped([conventions.message(message) for message in messages], conventions.control_tokens)


def is_written(value: Any, rendered: str) -> bool:
    """Check that the names and texts in `value` were rendered, since a template silently omits what it does not know.

    A template may quote or trim a text, so it is looked for word by word. Numbers and other values are not checked.
    """
    if isinstance(value, dict):
        return is_written([[name, field] for name, field in value.items() if field is not None], rendered)
    if isinstance(value, list):
        return all(is_written(item, rendered) for item in value)
    if not isinstance(value, str) or value.strip() in rendered:
        return True
    return all(word in rendered for word in set(re.findall(r"\w+", value)))


def has_calls(calls: list[dict[str, Any]], rendered: str) -> bool:
    return is_written([list(function_of(call).values()) for call in calls], rendered)


def cannot_hold(what: str) -> UserError:
    return UserError(f"the chat template does not write {what}. To train on it, set data.chat_template=default")


def missing_from_prompt(messages: Messages, prompt: str) -> tuple[str, ...]:
    """Name what the template left out of a prompt. To take linear time, only each role's last turn is checked."""
    latest = {message["role"]: message for message in messages if message["role"] != "assistant"}
    checked = [*latest.values(), *(message for message in messages if message["role"] == "system")]
    missing = [f"a {message['role']} message" for message in checked if not is_written(message["content"], prompt)]
    if not has_calls([call for message in messages for call in message.get("tool_calls", [])][-1:], prompt):
        missing.append("an earlier tool call")
    tools = map(function_of, split_tools(messages)[1] or [])
    if not is_written([[tool.get("name"), tool.get("description")] for tool in tools], prompt):
        missing.append("the list of tools")
    return tuple(missing)
