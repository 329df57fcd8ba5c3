"""How a setting is declared with its meaning, its limits, and when it applies. A plain dataclass field will also do."""

import copy
import operator
from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple, NewType

Code = NewType("Code", str)  # file.py:Name or module:Name


class When(NamedTuple):
    """When a setting has an effect. At other times, changing it gets a warning or a refusal."""

    text: str
    holds: Callable[[Any], object]  # of the whole config


def one_of(name: str, *values: str) -> When:
    """Code that the key names may read any setting, so this also holds if it names some."""
    value = operator.attrgetter(name)
    return When(f"{name} is {' or '.join(values)}", lambda config: value(config) in values or ":" in f"{value(config)}")


def is_set(name: str) -> When:
    return When(f"{name} is set", operator.attrgetter(name))


def key(default: Any, meaning: str, when: When | None = None, **limits: float) -> Any:
    """Declare a setting. Its limits are any of `ge`, `gt`, `le` and `lt`, as in pydantic."""
    metadata = {"meaning": meaning, "when": when, "limits": limits}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
