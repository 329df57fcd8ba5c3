"""Recognises the forms that instruction, chat and preference data come in, as a prompt and its answers."""

import json
import math
from typing import Any, NamedTuple

from config import Source
from flatlm.common.console import UserError
from flatlm.text.chat import Messages

ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}
CONVERSATIONS = ("messages", "conversations", "conversation")
COMPLETIONS = ("completion", "output", "response", "answer")
COLUMNS = {*CONVERSATIONS, *COMPLETIONS, "prompt", "instruction", "input", "question", "system", "history"}
COLUMNS |= {"chosen", "rejected", "responses", "rewards"}
NEEDS = {
    "chats": "messages, conversations, instruction and output, question and answer, or prompt and completion",
    "pairs": "chosen and rejected",
    "groups": "prompt, responses and rewards",
    "prompts": "prompt, question, instruction or messages",
}


class Exchange(NamedTuple):
    """All plain text, or all messages."""

    prompt: str | Messages
    answers: list[Any]  # none for a prompt alone, one for SFT, chosen and rejected for DPO, a group for GRPO
    rewards: list[float]


def renamed(fields: dict[str, Any], source: Source) -> dict[str, Any]:
    """The columns that we know, under our names, however their case was saved."""
    lower = {name.strip().lower(): value for name, value in fields.items()}
    for theirs in (source.columns or {}).values():
        if theirs.lower() not in lower:
            raise UserError(f"there is no field {theirs}, only {', '.join(fields)}. Correct data.columns")
    return lower | {ours: lower[theirs.lower()] for ours, theirs in (source.columns or {}).items()}


def structured(value: Any) -> Any:
    """A table can hold a list only as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        return value


def maybe_messages(value: Any) -> Any:
    """Messages that were saved as JSON text. Any other text stays text, JSON or not."""
    parsed = structured(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    is_message = isinstance(first, dict) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})
    return parsed if is_message else value


def as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(part["text"] for part in value)
    if isinstance(value, list | dict):
        raise UserError(f"expected text, not {value!r:.60}")
    return "" if value is None else str(value)


def as_messages(value: Any, role: str) -> Messages:
    if not isinstance(value, list | dict):
        return [{"role": role, "content": as_text(value)}]
    messages = []
    for message in value if isinstance(value, list) else [value]:
        fields = {k.lower(): v for k, v in message.items() if v is not None} if isinstance(message, dict) else {}
        speaker = str(fields.pop("role", None) or fields.pop("from", None)).lower()
        if speaker not in ROLES or not ({"content", "value", "tool_calls"} & {k.lower() for k in message}):
            raise UserError(f"{message!r:.80} is not a message. It needs `content` and a role of: {', '.join(ROLES)}")
        content = as_text(fields.pop("content", None) or fields.pop("value", None))
        messages.append(fields | {"role": ROLES[speaker], "content": content})
    return messages


def first_of(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def find_prompt(record: dict[str, Any]) -> str | Messages | None:
    """A `prompt` string is plain text to continue. An instruction or a question is a user's turn."""
    if record.get("prompt") is not None and not first_of(record, ("instruction",)):
        if isinstance(record["prompt"], list | dict):
            return as_messages(record["prompt"], "user")
        return "\n\n".join(as_text(record[name]) for name in ("prompt", "input") if record.get(name))
    if asked := [as_text(record.get(name)) for name in ("instruction", "question", "input") if record.get(name)]:
        earlier = [
            m for q, a in record.get("history") or [] for m in as_messages(q, "user") + as_messages(a, "assistant")
        ]
        return earlier + as_messages("\n\n".join(asked), "user")
    conversation = first_of(record, CONVERSATIONS)
    return None if conversation is None else as_messages(structured(conversation), "user")


def without_last_answer(messages: Messages) -> Messages:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def shared_start(a: Any, b: Any) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def preference(prompt: str | Messages | None, chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    if isinstance(chosen, list | dict) or isinstance(rejected, list | dict):
        chosen, rejected = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
        if chosen and chosen[0]["role"] != "assistant":  # whole conversations, which share the prompt
            shared = shared_start(chosen, rejected)
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
    elif prompt is None:
        chosen, rejected = as_text(chosen), as_text(rejected)
        shared = max(chosen.rfind(space, 0, shared_start(chosen, rejected)) for space in " \n")
        return chosen[: max(shared, 0)], [chosen[max(shared, 0) :], rejected[max(shared, 0) :]]
    return without_last_answer(prompt) if isinstance(prompt, list) else prompt, [chosen, rejected]


def group_rewards(responses: Any, rewards: Any) -> list[float]:
    if not (isinstance(responses, list) and isinstance(rewards, list) and len(responses) == len(rewards)):
        raise UserError("responses and rewards must be lists of the same length")
    if not all(isinstance(reward, int | float) and math.isfinite(reward) for reward in rewards):
        raise UserError(f"rewards must be finite numbers, not {rewards!r:.60}")
    return [float(reward) for reward in rewards]


def recognise(fields: dict[str, Any], source: Source, form: str) -> Exchange | None:
    """The record as `form`, a key of NEEDS. None if it has the columns but they are empty."""
    record = {name: maybe_messages(value) for name, value in renamed(fields, source).items()}
    prompt, rewards = find_prompt(record), []
    has_prompt = bool({"prompt", "instruction", "question", "input", *CONVERSATIONS} & record.keys())
    answers: list[Any]
    if form == "chats" and set(CONVERSATIONS) & record.keys() and (first_of(record, CONVERSATIONS) or not prompt):
        prompt, answers = [], [as_messages(structured(first_of(record, CONVERSATIONS) or []), "user")]
        if answers[0] == without_last_answer(answers[0]) and record.get("chosen"):
            answers[0] += as_messages(record["chosen"], "assistant")
    elif form == "chats" and has_prompt and set(COMPLETIONS) & record.keys():
        answers = [first_of(record, COMPLETIONS)]
    elif form in ("chats", "pairs") and {"chosen", "rejected"} <= record.keys():
        prompt, answers = preference(prompt, record["chosen"], record["rejected"])
        answers = answers[:1] if form == "chats" else answers
    elif form == "groups" and has_prompt and {"responses", "rewards"} <= record.keys():
        answers = structured(record["responses"]) or []
        rewards = group_rewards(answers, structured(record["rewards"]) or [])
    elif form == "groups" and {"chosen", "rejected", "score_chosen", "score_rejected"} <= record.keys():
        prompt, answers = preference(prompt, record["chosen"], record["rejected"])
        rewards = group_rewards(answers, [record["score_chosen"], record["score_rejected"]])
    elif form == "prompts" and has_prompt:
        prompt, answers = (without_last_answer(prompt) if isinstance(prompt, list) else prompt) or None, []
    else:
        raise UserError(
            f"this objective needs {NEEDS[form]}, but the row has only: {', '.join(fields)}. "
            "Map other names with data.columns, such as {prompt: query}"
        )
    if prompt is None:
        return None
    has_messages = any(isinstance(part, list | dict) for part in (prompt, *answers))
    if not has_messages and not record.get("system"):
        return Exchange(prompt, [as_text(answer) for answer in answers], rewards)
    system = as_messages(record["system"], "system") if record.get("system") else []
    return Exchange(system + as_messages(prompt, "user"), [as_messages(a, "assistant") for a in answers], rewards)
