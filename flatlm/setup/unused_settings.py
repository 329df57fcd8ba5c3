"""Reports the settings that have no effect on the run.

A key in REFUSED is an error, because ignoring it would train something other than what the user meant. Any other key
only tunes a feature that is off, as in a sweep over optimizers, and gets a warning. A key that was inherited from
another config is ignored.
"""

from collections.abc import Iterator
from pathlib import Path

from config import Config, Source
from config_io import DEFAULTS, flatten, schema
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.named import takes
from flatlm.optimizers.named_optimizer import optimizer_class
from flatlm.setup.plan import Plan
from flatlm.sources import sources
from flatlm.sources.readers import suffix

REFUSED = {"lora.targets", "lora.tokens", "lora.quantize", "model.rope_scaling", "model.window_pattern", "optim.args"}
REFUSED |= {"loss.teacher", "rollout.tools", "rollout.environment", "rollout.rewards"}
REFUSED |= {"schedule.stable_steps", "schedule.decay_steps", "data.sources", "data.val_sources"}


def unused_settings(config: Config, plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield each key that has no effect, with the reason."""
    values, train, optim = flatten(config), config.train, config.optim
    for key, field in schema().items():
        if (when := field.metadata.get("when")) and values[key] not in (DEFAULTS[key], []) and not when.holds(config):
            yield key, f"it applies when {when.text}"
    for key, listed in (("data.sources", config.data.sources), ("data.val_sources", config.data.val_sources)):
        for source in listed or []:
            yield from ((key, reason) for reason in unused_in_source(source, key, config.reads_text))
    for name in ("betas", "eps", "weight_decay") if ":" in optim.name and not optim.matrices_only else ():
        is_for_another = "optim.name" in config.asked and f"optim.{name}" not in config.asked
        is_changed = values[f"optim.{name}"] not in (DEFAULTS[f"optim.{name}"], 0)
        if is_changed and not is_for_another and not takes(optimizer_class(optim), name):
            yield f"optim.{name}", f"{optim.name} has no such argument"
    validations = int(plan.steps / plan.intervals["eval"]) if plan.intervals["eval"] else 0
    if config.eval.patience and config.eval.patience >= validations:
        yield (
            "eval.patience",
            f"the run has only {validations} scheduled validations, and the first only sets a baseline",
        )
    if late := [step for step in config.checkpoint.milestones if step > plan.steps]:
        yield "checkpoint.milestones", f"the run ends at step {plan.steps}, before step {late[0]}"
    if train.stop_after_step and train.stop_after_step > plan.steps:
        yield "train.stop_after_step", f"the run ends at step {plan.steps}"
    if train.compile_mode != "default" and train.compile and not (plan.compile or plan.cuda_graph):
        yield "train.compile_mode", "this run is not compiled"
    if train.micro_batch_size != "auto" and train.micro_batch_size > train.largest_batch:
        yield "train.micro_batch_size", f"train.batch_size is only {train.largest_batch}"


def unused_in_source(source: Source, key: str, is_text: bool) -> Iterator[str]:
    paths = sources.paths(source)
    has_folder = any(not (sources.is_url(path) or Path(path).expanduser().is_file()) for path in paths)
    suffixes = {suffix(Path(path)) for path in paths}
    for names, applies, what in [
        (["subset", "revision"], "hub" in map(sources.kind_of, paths), "a hub dataset"),
        (["split"], has_folder, "a folder, or a hub or built-in dataset"),
        (["header"], has_folder or suffixes & {".csv", ".tsv"}, "a CSV or TSV file"),
        (["dtype"], has_folder or ".bin" in suffixes, "a .bin file"),
        (["text_field", "join"], is_text, "plain text"),
        (["columns"], not is_text, "chats, pairs, groups and prompts"),
        (["weight"], key == "data.sources", "a training source"),
    ]:
        for name in names:
            if getattr(source, name) != getattr(Source(), name) and not applies:
                yield f"`{name}` of {source.path} applies only to {what}"


def check_settings_are_used(config: Config, plan: Plan) -> None:
    for key, reason in unused_settings(config, plan):
        if key in config.inherited:
            continue
        problem = reason if key.endswith("sources") else f"{key} has no effect: {reason}"
        if key in REFUSED:
            raise UserError(f"{problem}. Remove it")
        warn(problem)
