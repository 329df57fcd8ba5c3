"""A conversation to ids, with the tokens to train on marked. Needs no generation markers in the template.

A turn is what the template adds when that turn is appended to the prompt that would have asked for it. So training
sees each answer after exactly the tokens that generation will put before it.

There are two stages, so that many chats can be tokenized at once between them: `write_turns` makes text, and
`join_turns` makes sequences.
"""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

from config import DataConfig
from flatlm.common.console import UserError, first_line
from flatlm.common.textfiles import open_text
from flatlm.text.examples import Sequence
from flatlm.text.parts import Parts
from flatlm.text.tokenizer import Tokenizer

Messages = list[dict[str, Any]]
DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
ARGUMENTS = "{# template_args #}"
FEW_TURNS = 8  # up to here, rendering every turn's whole prompt is as quick as avoiding it


class Turn(NamedTuple):
    prompt: str
    answer: str
    is_chat: bool = True
    passed: str = ""  # the start of the previous turn's `prompt`, if this one shares it and leaves it out


def set_template(tokenizer: Tokenizer, data: DataConfig) -> None:
    """Choose the template, and write its arguments into it, so that rollouts, chat and exports all have them."""
    if tokenizer.eos is None:
        raise UserError(
            "this model's character vocabulary has no end token, so it cannot learn to stop. "
            "Pretrain on several documents, or with data.tokenizer=byte"
        )
    if tokenizer.template_doubt and not data.chat_template:
        raise UserError(tokenizer.template_doubt)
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


def write_prompt(tokenizer: Tokenizer, prompt: str | Messages) -> Turn:
    if isinstance(prompt, str):
        return Turn(prompt, "", is_chat=False)
    return Turn(render(tokenizer, prompt, prompt=True), "")


def prompt_ids(parts: Parts, turn: Turn) -> list[int]:
    ids = parts.encode(turn.prompt)
    if turn.is_chat:  # its template writes the begin token
        return ids
    bos = parts.tokenizer.bos
    return (ids if is_prefix(bos, ids) else bos + ids) or parts.tokenizer.start()


def encode_prompt(tokenizer: Tokenizer, prompt: str | Messages) -> list[int]:
    return prompt_ids(Parts(tokenizer), write_prompt(tokenizer, prompt))


def continuation(tokenizer: Tokenizer | Parts, before: str, text: str) -> list[int]:
    """The ids of `text` where it follows `before`, without a token that straddles the two."""
    head, whole = tokenizer.encode(before), tokenizer.encode(before + text)
    return whole[len(head) :] if is_prefix(head, whole) else tokenizer.encode(text)


def terminated(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Up to the last stop token, which is added if there is none."""
    stops = [index for index, i in enumerate(ids) if i in tokenizer.stop_ids]
    ends_there = stops and not re.search(r"\S", tokenizer.decode(ids[stops[-1] + 1 :]))
    return ids[: stops[-1] + 1] if ends_there else [*ids, tokenizer.eos]  # type: ignore[list-item]


def write_turn(tokenizer: Tokenizer, history: Messages, message: dict[str, Any]) -> Turn:
    history = history or [{"role": "system", "content": ""}]  # templates need a first message
    before = render(tokenizer, history, prompt=True)
    after = render(tokenizer, [*history, message])
    start = len(before) if after.startswith(before) else after.rfind(message["content"].strip())
    if start < 0:
        raise UserError("the chat template does not write out the assistant's turn. Set data.chat_template")
    return Turn(before, after[start:])


def write_long_chat(tokenizer: Tokenizer, messages: Messages, trained: list[int]) -> list[Turn] | None:
    """The turns in linear time, or None if this template's prompts are not each the last one with more added.

    Each turn is rendered without the middle of the chat, to see what it adds. The sum must be the real last prompt.
    """
    parts = Parts(tokenizer)
    turns = [write_turn(tokenizer, messages[:index], messages[index]) for index in trained[:2]]
    opening = messages[: trained[1]]  # not the first turn's, which may lack a user
    opening_text = turns[1].prompt
    for previous, index in itertools.pairwise(trained[1:]):
        short = write_turn(tokenizer, opening + messages[previous:index], messages[index])
        if not short.prompt.startswith(opening_text):
            return None
        *passed, kept = parts.split(turns[-1].prompt)
        turns.append(Turn(kept + short.prompt.removeprefix(opening_text), short.answer, passed="".join(passed)))
    summed = Turn("".join(turn.passed for turn in turns) + turns[-1].prompt, turns[-1].answer)
    return turns if summed == write_turn(tokenizer, messages[: trained[-1]], messages[trained[-1]]) else None


def is_trained(message: dict[str, Any], keep_empty: bool) -> bool:
    return message["role"] == "assistant" and bool(
        message["content"].strip() or keep_empty or message.get("tool_calls")
    )


def write_turns(tokenizer: Tokenizer, prompt: str | Messages, answer: str | Messages, keep_empty: bool) -> list[Turn]:
    if isinstance(prompt, str):
        assert isinstance(answer, str)
        return [Turn(prompt, answer, is_chat=False)] if answer.strip() or keep_empty else []
    assert not isinstance(answer, str)
    messages = prompt + answer
    trained = [index for index in range(len(prompt), len(messages)) if is_trained(messages[index], keep_empty)]
    if len(trained) > FEW_TURNS:
        with contextlib.suppress(UserError):  # a template may refuse a chat without its middle, and accept the whole
            if turns := write_long_chat(tokenizer, messages, trained):
                return turns
    return [write_turn(tokenizer, messages[:index], messages[index]) for index in trained]


def join_turns(parts: Parts, turns: list[Turn]) -> list[Sequence]:
    """A turn goes on in the last sequence if its prompt starts with all of that. Otherwise it starts a new one."""
    sequences: list[Sequence] = []
    passed = 0  # how many of the last sequence's ids come before this turn's `prompt`
    for turn in turns:
        passed += len(parts.encode(turn.passed)) if turn.passed else 0
        prompt = prompt_ids(parts, turn)
        answer = terminated(parts.tokenizer, continuation(parts, turn.prompt, turn.answer))
        if not sequences or not is_prefix(sequences[-1].ids[passed:], prompt):
            shared = sequences[-1].ids[:passed] if sequences else []
            sequences.append(Sequence(shared, [False] * passed))
        ids, trained = sequences[-1]
        new = prompt[len(ids) - passed :]
        ids += new + answer
        trained += [False] * len(new) + [True] * len(answer)
    return sequences


def encode_answer(
    tokenizer: Tokenizer, prompt: str | Messages, answer: str | Messages, keep_empty: bool
) -> list[Sequence]:
    """Plain text stays plain. A chat is one sequence, or one a turn where the template rewrites earlier turns."""
    return join_turns(Parts(tokenizer), write_turns(tokenizer, prompt, answer, keep_empty))
