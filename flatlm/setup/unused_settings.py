"""Settings that cannot take effect.

One that asks for another job than the one that would run is refused. One that only tunes a part that is switched off,
as in a sweep over optimizers, gets a warning. One that was inherited from another config is passed over.
"""

import dataclasses
import operator
from collections.abc import Iterator
from pathlib import Path

from config import Config, OptimConfig, Source
from config_io import flatten, schema
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.named import takes
from flatlm.optimizers.named_optimizer import optimizer_class
from flatlm.setup.plan import Plan
from flatlm.sources import sources
from flatlm.sources.readers import suffix

Idle = Iterator[tuple[str, str]]  # a setting, and why it has no effect
ASK_FOR_ANOTHER_JOB = (
    *("lora.targets", "lora.tokens", "lora.quantize"),  # and every weight would be trained
    *("loss.teacher", "rollout.tools", "rollout.environment", "rollout.rewards"),
    *("schedule.stable_steps", "schedule.decay_steps"),
    *("model.rope_scaling", "model.window_pattern", "optim.args"),
)


def by_declaration(config: Config) -> Idle:
    values = flatten(config)
    defaults = flatten(Config())
    for name, field in schema().items():
        when = field.metadata.get("when")
        if when and values[name] not in (defaults[name], []) and not when.holds(config):
            yield name, f"it applies when {when.text}"


def by_the_plan(config: Config, plan: Plan) -> Idle:
    train, interval = config.train, plan.intervals["eval"]
    validations = int(plan.steps / interval) if interval else 0
    if config.eval.patience and config.eval.patience >= validations:
        yield "eval.patience", f"the run has only {validations} scheduled validations, and the first cannot count"
    if late := [step for step in config.checkpoint.milestones if step > plan.steps]:
        yield "checkpoint.milestones", f"the run ends at step {plan.steps}, before {late[0]}"
    if train.stop_after_step and train.stop_after_step > plan.steps:
        yield "train.stop_after_step", f"the run ends at step {plan.steps}"
    if train.compile_mode != "default" and train.compile and not (plan.compile or plan.cuda_graph):
        yield "train.compile_mode", "this run is not compiled"
    if train.micro_batch_size != "auto" and train.micro_batch_size > train.batch_size:
        yield "train.micro_batch_size", f"train.batch_size is only {train.batch_size}"


def of_named_optimizer(config: Config) -> Idle:
    optim = config.optim
    if ":" in optim.name and not optim.matrices_only:
        for name in ("betas", "eps", "weight_decay"):
            is_for_another = "optim.name" in config.asked and f"optim.{name}" not in config.asked
            is_changed = getattr(optim, name) not in (getattr(OptimConfig(), name), 0)
            if is_changed and not is_for_another and not takes(optimizer_class(optim), name):
                yield f"optim.{name}", f"{optim.name} does not take it"


def of_source(source: Source, key: str, config: Config) -> Idle:
    paths = sources.paths(source)
    kinds = {sources.kind_of(path) for path in paths}
    has_folder = any(not (sources.is_url(path) or Path(path).expanduser().is_file()) for path in paths)
    suffixes = {suffix(Path(path)) for path in paths}
    is_text = config.form == "text"
    applies = {
        "subset": ("hub" in kinds, "a hub dataset"),
        "revision": ("hub" in kinds, "a hub dataset"),
        "split": (has_folder, "a folder, or a hub or built-in dataset"),
        "header": (has_folder or suffixes & {".csv", ".tsv"}, "a CSV or TSV file"),
        "dtype": (has_folder or ".bin" in suffixes, "a .bin file"),
        "text_field": (is_text, "plain text"),
        "join": (is_text, "plain text"),
        "columns": (not is_text, "chats, pairs, groups and prompts"),
        "weight": (key == "data.sources", "a training source"),
    }
    defaults = dataclasses.asdict(Source())
    for name, (holds, what) in applies.items():
        if getattr(source, name) != defaults[name] and not holds:
            yield f"`{name}` of {source.path}", f"it applies to {what}"


def check_settings_are_used(config: Config, plan: Plan) -> None:
    idle = [entry for entry in by_declaration(config) if entry[0] not in config.inherited]
    refused = [entry for entry in idle if entry[0].startswith(ASK_FOR_ANOTHER_JOB)]
    for key in {"data.sources", "data.val_sources"} - config.inherited:
        for source in operator.attrgetter(key)(config) or []:
            refused += of_source(source, key, config)
    if refused:
        raise UserError("\n".join(f"{key} has no effect: {reason}. Remove it" for key, reason in refused))
    for key, reason in [*idle, *of_named_optimizer(config), *by_the_plan(config, plan)]:
        if key not in config.inherited:
            warn(f"{key} has no effect: {reason}")
