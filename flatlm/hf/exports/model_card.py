"""An export's README.md, which is meant for upload.

It holds numbers, the choices that config.py lists, and class names. Any other text may be a path or a secret.
"""

import json
import re
from typing import Any, Literal, get_args, get_origin

from config import Code, Config
from config_io import flatten, schema
from flatlm.hf.exports.averaging import Average
from flatlm.models.checkpoint import SCORE_ROW
from pretrained import Pretrained

SECTIONS = ("seed", "objective", "model", "data", "train", "optim", "schedule", "loss", "rollout", "lora")
SCORE = r"\w+|task/[\w-]+/[\w,-]+"  # of the whole run, or of a harness task


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, list) and bool(value) and all(map(is_number, value)))


def choices(annotation: Any) -> set[Any]:
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {choice for part in get_args(annotation) for choice in choices(part)}


def hyperparameters(config: Config) -> dict[str, Any]:
    values, defaults, found = flatten(config), flatten(Config()), {}
    for name, field in schema().items():
        value, when, section = values[name], field.metadata.get("when"), name.partition(".")[0]
        # Nothing tells which of these a named objective reads, so only those that were changed count.
        is_optional = section == "lora" and not config.lora.rank
        is_optional |= section in ("loss", "rollout") and ":" in config.objective
        if section not in SECTIONS or (when and not when.holds(config)) or (is_optional and value == defaults[name]):
            continue
        if is_number(value) or (isinstance(value, str) and value in choices(field.type)):
            found[name] = value
        elif Code in get_args(field.type) and (class_name := str(value).rpartition(":")[2]).isidentifier():
            found[name] = class_name
    found.pop("train.stop_after_step", None)  # an interruption is no part of the run
    return found


def fenced(values: dict[str, Any]) -> str:
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items())
    return f"```yaml\n{lines}```\n"


def merged_into(pretrained: Pretrained) -> str:
    """What a QLoRA run's weights are."""
    if not (pretrained.saved and pretrained.saved.config.lora.rank and pretrained.saved.config.lora.quantize):
        return ""
    return "The adapters are merged into the base as it was in training: rounded to NF4, and then dequantised.\n"


def model_card(pretrained: Pretrained, parameters: int, weights: str | None, as_fork: bool, as_classifier: bool) -> str:
    kind = "reward" if pretrained.is_reward_model else "language"
    task = "text-classification" if as_classifier else "text-generation"
    card = f"---\nlibrary_name: transformers\npipeline_tag: {task}\ntags: [flatlm]\n---\n\n"
    card += f"# A {kind} model of {parameters:,} parameters\n\nExported by flatlm.\n{merged_into(pretrained)}"
    if pretrained.is_reward_model and not as_classifier:
        card += f"Its score for a chat is `logits[:, -1, {SCORE_ROW}]`.\n"
    if as_fork:
        card += "To open it, install flatlm and pass `trust_remote_code=True`.\n"
    if isinstance(pretrained, Average):  # which has no scores of its own
        return f"{card}These weights are the average of {pretrained.count} checkpoints.\n"
    if not (saved := pretrained.saved):
        return card
    progress, file = saved.state["progress"], saved.weights_file(weights)
    kind = next(kind for kind, name in saved.state["weights"].items() if name == file)
    card += f"These are its {kind} weights after {saved.step:,} steps and {progress['tokens']:,} tokens.\n"
    # A score of one source or reward carries its name, which may have been taken from a path.
    scores = {name: round(value, 4) for name, value in progress["latest"].items() if re.fullmatch(SCORE, name)}
    if scores:
        scored = "average" if "average" in saved.state["weights"] else "raw"
        card += f"\n## Scores\n\nOf the {scored} weights, at the last validation up to that step.\n\n{fenced(scores)}"
    return f"{card}\n## Hyperparameters\n\n{fenced(hyperparameters(saved.config))}"
