"""A conversation to ids, with the tokens to train on marked. Needs no generation markers in the template.

A turn is what the template adds when that turn is appended to the prompt that would have asked for it. So training
sees each answer after exactly the tokens that generation will put before it.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from config import DataConfig
from console import UserError, first_line
from textfiles import open_text
from tokenizer import Tokenizer

Messages = list[dict[str, Any]]
DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
ARGUMENTS = "{# template_args #}"


class Sequence(NamedTuple):
    ids: list[int]
    trained: list[bool]


def set_template(tokenizer: Tokenizer, data: DataConfig) -> None:
    """Choose the template, and write its arguments into it, so that rollouts, chat and exports all have them."""
    if tokenizer.eos is None:
        raise UserError(
            "this model's character vocabulary has no end token, so it cannot learn to stop. "
            "Pretrain on several documents, or with data.tokenizer=byte"
        )
    template = tokenizer.chat_template or ("{{ bos_token }}" if tokenizer.bos else "") + DEFAULT_TEMPLATE
    if data.chat_template:
        with open_text(Path(data.chat_template)) as file:
            template = file.read()
    if data.template_args:
        if not all(name.isidentifier() for name in data.template_args):
            raise UserError(f"data.template_args: {list(data.template_args)} must be plain variable names")
        assignments = "".join(f"{{% set {name} = {value!r} %}}" for name, value in data.template_args.items())
        template = assignments + ARGUMENTS + template.rpartition(ARGUMENTS)[2]
    tokenizer.chat_template = template
    reply = render(tokenizer, [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<reply>"}])
    ending = reply.rpartition("<reply>")[2].lstrip()  # what closes a turn must stop generation
    tokenizer.stop_ids |= {i for i in tokenizer.special_ids if ending.startswith(tokenizer.decode([i], special=True))}


def render(tokenizer: Tokenizer, messages: Messages, prompt: bool = False) -> str:
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template  # runs the template in a sandbox

    try:
        variables: dict[str, Any] = {"chat_template": tokenizer.chat_template, **tokenizer.special}
        return render_jinja_template([messages], add_generation_prompt=prompt, **variables)[0][0]
    except TemplateError as error:
        raise UserError(f"the chat template refuses this conversation ({first_line(error)})") from None


def is_prefix(start: list[int], ids: list[int]) -> bool:
    return ids[: len(start)] == start


def encode_prompt(tokenizer: Tokenizer, prompt: str | Messages) -> list[int]:
    if not isinstance(prompt, str):
        return tokenizer.encode(render(tokenizer, prompt, prompt=True))
    ids = tokenizer.encode(prompt)
    return (ids if is_prefix(tokenizer.bos, ids) else tokenizer.bos + ids) or tokenizer.start()


def continuation(tokenizer: Tokenizer, before: str, text: str) -> list[int]:
    """The ids of `text` where it follows `before`, without a token that straddles the two."""
    head, whole = tokenizer.encode(before), tokenizer.encode(before + text)
    return whole[len(head) :] if is_prefix(head, whole) else tokenizer.encode(text)


def terminated(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Up to the last stop token, which is added if there is none."""
    stops = [index for index, i in enumerate(ids) if i in tokenizer.stop_ids]
    ends_there = stops and not re.search(r"\S", tokenizer.decode(ids[stops[-1] + 1 :]))
    return ids[: stops[-1] + 1] if ends_there else [*ids, tokenizer.eos]  # type: ignore[list-item]


def encode_answer(
    tokenizer: Tokenizer, prompt: str | Messages, answer: str | Messages, keep_empty: bool
) -> list[Sequence]:
    """Plain text stays plain. A chat is one sequence, or one a turn where the template rewrites earlier turns."""
    if isinstance(prompt, str):
        assert isinstance(answer, str)
        if not (answer.strip() or keep_empty):
            return []
        context, ids = encode_prompt(tokenizer, prompt), terminated(tokenizer, continuation(tokenizer, prompt, answer))
        return [Sequence(context + ids, [False] * len(context) + [True] * len(ids))]
    assert not isinstance(answer, str)
    messages = prompt + answer
    sequences: list[Sequence] = []
    for turn in range(len(prompt), len(messages)):
        content = messages[turn]["content"].strip()
        if messages[turn]["role"] != "assistant" or not (content or keep_empty or messages[turn].get("tool_calls")):
            continue
        opening = messages[:turn] or [{"role": "system", "content": ""}]  # templates need a first message
        before, after = render(tokenizer, opening, prompt=True), render(tokenizer, [*opening, messages[turn]])
        start = len(before) if after.startswith(before) else after.rfind(content)
        if start < 0:
            raise UserError("the chat template does not write out the assistant's turn. Set data.chat_template")
        ids = terminated(tokenizer, continuation(tokenizer, before, after[start:]))
        context = tokenizer.encode(before)
        trained = sequences.pop().trained if sequences and is_prefix(sequences[-1].ids, context) else []
        sequences.append(Sequence(context + ids, trained + [False] * (len(context) - len(trained)) + [True] * len(ids)))
    return sequences
