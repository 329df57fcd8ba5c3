"""Recognises dataset formats (OpenAI messages, ShareGPT, Alpaca, TRL's and others) as a prompt and its answers.

A column is taken out of the record when it is used, so those that remain are the unused ones.
"""

import contextlib
import dataclasses
import math
import re
import string
from typing import Any, NamedTuple

from config import Source
from flatlm.common.errors import UserError
from flatlm.posttrain.chat.messages import Messages, as_messages, as_text, maybe_messages, structured, with_tools
from flatlm.sources.records import MissingColumnError, listed, setting

CONVERSATIONS = ("messages", "conversations", "conversation")
COMPLETIONS = ("completion", "output", "response", "answer")
PROMPTS = ("prompt", "instruction", "question", "input", *CONVERSATIONS)
SYSTEMS = ("system", "system_prompt", "system_message")
PASSAGES = ("context", "passage")
TOOLS = ("tools", "functions")
LABELS = ("label", "kto_tag")
CHOICES = ("choices", "options")
VERDICTS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
SCORES = ("score_chosen", "score_rejected")
PAIRS = [("preferred_output", "non_preferred_output"), ("chosen_messages", "rejected_messages")]  # by other names
COLUMNS = {*PROMPTS, *COMPLETIONS, *SYSTEMS, *PASSAGES, *TOOLS, *(name for pair in PAIRS for name in pair)}
COLUMNS |= {"history", "instances", "chosen", "rejected", "responses", "rewards"}
NEEDS = {
    "chats": "messages, conversations, instruction and output, question and answer, or prompt and completion",
    "pairs": "chosen and rejected",
    "ranked": "chosen and rejected",
    "labelled": "a label of true or false beside a prompt and its completion, or chosen and rejected",
    "groups": "prompt, responses and rewards",
    "prompts": "prompt, question, instruction or messages",
}
DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # as in a spreadsheet's 8,5. But 1,000 could be either
ANSWER_HEADING = re.compile(r"\n(### )?(assistant|response):", re.IGNORECASE)  # in a transcript, as hh-rlhf's are


class Exchange(NamedTuple):
    """All plain text, or all messages."""

    prompt: str | Messages
    answers: list[Any]  # none for a prompt alone, one for SFT, chosen and rejected for DPO, a group for GRPO
    rewards: list[float]  # of each answer of a group. A label is 1 or 0, and a reward model's pair may have its margin


def unnested(record: dict[str, Any]) -> list[dict[str, Any]]:
    """OpenAI's preference files keep the chat under `input`. Self-Instruct has several `instances` a record."""
    record = dict(record)
    for chosen, rejected in PAIRS:
        if record.keys() >= {chosen, rejected} and is_empty(record.get("chosen")):
            record |= {"chosen": record.pop(chosen), "rejected": record.pop(rejected)}
    if "chosen" in record and isinstance(chat := structured(record.get("input")), dict) and "messages" in chat:
        del record["input"]
        record |= chat
    instances = structured(record.get("instances"))
    if instances and isinstance(instances, list) and all(isinstance(instance, dict) for instance in instances):
        del record["instances"]
        return [record | instance for instance in instances]
    return [record]


def take(record: dict[str, Any], *names: str) -> Any:
    """The first of these columns that holds something."""
    return next((record.pop(name) for name in names if not is_empty(record.get(name))), None)


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [])


def take_texts(record: dict[str, Any], *names: str) -> str:
    """These columns and any passage, as paragraphs."""
    texts = [as_text(record.pop(name)) for name in names if not is_empty(record.get(name))]
    for name in PASSAGES if texts else ():
        passages: Any = record.get(name) if isinstance(record.get(name), list) else [record.get(name)]
        if passages and all(passage and isinstance(passage, str) for passage in passages):
            texts += [passage for passage in passages if passage not in texts[0]]  # a prompt may quote it already
            del record[name]
    return "\n\n".join(texts)


