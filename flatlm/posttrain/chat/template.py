"""Chooses a chat template, and renders with it as Transformers does."""

import datetime
import functools
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from config import DataConfig
from flatlm.common.errors import UserError, first_line
from flatlm.common.textfiles import open_text
from flatlm.posttrain.chat.messages import Messages, split_tools
from flatlm.tokenizer import Tokenizer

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
# Stored checkpoints carry this one. The default writes the same text for all that this can hold.
TEXT_ONLY_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# What a run adds to its template stands before it, in comments, so that rollouts, chat and a resumed run all have it.
HEADER = re.compile(r"(?:\{# today: (?P<today>[\d-]+) #\})?(?:\{# arguments: (?P<arguments>[^#]*) #\})?")
ASSIGNED = "{# template_args #}"  # follows the arguments where they are Jinja assignments: in exports and older runs
CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
RESERVED = ("messages", "conversations", "chat_template", "tools", "add_generation_prompt")


class Template(NamedTuple):
    source: str
    today: str | None  # the day on which the run began, if the template reads the clock
    arguments: dict[str, Any]


@functools.lru_cache(maxsize=8)
def unpack(stored: str) -> Template:
    header = HEADER.match(stored)
    assert header, "it matches the empty string"
    return Template(stored[header.end() :], header["today"], json.loads(header["arguments"] or "{}"))


def choose_template(tokenizer: Tokenizer, data: DataConfig) -> str:
    default = ("{{ bos_token }}" if tokenizer.bos else "") + DEFAULT_TEMPLATE
    source, today, arguments = unpack(tokenizer.chat_template or default)
    source = source.replace(TEXT_ONLY_TEMPLATE, DEFAULT_TEMPLATE)
    if data.chat_template == "default":
        source, arguments = default, {}
    elif data.chat_template:
        with open_text(Path(data.chat_template)) as file:
            source, arguments = file.read(), {}
    if data.template_args:
        for name in data.template_args:
            if not name.isidentifier() or name in RESERVED:
                raise UserError(
                    f"data.template_args cannot set {name!r}. Use the name of one of the template's options"
                )
        source, arguments = source.rpartition(ASSIGNED)[2], data.template_args
    header = f"{{# today: {today or datetime.date.today()} #}}" if CLOCK.search(source) else ""
    if arguments:
        spelled = json.dumps(arguments, default=str).replace("#", r"\u0023")  # a YAML date becomes its text
        header += f"{{# arguments: {spelled} #}}"
    return header + source


def portable(template: str) -> str:
    """A checkpoint's template for use elsewhere: it reads the real clock, and holds its own arguments."""
    source, _, arguments = unpack(template)
    assignments = "".join(f"{{% set {name} = {literal(value)} %}}" for name, value in arguments.items())
    return assignments + (ASSIGNED if arguments else "") + source.replace(TEXT_ONLY_TEMPLATE, DEFAULT_TEMPLATE)


def literal(value: Any) -> str:
    """A JSON value in Jinja, which reads Python's literals but for the numbers that are not finite."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    return f"('{value}' | float)" if isinstance(value, float) and not math.isfinite(value) else repr(value)


@functools.lru_cache(maxsize=8)
def with_clock_stopped(source: str, today: str | None) -> str:
    if not today:
        return source
    return CLOCK.sub(lambda call: repr(datetime.date.fromisoformat(today).strftime(call[2])), source)


def render(tokenizer: Tokenizer, messages: Messages, prompt: bool = False) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # runs the template in a sandbox

    messages, tools = split_tools(messages)
    source, today, arguments = unpack(tokenizer.chat_template or "")
    variables: dict[str, Any] = {**tokenizer.special, **arguments, "tools": tools, "add_generation_prompt": prompt}
    try:
        return render_jinja_template([messages], chat_template=with_clock_stopped(source, today), **variables)[0][0]
    except Exception as error:  # a template is a program, and can fail in any way
        raise UserError(
            f"the chat template refuses this conversation ({first_line(error)}). Correct it, or set data.chat_template"
        ) from None


def try_render(tokenizer: Tokenizer, messages: Messages) -> str:
    """Nothing, if the template refuses."""
    try:
        return render(tokenizer, messages)
    except UserError:
        return ""
