"""Builds the config of a resume or a branch, and checks how it differs from the checkpoint's.

A resume (--resume) uses the run's stored config.yaml with --set on top. A branch (--from) is a new run that starts from
a checkpoint, with any config. Other runs do not import this file.
"""

import fnmatch
import os
from pathlib import Path
from typing import Any

from config import BUDGETS, OF_ONE_LAUNCH, OWN_RATES, Config
from config_io import Layer, flatten, load_config, run_of, schema, updated
from flatlm.common import named, provenance
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError, abridged, redact
from flatlm.dataset.mixture import BatchSchedule
from flatlm.models import checkpoint
from flatlm.models.building import refuse_unfit_arguments
from flatlm.models.checkpoint import Checkpoint
from flatlm.models.migrations import migrated_config
from flatlm.models.probe import refuse_changed_model
from flatlm.setup import dial
from flatlm.setup.plan import Plan, check_schedule
from flatlm.training.run_folder import RunFolder, open_branch, read_record
from optim import NORA_LR, rate_multiplier, warmup_steps

# These keys may change on --resume. Sources are compared by their content, so that files may move.
REPORTING_KEYS = ["log.*", "eval.*", "checkpoint.*", "train.stop_after_step"]
DATA_KEYS = ["data.path", "data.sources", "data.val_path", "data.val_sources", "data.test_path"]
CHANGEABLE = [*REPORTING_KEYS, *DATA_KEYS, "train.*", "model.activation_checkpointing", "model.parameters"]
CHANGEABLE += ["rollout.chunk_size", "rollout.retries", "data.cache_dir", "data.retry_minutes", "rollout.tool_timeout"]
CHANGEABLE += ["data.encoding", "data.max_dropped", "data.odd_files", "data.skip_steps"]  # Errors advise setting these.
# These keys may not change, even in `train`. A field without metadata is one that a user has added.
FIXED = ["train.batch_size", "train.overfit", *(key for key, field in schema().items() if not field.metadata)]
# A branch cannot change these, because the saved tensors would not fit.
STRUCTURE = ["objective", "model.*", "lora.*", "optim.name", "optim.matrices_only"]
STRUCTURE += ["data.tokenizer", "data.bpe_vocab_size", "data.new_tokens"]
NOT_STRUCTURE = ["model.*dropout", "model.activation_checkpointing", "model.parameters", "model.rope_*", "model.args"]


def with_stored_settings(typed: Config, resumes: Path | None, branch: str | None) -> Config:
    """Return the config to train. `typed` is the command line's config, and `resumes` is the run folder to resume."""
    from_parent = branch is not None and typed.file == Path(branch, "config.yaml").expanduser().resolve()
    config = resumed(typed, resumes, from_parent) if resumes else branched(typed, open_branch(str(branch)))
    # A run folder may come from anywhere, so code that it names runs only if the user's own config names it too.
    # If --set gives only part of a key, such as model.args.loops, the rest comes from the folder and is not trusted.
    asked = [typed.given.get(key) for key in typed.asked if not key.endswith((".args", "sources"))]
    trusted_code = str(asked) if from_parent else typed.named_code
    shorthands = {*config.model.named_layers.values()} - {*config.model.layer_names}  # such as model.experts
    for code in config.named_code:
        if not (config.trust_code or code in shorthands or code in trusted_code):
            named.require_trust(code, f"{resumes or branch} names")
    return config