@dataclasses.dataclass
class Labels:
    """KTO's data holds good and bad answers alike, and SFT must skip the bad. But a 0 may also be a class."""

    rows: int = 0
    answers: dict[str, set[str]] = dataclasses.field(default_factory=dict)  # the first two of each of a few labels

    def take(self, record: dict[str, Any], numbers_count: bool) -> bool:
        """Whether the row may be trained."""
        name = next((name for name in LABELS if not is_empty(record.get(name))), None)
        label = str(record.get(name or "")).strip().lower()
        if name and numbers_count:
            answer = next(filter(None, map(record.get, (*COMPLETIONS, "chosen", *CONVERSATIONS))), None)
            value = str(int(VERDICTS[label])) if label in VERDICTS else label
            self.merge(Labels(1, {value: {str(answer[-1] if isinstance(answer, list) else answer)}}))
        if name and (label in ("true", "false") or (numbers_count and label in VERDICTS)):
            del record[name]
            return VERDICTS[label]
        return True

    def merge(self, other: "Labels") -> None:
        self.rows += other.rows
        for label, answers in other.answers.items():
            if (len(self.answers) < 4 or label == "0" or label in self.answers) and len(
                self.answers.get(label, ())
            ) < 2:
                self.answers[label] = self.answers.get(label, set()) | answers

    def refuse_classes(self, source: Source) -> None:
        """Labels are classes if they take other values too, or if each has the one answer that names it."""
        names_them = self.rows >= 10 and [len(answers) for answers in self.answers.values()] == [1, 1]
        if "0" in self.answers and (self.answers.keys() - {"0", "1"} or names_them):
            advice = setting(source, "columns", (source.columns or {}) | dict.fromkeys(LABELS))
            raise UserError(
                f"a label of 0 or false means that a row is not trained, but the labels of {source.name} look like "
                f"classes. To train every row, hide them: {advice}"
            )


def take_history(record: dict[str, Any]) -> Messages:
    """Earlier turns: pairs of a question and its answer, or messages."""
    turns = structured(take(record, "history")) or []
    if all(isinstance(turn, dict) for turn in turns):
        return as_messages(turns, "user")
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise UserError(f"history must be a list of [question, answer] pairs, not {turns!r:.60}")
    return [m for question, answer in turns for m in as_messages(question, "user") + as_messages(answer, "assistant")]


def take_conversation(record: dict[str, Any]) -> Messages:
    conversation = structured(take(record, *CONVERSATIONS) or [])
    if isinstance(conversation, str) and conversation.lstrip().startswith("[{"):
        raise UserError(f"{conversation!r:.60} is not valid JSON. It may have been cut short")
    return as_messages(conversation, "user")


def find_prompt(record: dict[str, Any]) -> str | Messages | None:
    """A `prompt` string is plain text to continue. An instruction or a question is a user's turn."""
    if record.get("prompt") is not None and not record.get("instruction"):
        if isinstance(messages := maybe_messages(record["prompt"]), list | dict):
            del record["prompt"]
            return as_messages(messages, "user")
        asked = take_texts(record, "prompt", "input")
        history = take_history(record)
        return history + as_messages(asked, "user") if history else asked
    if asked := take_texts(record, "instruction", "question", "input"):
        return take_history(record) + as_messages(asked, "user")
    return take_conversation(record) or None


def maybe_answer(value: Any) -> Any:
    """Text that spells messages is unpacked only if the assistant speaks in them."""
    parsed = maybe_messages(value)
    if parsed is value or any(message["role"] == "assistant" for message in as_messages(parsed, "assistant")):
        return parsed
    return value


