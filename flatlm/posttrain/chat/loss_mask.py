"""A conversation to ids and a loss mask. Needs no generation markers in the template.

A turn is what the template adds when that turn is appended to the prompt that would have asked for it. So training
sees each answer after exactly the tokens that generation will put before it.

There are two stages, so that many chats can be tokenized at once between them: `write_turns` makes text, and
`join_turns` makes sequences.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from config import DataConfig
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Sequence
from flatlm.posttrain.chat.batch_encode import Parts
from flatlm.posttrain.chat.messages import REASONING, Message, Messages, as_messages, is_masked, split_reasoning
from flatlm.posttrain.chat.template import choose_template, render, try_render
from flatlm.posttrain.chat.template_check import cannot_hold, is_written, missing_from_answer, missing_from_prompt
from flatlm.posttrain.chat.template_probe import QUESTION, REPLY, adapt
from flatlm.tokenizer import Tokenizer

FEW_TURNS = 8  # up to here, rendering every turn's whole prompt is as quick as avoiding it


class Turn(NamedTuple):
    prompt: str
    answer: str
    is_chat: bool = True
    passed: str = ""  # the start of the previous turn's `prompt`, if this one shares it and leaves it out
    missing: tuple[str, ...] = ()  # what the template did not write


def set_template(tokenizer: Tokenizer, data: DataConfig) -> None:
    """Choose the template, check that it works, and learn which token ends a turn."""
    if tokenizer.eos is None:
        raise UserError(
            "this model's character vocabulary has no end token, so it cannot learn to stop. "
            "Pretrain on several documents, or with data.tokenizer=byte"
        )
    tokenizer.chat_template = choose_template(tokenizer, data)
    name = data.chat_template or "the model's chat template"
    try:
        reply = render(tokenizer, [QUESTION, REPLY])
    except UserError as error:
        raise UserError(f"{name} fails on a chat of one question and one answer: {error}") from None
    if not reply.strip():
        raise UserError(f"{name} writes nothing. Set data.chat_template to a Jinja template, or to `default`")
    ending = reply.rpartition(REPLY["content"])[2].lstrip()  # what closes a turn must stop generation
    tokenizer.stop_ids |= {i for i in tokenizer.special_ids if ending.startswith(tokenizer.decode([i], special=True))}


def is_prefix(start: list[int], ids: list[int]) -> bool:
    return ids[: len(start)] == start


def write_prompt(tokenizer: Tokenizer, prompt: str | Messages, is_whole: bool = False) -> Turn:
    """A chat that `is_whole` is to be judged and not continued, so it gets no generation prompt."""
    if isinstance(prompt, str):
        return Turn(prompt, "", is_chat=False)
    messages = adapt(tokenizer, as_messages(prompt, "user"))
    text = render(tokenizer, messages, prompt=not is_whole)
    return Turn(text, "", missing=tuple(missing_from_prompt(messages, text)))


def prompt_ids(parts: Parts, turn: Turn) -> list[int]:
    ids = parts.encode(turn.prompt)
    return ids if turn.is_chat else parts.tokenizer.as_prompt(ids)  # A template writes the begin token itself.


def encode_prompt(tokenizer: Tokenizer, prompt: str | Messages) -> list[int]:
    return prompt_ids(Parts(tokenizer), write_prompt(tokenizer, prompt))


def whole_ids(parts: Parts, turn: Turn) -> list[int]:
    ids, eos = prompt_ids(parts, turn), parts.tokenizer.eos
    return ids if turn.is_chat or eos in (None, ids[-1]) else [*ids, eos]  # type: ignore[list-item]


def encode_whole(tokenizer: Tokenizer, prompt: str | Messages, answer: str | Messages) -> list[int]:
    """What a reward model reads: `apply_chat_template`'s ids, or plain text with its begin and end tokens."""
    return whole_ids(Parts(tokenizer), write_prompt(tokenizer, prompt + answer, is_whole=True))  # type: ignore[operator]


def continuation(tokenizer: Tokenizer | Parts, before: str, text: str) -> list[int]:
    """The ids of `text` where it follows `before`, without a token that straddles the two."""
    head = tokenizer.encode(before)
    whole = tokenizer.encode(before + text)
    return whole[len(head) :] if is_prefix(head, whole) else tokenizer.encode_inside(text)


