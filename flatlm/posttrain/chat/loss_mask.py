"""Turns a conversation into token ids and a loss mask, without needing generation markers in the chat template.

An assistant's turn is the text that the template adds when the message is appended to its generation prompt. Training
therefore sees each completion after exactly the tokens that precede it during generation.

There are two stages, so that many chats can be tokenized together between them: `write_turns` renders text, and
`join_turns` builds token sequences.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from config import DataConfig
from flatlm.common.errors import UserError
from flatlm.dataset.examples import Sequence
from flatlm.posttrain.chat import template
from flatlm.posttrain.chat.messages import REASONING, Message, Messages, as_messages, split_reasoning
from flatlm.posttrain.chat.template import QUESTION, REPLY, render
from flatlm.tokenizer import Tokenizer, marker_pattern

FEW_TURNS = 8  # Up to this many turns, `write_long_chat` is no faster than rendering each turn's whole prompt.
TRAIN_MARKS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight")  # 1 to train, 0 not to


class Turn(NamedTuple):
    """Holds the rendered text of one assistant turn, and of the prompt before it."""

    prompt: str
    answer: str
    is_chat: bool = True
    passed: str = ""  # in a long chat, the start of the previous turn's `prompt`, which this turn's omits
    missing: tuple[str, ...] = ()  # what the template did not write


def set_template(tokenizer: Tokenizer, data: DataConfig) -> None:
    """Choose the template, check that it works, and learn which token ends a turn."""
    if tokenizer.eos is None:
        raise UserError(
            "this model's character vocabulary has no end token, so the model cannot learn to end its turn. Pretrain "
            "on several documents, or with data.tokenizer=byte"
        )
    tokenizer.chat_template = template.choose_template(tokenizer, data)
    try:
        if not (reply := render(tokenizer, [QUESTION, REPLY])).strip():
            raise UserError("it renders empty text. Set data.chat_template to a Jinja template, or to `default`")
    except UserError as error:
        raise UserError(f"{data.chat_template or 'the chat template'} fails on a one-turn chat: {error}") from None
    ending = reply.rpartition(REPLY["content"])[2].lstrip()  # The token that closes a turn must stop generation.
    tokenizer.stop_ids |= {i for i in tokenizer.special_ids if ending.startswith(tokenizer.decode([i], special=True))}


def write_prompt(tokenizer: Tokenizer, prompt: str | Messages, is_whole: bool = False) -> Turn:
    """Render a prompt. A chat that `is_whole` is for a reward model to judge, so it gets no generation prompt."""
    if isinstance(prompt, str):
        return Turn(prompt, "", is_chat=False)
    messages = template.adapt(tokenizer, as_messages(prompt, "user"))
    text = render(tokenizer, messages, prompt=not is_whole)
    return Turn(text, "", missing=template.missing_from_prompt(messages, text))


def write_turn(tokenizer: Tokenizer, history: Messages, message: Message) -> Turn:
    history = history or [{"role": "system", "content": ""}]  # Templates need a first message.
    before = render(tokenizer, history, prompt=True)
    after = render(tokenizer, [*history, message])
    if after.startswith(before):
        turn = Turn(before, after[len(before) :])
    else:
        turn = write_diverging_turn(tokenizer, history, message, before, after)
    # An omitted reply or call is an error. Omitted reasoning, or text beside a call, is left to data.allow_omissions.
    reasoning, content = split_reasoning(message)
    has_reasoning = not reasoning or turn.answer.count(reasoning) > content.count(reasoning)
    has_content = template.is_written(content, turn.answer)
    if calls := message.get("tool_calls"):
        without_last = template.try_render(tokenizer, [*history, message | {"tool_calls": calls[:-1]}])
        if after == without_last or not template.has_calls(calls, turn.answer):
            raise template.cannot_hold("this tool call")
    elif not (has_content if content.strip() else has_reasoning):
        raise template.cannot_hold("the assistant's turn")
    written = {"the reasoning": has_reasoning, "the text beside a tool call": has_content}
    return turn._replace(missing=tuple(what for what, is_there in written.items() if not is_there))


def write_diverging_turn(tokenizer: Tokenizer, history: Messages, message: Message, before: str, after: str) -> Turn:
    """Write a turn whose prompt is not the start of the finished chat, as when it opens or skips the reasoning."""
    head, found, _ = render(tokenizer, [*history, REPLY]).rpartition(REPLY["content"])
    if not found:
        raise template.cannot_hold("the assistant's turn")
    reasoning, content = split_reasoning(message)
    opens_reasoning = before.rstrip().endswith("<think>")
    if opens_reasoning or not after.startswith(head):
        bare = {name: value for name, value in message.items() if name not in REASONING}
        after = render(tokenizer, [*history, bare | {"content": message["content"] and content}])
    if not after.startswith(head):  # A call has a heading of its own, so the prompt is the two texts' common start.
        shared = re.sub(r"[<\[][^\s>\]]*$", "", os.path.commonprefix([before, after]))  # Drop half a marker.
        if not template.is_written(history[-1]["content"], shared):
            raise template.cannot_hold("this turn after its prompt")
        return Turn(shared, after[len(shared) :])
    answer = after[len(head) :].lstrip()
    if opens_reasoning:  # The prompt ends inside the <think> block, so the model must learn to close it.
        return Turn(before, f"{reasoning}\n</think>\n\n{answer}")
    return Turn(before, answer)


def write_long_chat(tokenizer: Tokenizer, messages: Messages, trained: list[int]) -> list[Turn] | None:
    """Write the turns in linear time. Return None unless each prompt is the one before it with a new ending.

    Each turn is rendered without the middle of the chat, to see what it adds. The parts must sum to the last prompt.
    """
    parts = Parts(tokenizer)
    turns = [write_turn(tokenizer, messages[:index], messages[index]) for index in trained[:2]]
    opening = messages[: trained[1]]  # The first turn's prompt is not used, since it may have no user's message.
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
    if message["role"] != "assistant":
        return False
    for name in (*TRAIN_MARKS, "masked"):
        if (mark := message.get(name, 0)) not in (0, 1):
            raise UserError(
                f"a message's {name} is {mark!r:.20}, but a turn is either trained on or not. Set it to 0 or 1"
            )
    if message.get("masked") or not all(message.get(name, 1) for name in TRAIN_MARKS):
        return False
    return bool(keep_empty or message.get("tool_calls") or message["content"].strip() or split_reasoning(message)[0])


def write_turns(tokenizer: Tokenizer, prompt: Any, answer: Any, keep_empty: bool) -> list[Turn]:
    """Write each turn of `answer` that is trained. `prompt` and `answer` are both plain text, or both messages."""
    if isinstance(prompt, str):
        return [Turn(prompt, answer, is_chat=False)] if answer.strip() or keep_empty else []
    trained = [index for index, message in enumerate(answer, len(prompt)) if is_trained(message, keep_empty)]
    if not trained:
        return []
    messages = template.adapt(tokenizer, prompt + answer)
    turns = None
    if len(trained) > FEW_TURNS:
        with contextlib.suppress(UserError):  # A template may accept a chat, but refuse it without its middle.
            turns = write_long_chat(tokenizer, messages, trained)
    turns = turns or [write_turn(tokenizer, messages[:index], messages[index]) for index in trained]
    missing = template.missing_from_prompt(messages[: trained[-1]], last_prompt(turns))
    return [*turns[:-1], turns[-1]._replace(missing=turns[-1].missing + missing)]


@functools.lru_cache(maxsize=8)
def stop_pattern(tokenizer: Tokenizer, stop_ids: frozenset[int]) -> re.Pattern[str]:
    """Return a pattern for the stop tokens that the tokenizer always recognises, whatever text precedes them."""
    added = tokenizer.backend.get_added_tokens_decoder()
    inner_characters = {character for token in added.values() for character in token.content[1:]}
    fussy = [token.content for token in added.values() if token.lstrip or token.single_word]
    stops = [added[i].content for i in stop_ids if i in added and not added[i].normalized]
    stops = [stop for stop in stops if stop[0] not in inner_characters]  # Another token could overlap these.
    return marker_pattern(stop for stop in stops if not any(text.startswith(stop) for text in fussy))


class Parts:
    """Encodes texts that repeat each other, as a chat's prompts do. It caches each part, so use one for each batch.

    A tokenizer encodes what lies between its added tokens separately, so a cut before a stop token changes no id.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str] = ()) -> None:
        """Encode `texts` now, on all cores. Characters and bytes wait: they use one core, and errors need a record."""
        self.tokenizer = tokenizer
        self.stops = stop_pattern(tokenizer, frozenset(tokenizer.stop_ids))
        parts = [] if tokenizer.kind in ("char", "byte") else [*{part for text in texts for part in self.split(text)}]
        self.ids = dict(zip(parts, tokenizer.merge_all(parts), strict=True)) if parts else {}

    def split(self, text: str) -> list[str]:
        cuts = [0, *[stop.start() for stop in self.stops.finditer(text)], len(text)]
        return [text[start:end] for start, end in itertools.pairwise(cuts)]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self.split(text):
            if part not in self.ids:
                self.ids[part] = self.tokenizer.encode(part)
            ids += self.ids[part]
        return ids

    def continuation(self, before: str, text: str) -> list[int]:
        """Encode `text` where it follows `before`, without a token that straddles the two."""
        head, whole = self.encode(before), self.encode(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else encode_inside(self.tokenizer, text)


def encode_inside(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode text that continues other text, without the space that SentencePiece adds at the start of a text."""
    for anchor in "\n0" if tokenizer.adds_space else "":
        head = tokenizer.encode(anchor)
        whole = tokenizer.encode(anchor + text)
        if whole[: len(head)] == head:
            return whole[len(head) :]
    return tokenizer.encode(text)


def prompt_ids(parts: Parts, turn: Turn, is_whole: bool = False) -> list[int]:
    """Encode a turn's prompt. Plain text gets BOS, and also EOS if it `is_whole`. A chat template writes its own."""
    if turn.is_chat:
        return parts.encode(turn.prompt)
    ids, eos = parts.tokenizer.as_prompt(parts.encode(turn.prompt)), parts.tokenizer.eos
    return [*ids, eos] if is_whole and eos is not None and eos != ids[-1] else ids


def encode_prompt(tokenizer: Tokenizer, prompt: str | Messages, is_whole: bool = False) -> list[int]:
    return prompt_ids(Parts(tokenizer), write_prompt(tokenizer, prompt, is_whole), is_whole)


def terminated(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Return the ids up to the last stop token, which is added if there is none."""
    stops = [index for index, i in enumerate(ids) if i in tokenizer.stop_ids]
    ends_there = stops and not tokenizer.decode(ids[stops[-1] + 1 :]).strip()
    return ids[: stops[-1] + 1] if ends_there else [*ids, tokenizer.eos]  # type: ignore[list-item]


def join_turns(parts: Parts, turns: list[Turn]) -> Iterator[Sequence]:
    """Yield sequences with their loss masks. A turn joins the current sequence if its prompt starts with all of it."""
    ids: list[int] = []
    trained: list[bool] = []
    passed = 0  # how many of the last sequence's ids come before this turn's `prompt`
    for turn in turns:
        passed += len(parts.encode(turn.passed)) if turn.passed else 0
        prompt = prompt_ids(parts, turn)
        answer = terminated(parts.tokenizer, parts.continuation(turn.prompt, turn.answer))
        if ids[passed:] != prompt[: len(ids) - passed]:
            yield Sequence(ids, trained)
            ids, trained = ids[:passed], [False] * passed
        new = prompt[len(ids) - passed :]
        ids += new + answer
        trained += [False] * len(new) + [True] * len(answer)
    if ids:
        yield Sequence(ids, trained)
