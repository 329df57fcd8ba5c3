"""Equal cost, for `--vary` and `--against` alike: the budget that a variant gets, and the check that it kept to it.

`equal` is the value of --equal: tokens, flops, time or nothing.
"""

import math
from typing import Any, NamedTuple

from flatlm.common.errors import UserError

TOLERANCE = 0.05  # chats and documents vary in length, so equal budgets give only nearly equal tokens


def equal_budget(plan: dict[str, Any], baseline: dict[str, Any], equal: str) -> dict[str, Any]:
    """Return the settings that give `plan` the baseline's cost. Both are dry runs' plans, with their `minutes`."""
    if equal == "nothing":
        return {}
    if baseline["minutes"]:
        if equal == "flops":
            raise UserError("--equal flops needs a budget in steps or tokens, not in minutes. Set train.max_steps")
        return {"train.minutes": baseline["minutes"]}
    if math.isnan(ratio := baseline[equal] / plan[equal]):
        raise UserError("--equal flops needs FLOPs that can be counted. Give the model a method flops_per_token()")
    steps = max(1, round(plan["steps"] * ratio))
    return {"train.max_steps": steps} if steps != plan["steps"] or plan["minutes"] else {}


class Cost(NamedTuple):
    """What a finished run has spent. It can differ from the plan: an objective may draw batches of its own size."""

    tokens: float
    tokens_per_step: float
    flops_per_token: float


def unequal_cost(run: Cost, baseline: Cost, equal: str) -> str | None:
    """Say why there can be no verdict, if the costs differ by more than TOLERANCE and one step."""
    if equal not in ("tokens", "flops"):
        return None
    ours, theirs = (cost.flops_per_token if equal == "flops" else 1 for cost in (run, baseline))
    spent, allowed = run.tokens * ours, baseline.tokens * theirs
    step = max(run.tokens_per_step * ours, baseline.tokens_per_step * theirs)
    if abs(spent - allowed) < TOLERANCE * allowed + step:
        return None
    return (
        f"not at equal cost: it trained on {spent:,.0f} {equal}, and the baseline on {allowed:,.0f}. "
        "To compare them anyway, add --equal nothing"
    )
