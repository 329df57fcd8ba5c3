"""Reads records in common formats (OpenAI messages, ShareGPT, Alpaca, TRL and others) as a prompt and its completions.

The functions here remove each column from the record as they use it, so the remaining columns are the unused ones.
"""

import contextlib
import itertools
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
PAIRS = [("preferred_output", "non_preferred_output"), ("chosen_messages", "rejected_messages")]  # chosen, rejected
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
DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # It matches a spreadsheet's 8,5, but not 1,000, which is ambiguous.
ANSWER_HEADING = re.compile(r"\n(### )?(assistant|response):", re.IGNORECASE)  # in a transcript, such as hh-rlhf's


class Exchange(NamedTuple):
    """Holds a prompt and its completions. Either all of them are plain text, or all are lists of messages."""

    prompt: str | Messages
    answers: list[Any]  # none for a prompt alone, one for SFT, chosen and rejected for DPO, a group for GRPO
    rewards: list[float]  # a group's rewards, a KTO label as 1 or 0, or the margin of a reward model's pair


def unnested(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return flat records. OpenAI's preference files nest a chat under `input`, and Self-Instruct has `instances`."""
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
    """Remove and return the first of these columns that holds something."""
    return next((record.pop(name) for name in names if not is_empty(record.get(name))), None)


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [])


def take_texts(record: dict[str, Any], *names: str) -> str:
    """Remove these columns and any passage, and return them joined as paragraphs."""
    texts = [as_text(record.pop(name)) for name in names if not is_empty(record.get(name))]
    for name in PASSAGES if texts else ():
        passages: Any = record.get(name) if isinstance(record.get(name), list) else [record.get(name)]
        if passages and all(passage and isinstance(passage, str) for passage in passages):
            texts += [passage for passage in passages if passage not in texts[0]]  # The prompt may quote it already.
            del record[name]
    return "\n\n".join(texts)


class Labels:
    """Lets SFT skip the completions that KTO's data labels as bad, and notices if a label of 0 is a class instead."""

    def __init__(self) -> None:
        self.rows = 0
        self.answers: dict[bool | None, str | None] = {}  # each verdict's answer, or None once its answers differ

    def take(self, record: dict[str, Any], numbers_count: bool) -> bool:
        """Count the record's label, and return whether to train on it. Any label but 0 or 1 has the verdict None."""
        if not (name := next((name for name in LABELS if not is_empty(record.get(name))), None)):
            return True
        label = str(record[name]).strip().lower()
        verdict = VERDICTS.get(label) if numbers_count or label in ("true", "false") else None
        if numbers_count:
            answer = next(filter(None, map(record.get, (*COMPLETIONS, "chosen", *CONVERSATIONS))), None)
            self.add(1, {verdict: str(answer[-1] if isinstance(answer, list) else answer)})
        if verdict is not None:
            del record[name]
        return verdict is not False

    def add(self, rows: int, answers: dict[bool | None, str | None]) -> None:
        self.rows += rows
        for verdict, answer in answers.items():
            self.answers[verdict] = answer if self.answers.get(verdict, answer) == answer else None

    def refuse_classes(self, source: Source) -> None:
        """Raise an error if the labels are classes: they take other values too, or each has only one completion."""
        names_them = self.rows >= 10 and True in self.answers and None not in self.answers.values()
        if False in self.answers and (None in self.answers or names_them):
            advice = setting(source, "columns", (source.columns or {}) | dict.fromkeys(LABELS))
            raise UserError(
                f"records with a label of 0 or false are not trained on, but the labels of {source.name} look like "
                f"classes. To train on every record, hide the labels: {advice}"
            )


def take_history(record: dict[str, Any]) -> Messages:
    """Read the earlier turns, which are messages, or pairs of a question and its answer."""
    turns = structured(take(record, "history")) or []
    if all(isinstance(turn, dict) for turn in turns):
        return as_messages(turns, "user")
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise UserError(f"history must be a list of [question, answer] pairs, not {turns!r:.60}")
    return [m for question, answer in turns for m in as_messages(question, "user") + as_messages(answer, "assistant")]


