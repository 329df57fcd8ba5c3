from typing import Any

from _moved import moved, old_arguments
from config import Source
from flatlm.text import forms

moved(__name__, "flatlm.text.forms")
RELEASED_FORMS = {"chats": "sft", "pairs": "dpo", "groups": "grpo", "prompts": "prompt"}
NEEDS = {RELEASED_FORMS[form]: columns for form, columns in forms.NEEDS.items()}
first_of = old_arguments(forms.first_of, row="record")
find_prompt = old_arguments(forms.find_prompt, row="record")


def recognise(fields: dict[str, Any], source: Source, form: str) -> forms.Exchange | None:
    return forms.recognise(fields, source, {old: new for new, old in RELEASED_FORMS.items()}.get(form, form))