def resumed(typed: Config, folder: Path, from_parent: bool) -> Config:
    """Apply --set to the run's stored config. `from_parent` is True if `typed` came from the --from checkpoint."""
    stored = migrated_config(load_config(folder / "config.yaml"), checkpoint.format_of(folder))
    record, before, now = read_record(folder), flatten(stored), flatten(typed)
    now |= {key: before[key] | now[key] for key in now if key.endswith(".args")}  # Other entries are kept.
    differing = {key for key in now if now[key] != before[key]} - {"schedule.cooldown"}
    if typed.schedule.cooldown:  # A cool-down is resumed. Its stored learning rates were scaled when it began.
        differing -= {f"optim.{rate}" for rate in ("lr", *OWN_RATES)}
        differing -= {"train.batch_size"} if isinstance(typed.train.batch_size, list) else set()
    if typed.train.minutes and typed.train.minutes == record.get("minutes"):  # The minutes were stored as steps.
        differing -= {*BUDGETS}
    changes = {key: now[key] for key in differing & (typed.asked | OF_ONE_LAUNCH)}
    if changes.get("train.minutes"):
        raise UserError("train.minutes cannot change on --resume. Set train.max_steps, or branch a new run with --from")
    is_recipe = not (from_parent or is_config_of(typed, folder)) and (typed.file or record.get("recipe_is_default"))
    if is_recipe and (ignored := [key for key in differing - changes.keys() if typed.given.get(key) is not None]):
        warn(
            f"the run keeps its own {', '.join(sorted(ignored))}, and ignores the config file's. To change them, use "
            "--set"
        )

    if "checkpoint.milestones" in changes:
        reached = checkpoint.numbered(folder).keys() & stored.checkpoint.milestones
        changes["checkpoint.milestones"] = sorted({*reached, *typed.checkpoint.milestones})
    if int(os.environ.get("WORLD_SIZE", "1")) % (stored.train.tensor_parallel * stored.train.context_parallel):
        # The stored mesh does not fit this number of processes.
        changes |= {key: now[key] for key in ("train.tensor_parallel", "train.context_parallel")}
    config = updated(stored, changes)
    config.name, config.trust_code, config.kept = typed.name, typed.trust_code, kept_in(folder, stored)
    config.is_demo = record.get("demo", typed.is_demo)
    config.minutes = None if changes.keys() & BUDGETS else record.get("minutes")
    return config


def is_config_of(config: Config, run: Path) -> bool:
    return config.file is not None and config.file.name == "config.yaml" and run_of(config.file) == run.resolve()


def kept_in(folder: Path, stored: Config) -> dict[str, Path]:
    return {name: folder / kept for kept, name in stored.frozen_models.items() if (folder / kept).is_dir()}


def branched(config: Config, saved: Checkpoint) -> Config:
    parent = saved.folder.resolve().parent
    if is_config_of(config, parent):
        config = migrated_config(config, saved.state["format"])
    config = updated(config, dial.settings_of(saved.config, config))
    config.kept = kept_in(parent, saved.config)
    config.model.args = saved.config.model.args | config.model.args
    for name in ("start_epoch", "start_sample"):  # The checkpoint's data position already includes the parent's.
        if f"data.{name}" not in config.asked and getattr(config.data, name) == getattr(saved.config.data, name):
            setattr(config.data, name, 0)
    if config.schedule.cooldown:
        return updated(config, cooldown(config, saved))
    if "schedule.decay_steps" in config.asked and "schedule.stable_steps" not in config.asked:
        return updated(config, {"schedule.stable_steps": None})  # The requested decay then ends the run.
    return config


def cooldown(config: Config, saved: Checkpoint) -> Layer:
    """Return the settings of a WSD schedule that decays from the parent's current learning rate, without a jump."""
    replaced = ["schedule.name", "schedule.stable_steps", "schedule.decay_steps", *BUDGETS]
    if conflicts := [key for key in replaced if key in config.asked and config.given[key] is not None]:
        raise UserError(f"--cooldown sets the schedule and the budget: leave out {', '.join(conflicts)}")
    schedule, steps, total = saved.config.schedule, config.schedule.cooldown or 0, saved.state["circumstances"]["steps"]
    reached = rate_multiplier(schedule, saved.step + saved.state["progress"].get("lead", 0) - 1, total)
    if reached <= config.schedule.floor:
        raise UserError(f"{saved.folder} has already decayed to schedule.floor. Cool down from an earlier checkpoint")
    warmup = min(warmup_steps(schedule, total), saved.step)
    rates = {name: getattr(config.optim, name) for name in ("lr", *OWN_RATES)}
    if config.optim.name == "nora_nadamw" and rates["matrix_lr"] is None:
        rates["matrix_lr"] = NORA_LR
    batch_size = config.train.batch_size
    # With batch-size stages, keep the size that the parent had reached.
    if batch_size == saved.config.train.batch_size:
        batch_size = BatchSchedule(saved.config.train, total).size(saved.step)
    return {
        "train": {"max_steps": saved.step + steps, "batch_size": batch_size},
        "schedule": {"name": "wsd", "warmup_steps": warmup, "stable_steps": saved.step - warmup, "decay_steps": steps}
        | {"cooldown": None, "floor": config.schedule.floor / reached},
        "optim": {name: rate * reached for name, rate in rates.items() if rate is not None},
    }


def matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def refuse_changes(saved: Checkpoint, config: Config, is_branch: bool) -> None:
    """Reject changes to the config that a resume or a branch cannot take. This runs before any data is tokenized."""
    before, now = flatten(saved.config), flatten(config)
    changed = {key: redact(f"\n  {key}: was {before[key]}, now {now[key]}") for key in now if before[key] != now[key]}
    if is_branch:
        refused = [key for key in changed if matches(key, STRUCTURE) and not matches(key, NOT_STRUCTURE)]
        advice = "To load only its weights, set model.init_from"
    else:
        refused = [key for key in changed if key in FIXED or not matches(key, CHANGEABLE)]
        if (before["data.too_long"], now["data.too_long"]) == ("refuse", "drop"):  # Past batches stay the same.
            refused.remove("data.too_long")
        if any(step <= saved.step for step in {*before["data.skip_steps"]} ^ {*now["data.skip_steps"]}):
            refused.append("data.skip_steps")
        advice = "To change them, branch a new run with --from"
    if refused:
        raise UserError(
            f"cannot continue {saved.folder} with these changes:{''.join(changed[key] for key in refused)}\n"
            f"To continue it unchanged, repeat the command without these changes, and with --config "
            f"{saved.folder}/config.yaml. {advice}"
        )
    refuse_unfit_arguments(saved.folder, saved.config.model, config.model.args)
    if is_branch and (notable := [line for key, line in changed.items() if not matches(key, REPORTING_KEYS)]):
        say(f"the branch differs from its checkpoint in:{''.join(notable)}")


def refuse_other_data(saved: Checkpoint, config: Config, statistics: list[dict[str, Any]]) -> None:
    def identity(config: Config, parts: list[dict[str, Any]], use: str) -> list[Any]:
        stages = [source.weight for source in config.data.sources or [] if isinstance(source.weight, list)]
        return [(part["digest"], part["share"]) for part in parts if part["use"] == use] + stages

    values = flatten(config)
    for use, keys in (("train", DATA_KEYS[:2]), ("validation", DATA_KEYS[2:4]), ("test", DATA_KEYS[4:])):
        if identity(saved.config, saved.state["statistics"], use) != identity(config, statistics, use):
            key = next(key for key in keys + DATA_KEYS if values[key])
            raise UserError(
                f"cannot continue {saved.folder}: the content or the mixture weights of {key} have changed.\nGive it "
                "the same data, or branch a new run with --from"
            )


def report_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Say how the length, the code and the hardware of this launch differ from those of the checkpoint."""
    changed = {name: f"{name} {before.get(name)} -> {now[name]}" for name in now if before.get(name) != now[name]}
    if "steps" in changed:
        say(f"the run's length has changed ({changed['steps']}), which changes its learning-rate schedule")
    if changed.keys() & {"code", "files"}:
        files = provenance.changed_files(before.get("files", now["files"]), now["files"])
        warn(f"the code has changed since this checkpoint was saved: {abridged(', '.join(files))}".removesuffix(": "))
    if others := [line for name, line in changed.items() if name not in ("steps", "code", "files", "demo")]:
        warn(f"the batches are the same, but results may differ in rounding and dropout: {', '.join(others)}")


def check_plan(run: RunFolder, saved: Checkpoint, config: Config, plan: Plan) -> None:
    """Check the plan's model, budget, data and schedule against the checkpoint, before any weights are allocated."""
    refuse_changed_model(saved)
    if plan.token_budget and run.is_branch and plan.token_budget <= (spent := saved.state["progress"]["tokens"]):
        raise UserError(
            f"{saved.folder} has trained on {spent:,} tokens, and the budget is {plan.token_budget:,.0f}. "
            "Raise train.max_tokens, or add --cooldown STEPS"
        )
    if plan.steps < saved.step + run.is_branch and not (config.train.minutes or plan.token_budget):
        raise UserError(
            f"{saved.folder} is at step {saved.step}, and the budget ends at step {plan.steps}. "
            "Raise train.max_steps" + (", or add --cooldown STEPS" if run.is_branch else "")
        )
    if not run.is_branch:
        refuse_other_data(saved, config, plan.statistics)
        report_changes(saved.state["circumstances"], plan.environment)
    stored_schedule = saved.config.schedule, saved.state["circumstances"]["steps"]
    if stored_schedule != (config.schedule, plan.steps) and not config.train.minutes:
        check_schedule(config, plan.steps, saved.step if run.is_branch else 0)
