from typing import Any

from _moved import moved
from config import Source
from flatlm.text import forms

moved(__name__, "flatlm.text.forms", "flatlm.text.messages")
RELEASED_FORMS = {"chats": "sft", "pairs": "dpo", "groups": "grpo", "prompts": "prompt"}
NEEDS = {RELEASED_FORMS[form]: columns for form, columns in forms.NEEDS.items()}


def first_of(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def find_prompt(row: dict[str, Any]) -> Any:
    return forms.find_prompt(dict(row))


def recognise(fields: dict[str, Any], source: Source, form: str) -> forms.Exchange | None:
    record = forms.unnested(forms.renamed(fields, source))[0]
    return forms.take_exchange(record, {old: new for new, old in RELEASED_FORMS.items()}.get(form, form))
