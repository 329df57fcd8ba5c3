"""Fills a model from one of another shape (model.strict=false), and says what became of each weight."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common.console import table
from flatlm.models.building import outline, stored_tensors

BY_TOKEN = ("embedding.weight", "head.weight", "head.bias")  # these have a row for each token
KEPT, GROWN, NEW, DROPPED = "kept", "kept, with new rows", "new", "dropped"


def fates(old: ModelConfig, new: ModelConfig) -> dict[str, str]:
    before, after = ({name: t.shape for name, t in stored_tensors(outline(c)).items()} for c in (old, new))
    if old.tie_embeddings and "head.weight" in after:
        before["head.weight"] = before["embedding.weight"]
    result = {}
    for name, shape in after.items():
        is_table = name in (*BY_TOKEN, "position_embedding.weight")
        if before.get(name) == shape:
            result[name] = KEPT
        elif is_table and name in before and before[name][1:] == shape[1:] and before[name][0] < shape[0]:
            result[name] = GROWN
        else:
            result[name] = NEW
    return result | {name: DROPPED for name in before if name not in after}


def changes_more_than_tokens(old: ModelConfig, new: ModelConfig) -> bool:
    """Tell whether a LoRA run's model drops weights of its base or rescales its positions, which peft cannot do."""
    return DROPPED in fates(old, new).values() or new.rope_scaling != old.rope_scaling


def fitted(name: str, weight: Tensor, shape: torch.Size, model: ModelConfig) -> Tensor:
    """A stored weight, for a model that may have more tokens or positions.

    New rows start as the mean of the others, which leaves the model's predictions nearly as they were. So do new
    tokens that take the spare rows of a padded vocabulary, whose values mean nothing.
    """
    if name in BY_TOKEN and model.new_rows:
        first, end = model.new_rows
        weight = grown(weight, shape[0])
        weight[first:end] = weight[:first].mean(0)
        return weight
    return weight if weight.shape == shape else grown(weight, shape[0])


def grown(weight: Tensor, rows: int) -> Tensor:
    mean = weight.float().mean(0, keepdim=True)
    return torch.cat([weight.float(), mean.expand(rows - len(weight), *mean.shape[1:])])


def describe(fate_of: dict[str, str]) -> str:
    """Blocks with the same fate go together, and a module stands for its weights."""
    rows = []
    for fate in (KEPT, GROWN, NEW, DROPPED):
        others: list[str] = []
        parts: dict[str, dict[str, None]] = defaultdict(dict)
        for name in (name.removesuffix(".weight") for name, its in fate_of.items() if its == fate):
            if found := re.fullmatch(r"blocks\.(\d+)\.(.+)", name):
                parts[found[1]][found[2]] = None
            else:
                others.append(name)
        alike = defaultdict(list)
        for block, names in parts.items():
            is_whole = all(its == fate for name, its in fate_of.items() if name.startswith(f"blocks.{block}."))
            alike["" if is_whole else f" ({', '.join(names)})"].append(block)
        others += [f"blocks {', '.join(blocks)}{names}" for names, blocks in alike.items()]
        rows += [[f"  {fate}", "; ".join(others)]] if others else []
    return table(rows)