def without_last_answer(messages: Messages) -> Messages:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def shared_start(a: Any, b: Any) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def preference(prompt: str | Messages | None, chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    if isinstance(chosen, list | dict) or isinstance(rejected, list | dict):
        chosen = as_messages(chosen, "assistant")
        rejected = as_messages(rejected, "assistant")
        if chosen and chosen[0]["role"] != "assistant":  # whole conversations, which share the prompt
            shared = shared_start(chosen, rejected)
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
    elif prompt is None:
        chosen = as_text(chosen)
        rejected = as_text(rejected)
        shared = max(0, *(chosen.rfind(space, 0, shared_start(chosen, rejected)) for space in " \n"))
        return chosen[:shared], [chosen[shared:], rejected[shared:]]
    return without_last_answer(prompt) if isinstance(prompt, list) else prompt, [chosen, rejected]


def take_pair(record: dict[str, Any]) -> tuple[Any, list[Any]]:
    return preference(find_prompt(record), maybe_answer(record.pop("chosen")), maybe_answer(record.pop("rejected")))


def take_chosen(record: dict[str, Any]) -> tuple[Any, list[Any]]:
    """In a transcript, the words with which both answers open belong to the answer, not to the prompt."""
    transcript = record["chosen"]
    prompt, (chosen, _) = take_pair(record)
    is_split = isinstance(prompt, str) and prompt + as_text(chosen) == transcript
    if is_split and (headings := list(ANSWER_HEADING.finditer(prompt))):
        return transcript[: headings[-1].end()], [transcript[headings[-1].end() :]]
    return prompt, [chosen]


def take_completion(record: dict[str, Any]) -> tuple[Any, list[Any]]:
    had_history = "history" in record
    may_be_packed = "completion" in record or isinstance(maybe_messages(record.get("prompt")), list)
    prompt = find_prompt(record)
    answer = take(record, *COMPLETIONS)
    if may_be_packed:
        answer = maybe_answer(answer)
    if had_history and "history" not in record and isinstance(prompt, list) and len(prompt) > 1:
        return [], [take_system(record) + prompt + as_messages(answer, "assistant")]  # its answers are trained too
    return prompt, [answer]


def take_system(record: dict[str, Any]) -> Messages:
    system = take(record, *SYSTEMS)
    return as_messages(system, "system") if system else []


def as_number(cell: Any) -> float:
    """In a CSV file, a number is text."""
    return float(DECIMAL_COMMA.sub(".", cell).replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else cell)


def group_rewards(responses: Any, rewards: Any) -> list[float]:
    if not (isinstance(responses, list) and isinstance(rewards, list) and len(responses) == len(rewards)):
        raise UserError("responses and rewards must be lists of the same length")
    with contextlib.suppress(TypeError, ValueError):
        numbers = [as_number(reward) for reward in rewards]
        if all(map(math.isfinite, numbers)):
            return numbers
    raise UserError(f"rewards must be finite numbers such as 8.5, not {rewards!r:.60}")


def take_exchanges(record: dict[str, Any], form: str) -> list[Exchange]:
    """The record as `form`, a key of NEEDS. Nothing if it has the columns but they are empty."""
    if form == "labelled":
        return take_labelled(record)
    exchange = take_exchange(record, "pairs" if form == "ranked" else form)
    return [exchange] if exchange else []


def take_labelled(record: dict[str, Any]) -> list[Exchange]:
    """One answer, with its label. A pair makes two such rows."""
    if not record.keys() & {*LABELS} and record.keys() >= {"chosen", "rejected"}:
        pair = take_exchange(record, "pairs")
        return [Exchange(pair.prompt, [answer], [1.0 - i]) for i, answer in enumerate(pair.answers)] if pair else []
    if not record.keys() & {*LABELS}:
        raise lacking("labelled", record)
    label = take(record, *LABELS)
    if (verdict := VERDICTS.get(str(label).strip().lower())) is None:
        raise UserError(f"the label is {label!r:.40}. It must be true, false, 1 or 0")
    if not (exchange := take_exchange(record, "chats")):
        return []
    prompt, [answer], _ = exchange
    if not prompt and isinstance(answer, list):  # a whole conversation, of which the label judges the last turn
        prompt, answer = answer[:-1], answer[-1:]
    return [Exchange(prompt, [answer], [float(verdict)])]


def lacking(form: str, record: dict[str, Any]) -> UserError:
    return MissingColumnError(
        f"this objective needs {NEEDS[form]}, but the row has only: {listed(record)}. "
        "Map other names with data.columns, such as {prompt: query}"
    )


def take_exchange(record: dict[str, Any], form: str) -> Exchange | None:
    names = set(record)
    filled = {name for name, value in record.items() if not is_empty(value)}
    has_prompt = bool(names & {*PROMPTS})
    is_conversation = filled & {*CONVERSATIONS} or (names & {*CONVERSATIONS} and not filled & {*PROMPTS})
    prompt: Any
    answers: list[Any]
    rewards: list[float] = []
    if form == "chats" and is_conversation:
        messages = take_conversation(record)
        if messages == without_last_answer(messages) and (answer := take(record, "chosen")):
            messages += as_messages(maybe_answer(answer), "assistant")
        prompt, answers = [], [messages]
    elif form == "chats" and has_prompt and names & {*COMPLETIONS}:
        prompt, answers = take_completion(record)
    elif form in ("chats", "pairs") and names >= {"chosen", "rejected"}:
        prompt, answers = take_chosen(record) if form == "chats" else take_pair(record)
    elif form == "groups" and has_prompt and names >= {"responses", "rewards"}:
        prompt = find_prompt(record)
        answers = structured(record.pop("responses")) or []
        rewards = group_rewards(answers, structured(record.pop("rewards")) or [])
    elif form == "groups" and names >= {"chosen", "rejected", *SCORES}:
        prompt, answers = take_pair(record)
        rewards = group_rewards(answers, [record.pop(name) for name in SCORES])
    elif form == "prompts" and has_prompt:
        prompt = find_prompt(record)
        prompt = (without_last_answer(prompt) if isinstance(prompt, list) else prompt) or None
        answers = []
    else:
        raise lacking(form, record)
    return None if prompt is None else completed(Exchange(prompt, answers, rewards), record)


def completed(exchange: Exchange, record: dict[str, Any]) -> Exchange:
    """With the record's system prompt and tools. Either of them, or any message, makes it all messages."""
    prompt, answers, rewards = exchange
    system = take_system(record)
    as_json = [name for name in TOOLS if str(record.get(name)).lstrip().startswith(("[", "{"))]  # others are prose
    tools = structured(take(record, *as_json))
    if not (system or tools or any(isinstance(part, list | dict) for part in (prompt, *answers))):
        return Exchange(prompt, [as_text(answer) for answer in answers], rewards)
    prompt = system + as_messages(prompt, "user")
    answers = [as_messages(answer, "assistant") for answer in answers]
    if prompt:
        return Exchange(with_tools(prompt, tools), answers, rewards)
    return Exchange([], [with_tools(answer, tools) for answer in answers], rewards)


def labelled_options(choices: Any) -> list[tuple[str, str]]:
    """Return each option of a list, of ARC's {label: [...], text: [...]} or of {A: ..., B: ...}, with its label."""
    if isinstance(choices, dict) and all(isinstance(choices.get(name), list) for name in ("label", "text")):
        choices = dict(zip(choices["label"], choices["text"], strict=True))
    if isinstance(choices, list) and all(isinstance(o, dict) and o.keys() >= {"label", "text"} for o in choices):
        choices = {option["label"]: option["text"] for option in choices}
    if isinstance(choices, list) and not any(isinstance(option, list | dict) for option in choices):
        letters = string.ascii_uppercase
        labels = letters if len(choices) <= len(letters) else map(str, range(len(choices)))
        choices = dict(zip(labels, choices, strict=False))
    if not isinstance(choices, dict) or any(len(str(label)) > 3 for label in choices):  # such as {temperature: 1}
        return []
    return [(str(label), str(text)) for label, text in choices.items() if text is not None]


def take_options(record: dict[str, Any]) -> list[str]:
    """Return the lines that show a multiple-choice question's options, such as "A. Paris"."""
    for name in CHOICES:
        if len(options := labelled_options(structured(record.get(name)))) > 1:
            del record[name]
            is_lettered = all(text.lstrip("(").startswith((f"{a}.", f"{a})", f"{a}:")) for a, text in options)
            return [text if is_lettered else f"{label}. {text}" for label, text in options]
    return [record.pop("choices")] if isinstance(record.get("choices"), str) and record["choices"] else []


def followed_by(question: Any, options: list[str]) -> Any:
    """Add the options to a text, or to a chat's last user turn, unless they are there already."""
    if isinstance(question, str):
        words = f" {words_of(question)} "
        is_shown = all(f" {words_of(option)} " in words for option in options)
        return question if is_shown else "\n".join([question, *options])
    last = max((i for i, message in enumerate(question) if message["role"] == "user"), default=None)
    return [m | {"content": followed_by(m["content"], options)} if i == last else m for i, m in enumerate(question)]


def words_of(text: str) -> str:
    return " ".join(re.findall(r"\w+", text))


def with_choices(exchanges: list[Exchange], record: dict[str, Any]) -> list[Exchange]:
    if not (options := take_options(record)):
        return exchanges

    def shown(exchange: Exchange) -> Exchange:
        if exchange.prompt == []:  # a whole chat
            return exchange._replace(answers=[followed_by(answer, options) for answer in exchange.answers])
        prompt = followed_by(exchange.prompt, options)
        needs_break = isinstance(prompt, str) and prompt != exchange.prompt  # or the answer would continue an option
        return exchange._replace(prompt=f"{prompt}\n" if needs_break else prompt)

    return list(map(shown, exchanges))


def with_margin(exchanges: list[Exchange], record: dict[str, Any]) -> list[Exchange]:
    """A reward model should score the chosen answer at least this much above the rejected one."""
    if (margin := take(record, "margin")) is None:
        return exchanges
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := as_number(margin)):
            return [exchange._replace(rewards=[number]) for exchange in exchanges]
    raise UserError(f"margin must be a finite number such as 0.5, not {margin!r:.60}")