def take_conversation(record: dict[str, Any]) -> Messages:
    conversation = structured(take(record, *CONVERSATIONS) or [])
    if isinstance(conversation, str) and conversation.lstrip().startswith("[{"):
        raise UserError(f"the conversation {conversation!r:.60} is not valid JSON. Check whether it was cut short")
    return as_messages(conversation, "user")


def find_prompt(record: dict[str, Any]) -> str | Messages | None:
    """Take the prompt. A `prompt` string is plain text to continue, and an instruction or question is a user's turn."""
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
    """Parse a completion that was saved as the text of messages, but only if one of them is the assistant's."""
    parsed = maybe_messages(value)
    if parsed is value or any(message["role"] == "assistant" for message in as_messages(parsed, "assistant")):
        return parsed
    return value


def without_last_answer(prompt: Any) -> Any:
    return prompt[:-1] if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant" else prompt


def shared_length(a: Any, b: Any) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def take_pair(record: dict[str, Any]) -> tuple[Any, list[Any]]:
    prompt = find_prompt(record)
    chosen, rejected = maybe_answer(record.pop("chosen")), maybe_answer(record.pop("rejected"))
    if isinstance(chosen, list | dict) or isinstance(rejected, list | dict):
        chosen, rejected = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
        if chosen and chosen[0]["role"] != "assistant":  # Both are whole chats, whose common start is the prompt.
            shared = shared_length(chosen, rejected)
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
    elif prompt is None:
        chosen, rejected = as_text(chosen), as_text(rejected)
        shared = max(0, *(chosen.rfind(space, 0, shared_length(chosen, rejected)) for space in " \n"))
        return chosen[:shared], [chosen[shared:], rejected[shared:]]
    return without_last_answer(prompt), [chosen, rejected]