def terminated(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Up to the last stop token, which is added if there is none."""
    stops = [index for index, i in enumerate(ids) if i in tokenizer.stop_ids]
    ends_there = stops and not re.search(r"\S", tokenizer.decode(ids[stops[-1] + 1 :]))
    return ids[: stops[-1] + 1] if ends_there else [*ids, tokenizer.eos]  # type: ignore[list-item]


def write_turn(tokenizer: Tokenizer, history: Messages, message: Message) -> Turn:
    history = history or [{"role": "system", "content": ""}]  # templates need a first message
    before = render(tokenizer, history, prompt=True)
    after = render(tokenizer, [*history, message])
    if calls := message.get("tool_calls"):
        if after == try_render(tokenizer, [*history, message | {"tool_calls": calls[:-1]}]):
            raise cannot_hold("this tool call")
    if after.startswith(before):
        turn = Turn(before, after[len(before) :])
    else:
        turn = write_diverging_turn(tokenizer, history, message, before, after)
    return turn._replace(missing=(*turn.missing, *missing_from_answer(message, turn.answer)))


def write_diverging_turn(tokenizer: Tokenizer, history: Messages, message: Message, before: str, after: str) -> Turn:
    """Where the prompt is not the start of the finished chat, as when it opens or skips a block of reasoning."""
    head, found, _ = render(tokenizer, [*history, REPLY]).rpartition(REPLY["content"])
    if not found:
        raise cannot_hold("the assistant's turn")
    reasoning, content = split_reasoning(message)
    opens_reasoning = before.rstrip().endswith("<think>")
    if opens_reasoning or not after.startswith(head):
        bare = {name: value for name, value in message.items() if name not in REASONING}
        after = render(tokenizer, [*history, bare | {"content": message["content"] and content}])
    if not after.startswith(head):  # a call has a heading of its own, so the prompt is what the two share
        shared = re.sub(r"[<\[][^\s>\]]*$", "", os.path.commonprefix([before, after]))  # but not half a marker
        if not is_written(history[-1]["content"] or "", shared):
            raise cannot_hold("this turn after its prompt")
        return Turn(shared, after[len(shared) :])
    answer = after[len(head) :].lstrip()
    if opens_reasoning:  # the model is left inside the block, so it must learn to close it
        return Turn(before, f"{reasoning}\n</think>\n\n{answer}")
    return Turn(before, answer)


def write_long_chat(tokenizer: Tokenizer, messages: Messages, trained: list[int]) -> list[Turn] | None:
    """The turns in linear time, or None if this template's prompts are not each the last one with a new ending.

    Each turn is rendered without the middle of the chat, to see what it adds. The sum must be the real last prompt.
    """
    parts = Parts(tokenizer)
    turns = [write_turn(tokenizer, messages[:index], messages[index]) for index in trained[:2]]
    opening = messages[: trained[1]]  # not the first turn's, which may lack a user
    opening_text = turns[1].prompt
    for previous, index in itertools.pairwise(trained[1:]):
        short = write_turn(tokenizer, opening + messages[previous:index], messages[index])
        shared = len(os.path.commonprefix([opening_text, short.prompt]))
        taken_back = opening_text[shared:]  # such as a <think> that only the latest prompt ends in
        if not turns[-1].prompt.endswith(taken_back):
            return None
        *passed, kept = parts.split(turns[-1].prompt.removesuffix(taken_back))
        turns.append(short._replace(prompt=kept + short.prompt[shared:], passed="".join(passed)))
    summed = turns[-1]._replace(prompt=last_prompt(turns), passed="")
    return turns if summed == write_turn(tokenizer, messages[: trained[-1]], messages[trained[-1]]) else None


def last_prompt(turns: list[Turn]) -> str:
    return "".join(turn.passed for turn in turns) + turns[-1].prompt


def is_trained(message: Message, keep_empty: bool) -> bool:
    if message["role"] != "assistant" or is_masked(message):
        return False
    return bool(keep_empty or message.get("tool_calls") or message["content"].strip() or split_reasoning(message)[0])


def write_turns(tokenizer: Tokenizer, prompt: str | Messages, answer: str | Messages, keep_empty: bool) -> list[Turn]:
    if isinstance(prompt, str):
        assert isinstance(answer, str)
        return [Turn(prompt, answer, is_chat=False)] if answer.strip() or keep_empty else []
    assert not isinstance(answer, str)
    trained = [index for index, message in enumerate(answer, len(prompt)) if is_trained(message, keep_empty)]
    if not trained:
        return []
    messages = adapt(tokenizer, prompt + answer)
    turns = None
    if len(trained) > FEW_TURNS:
        with contextlib.suppress(UserError):  # a template may refuse a chat without its middle, and accept the whole
            turns = write_long_chat(tokenizer, messages, trained)
    turns = turns or [write_turn(tokenizer, messages[:index], messages[index]) for index in trained]
    missing = missing_from_prompt(messages[: trained[-1]], last_prompt(turns))
    return [*turns[:-1], turns[-1]._replace(missing=(*turns[-1].missing, *missing))]


def join_turns(parts: Parts, turns: list[Turn]) -> Iterator[Sequence]:
    """A turn goes on in the last sequence if its prompt starts with all of that. Otherwise it starts a new one."""
    ids: list[int] = []
    trained: list[bool] = []
    passed = 0  # how many of the last sequence's ids come before this turn's `prompt`
    for turn in turns:
        passed += len(parts.encode(turn.passed)) if turn.passed else 0
        prompt = prompt_ids(parts, turn)
        answer = terminated(parts.tokenizer, continuation(parts, turn.prompt, turn.answer))
        if not is_prefix(ids[passed:], prompt):
            yield Sequence(ids, trained)
            ids, trained = ids[:passed], [False] * passed
        new = prompt[len(ids) - passed :]
        ids += new + answer
        trained += [False] * len(new) + [True] * len(answer)
    if ids:
        yield Sequence(ids, trained)


def encode_answer(
    tokenizer: Tokenizer, prompt: str | Messages, answer: str | Messages, keep_empty: bool
) -> list[Sequence]:
    """Plain text stays plain. A chat is one sequence, or one a turn where the template rewrites earlier turns."""
    return list(join_turns(Parts(tokenizer), write_turns(tokenizer, prompt, answer, keep_empty)))
