"""data.row_rules=1: a run that began under the older rules goes on with the rows that it had.

Besides what is here, those rules read a mapped column again under its own name, and took no number for a label.
"""

from typing import Any

from flatlm.common.errors import UserError
from flatlm.posttrain.chat import formats
from flatlm.posttrain.chat.messages import is_call
from flatlm.posttrain.chat.template_probe import find_conventions
from flatlm.tokenizer import Tokenizer


def refuse_newly_readable(row: dict[str, Any], form: str, tokenizer: Tokenizer) -> None:
    """These rows were dropped, and training on them would move all the others."""
    lists = [value for value in row.values() if isinstance(value, list)]
    messages = [message for value in lists for message in value if isinstance(message, dict)]
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    rewards = row["rewards"] if isinstance(row.get("rewards"), list) else map(row.get, formats.SCORES)
    has_text_scores = form == "groups" and any(isinstance(reward, str) for reward in rewards)
    has_calls = any(message.get("tool_calls") or message.get("from") == "function_call" for message in messages)
    needs_null = has_calls and find_conventions(tokenizer, tokenizer.chat_template).null_content
    if any(map(is_call, parts)) or has_text_scores or needs_null:
        raise UserError("data.row_rules=1 cannot read this row")


def without_loss_weights(answer: Any) -> Any:
    if isinstance(answer, str):
        return answer
    return [{name: value for name, value in message.items() if name != "loss_weight"} for message in answer]