def take_chosen(record: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Read a pair for SFT. In a transcript, the prompt ends at the last heading, even if both replies open alike."""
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
        return [], [take_system(record) + prompt + as_messages(answer, "assistant")]  # Earlier turns are trained too.
    return prompt, [answer]


def take_system(record: dict[str, Any]) -> Messages:
    system = take(record, *SYSTEMS)
    return as_messages(system, "system") if system else []


def as_numbers(cells: list[Any], column: str) -> list[float]:
    """Read rewards or a margin. In a CSV file, a number is text."""
    with contextlib.suppress(TypeError, ValueError):
        cells = [DECIMAL_COMMA.sub(".", c).replace("\N{MINUS SIGN}", "-") if isinstance(c, str) else c for c in cells]
        if all(map(math.isfinite, numbers := list(map(float, cells)))):
            return numbers
    raise UserError(f"{column} must hold finite numbers such as 8.5, not {cells!r:.60}")


def take_labelled(record: dict[str, Any]) -> list[Exchange]:
    """Read one completion with its label, for KTO. A pair gives a good one and a bad one."""
    if not record.keys() & {*LABELS}:
        if not record.keys() >= {"chosen", "rejected"}:
            raise lacking("labelled", record)
        pairs = take_exchanges(record, "pairs")
        return [Exchange(prompt, [pair[i]], [1.0 - i]) for prompt, pair, _ in pairs for i in (0, 1)]
    label = take(record, *LABELS)
    if (verdict := VERDICTS.get(str(label).strip().lower())) is None:
        raise UserError(f"the label is {label!r:.40}. It must be true, false, 1 or 0")
    if not (exchanges := take_exchanges(record, "chats")):
        return []
    prompt, [answer], _ = exchanges[0]
    if not prompt and isinstance(answer, list):  # In a whole conversation, the label judges the last turn.
        prompt, answer = answer[:-1], answer[-1:]
    return [Exchange(prompt, [answer], [float(verdict)])]


def lacking(form: str, record: dict[str, Any]) -> UserError:
    return MissingColumnError(
        f"this objective needs {NEEDS[form]}, but the record has only: {listed(record)}. Map your column names with "
        f"data.columns, such as {{prompt: query}}"
    )


def take_exchanges(record: dict[str, Any], form: str) -> list[Exchange]:
    """Read the record as `form`, a key of NEEDS. Return nothing if it has the columns but they are empty."""
    if form == "labelled":
        return take_labelled(record)
    names = set(record)
    filled = {name for name, value in record.items() if not is_empty(value)}
    has_prompt = bool(names & {*PROMPTS})
    is_conversation = filled & {*CONVERSATIONS} or (names & {*CONVERSATIONS} and not filled & {*PROMPTS})
    prompt: Any
    rewards: Any = []
    if form == "chats" and is_conversation:
        messages = take_conversation(record)
        if messages == without_last_answer(messages) and (answer := take(record, "chosen")):
            messages += as_messages(maybe_answer(answer), "assistant")
        prompt, answers = [], [messages]
    elif form == "chats" and has_prompt and names & {*COMPLETIONS}:
        prompt, answers = take_completion(record)
    elif form in ("chats", "pairs", "ranked") and names >= {"chosen", "rejected"}:
        prompt, answers = take_chosen(record) if form == "chats" else take_pair(record)
    elif form == "groups" and has_prompt and names >= {"responses", "rewards"}:
        prompt = find_prompt(record)
        answers, rewards = structured(record.pop("responses")) or [], structured(record.pop("rewards")) or []
        if not (isinstance(answers, list) and isinstance(rewards, list) and len(answers) == len(rewards)):
            raise UserError("responses and rewards must be lists of the same length")
    elif form == "groups" and names >= {"chosen", "rejected", *SCORES}:
        prompt, answers = take_pair(record)
        rewards = [record.pop(name) for name in SCORES]
    elif form == "prompts" and has_prompt:
        prompt, answers = without_last_answer(find_prompt(record)) or None, []
    else:
        raise lacking(form, record)
    rewards = as_numbers(rewards, "rewards")
    return [] if prompt is None else [completed(prompt, answers, rewards, record)]


def completed(prompt: Any, answers: list[Any], rewards: list[float], record: dict[str, Any]) -> Exchange:
    """Add the record's system prompt and tools. If there are any, or any part is messages, every part becomes so."""
    system = take_system(record)
    as_json = [name for name in TOOLS if str(record.get(name)).lstrip().startswith(("[", "{"))]  # The rest is prose.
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


def take_options(record: dict[str, Any], answer: str) -> list[str]:
    """Return the lines that show a multiple-choice question's options, such as "A. Paris", labelled as `answer` is."""
    letters = list(itertools.takewhile(record.__contains__, string.ascii_lowercase))
    if len(letters) > 1 and answer.lower() in letters:  # Each option has a column of its own.
        return [f"{letter.upper()}. {text}" for letter in letters if not is_empty(text := record.pop(letter))]
    for name in CHOICES:
        if len(options := labelled_options(structured(record.get(name)))) > 1:
            del record[name]
            if answer.isdecimal() and not any(answer in option for option in options):  # It is an index, as in MMLU.
                if int(answer) >= len(options):
                    raise UserError(
                        f"the answer {answer} is not an index of the {len(options)} options in {name}, which are "
                        "counted from 0. Give the answer as a letter"
                    )
                return [f"{number}. {text}" for number, (_, text) in enumerate(options)]
            is_lettered = all(text.lstrip("(").startswith((f"{a}.", f"{a})", f"{a}:")) for a, text in options)
            return [text if is_lettered else f"{label}. {text}" for label, text in options]
    return [record.pop("choices")] if isinstance(record.get("choices"), str) and record["choices"] else []


def with_options(exchange: Exchange, options: list[str]) -> Exchange:
    """Add the options to a plain prompt, or to a chat's last user turn, unless they are there already."""

    def words(text: str) -> str:
        return " " + " ".join(re.findall(r"\w+", text)) + " "

    def extended(text: str, ending: str = "") -> str:
        is_shown = all(words(option) in words(text) for option in options)
        return text if is_shown else "\n".join([text, *options]) + ending

    if isinstance(exchange.prompt, str):  # Without a line break, the answer would continue the last option.
        return exchange._replace(prompt=extended(exchange.prompt, "\n"))
    chats = [list(chat) for chat in ([exchange.prompt] if exchange.prompt else exchange.answers)]
    for chat in chats:
        for index in [index for index, message in enumerate(chat) if message["role"] == "user"][-1:]:
            chat[index] = chat[index] | {"content": extended(chat[index]["content"])}
    return exchange._replace(prompt=chats[0]) if exchange.prompt else exchange._replace(answers=chats)
