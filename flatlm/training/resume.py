"""Going on from a checkpoint: what may differ from it, and what is said about that."""

import fnmatch
from typing import Any

from config import Config
from config_io import flatten, schema
from flatlm.common import hub, provenance
from flatlm.common.console import say, warn
from flatlm.common.errors import RunError, UserError, redact
from flatlm.models import checkpoint
from flatlm.models.checkpoint import Checkpoint
from flatlm.models.probe_logits import probe_logits, refuse_changed_model
from flatlm.setup.plan import Plan, check_schedule
from flatlm.setup.resolve_config import trusted
from flatlm.training.run_folder import RunFolder
from pretrained import KEPT_BASE, Pretrained, open_model

# Keys that may change on --resume. Sources are compared by their content, so that files may move.
RECORDS = ["log.*", "eval.*", "checkpoint.*", "train.stop_after_step"]
DATA = ["data.path", "data.sources", "data.val_path", "data.val_sources", "data.test_path"]
FREE = [*RECORDS, *DATA, "train.*", "model.activation_checkpointing", "model.parameters"]
FREE += ["rollout.chunk_size", "rollout.retries", "data.cache_dir", "data.retry_minutes", "rollout.tool_timeout"]
FREE += ["data.encoding", "data.max_dropped", "data.odd_files", "data.skip_steps"]  # which a refusal may ask for
FIXED = ["train.batch_size", "train.overfit"]
FIXED += [key for key, field in schema().items() if key.startswith("train.") and not field.metadata]  # a user's own
# Keys that --from cannot change: the saved tensors would not fit.
STRUCTURE = [
    "objective",
    "model.*",
    "lora.*",
    "optim.name",
    "optim.matrices_only",
    "data.tokenizer",
    "data.bpe_vocab_size",
    "data.new_tokens",
]
NOT_STRUCTURE = ["model.*dropout", "model.activation_checkpointing", "model.parameters", "model.rope_*"]


def matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def refuse_changes(saved: Checkpoint, config: Config, is_branch: bool, resolved: bool) -> None:
    before, now = flatten(saved.config), flatten(config)
    takes_shape = config.model.init_from or config.model.transformers
    is_open = [key for key in now if now[key] is None or (takes_shape and matches(key, ["model.*"]))]
    is_open += ["model.dropout", "model.attention_dropout"]  # an objective may turn them off
    is_open += ["model.rope_scaling", "lora.tokens"]  # which are completed as the run is set up
    changed = [key for key in now if before[key] != now[key] and (resolved or key not in is_open)]
    if is_branch:
        refused = [key for key in changed if matches(key, STRUCTURE) and not matches(key, NOT_STRUCTURE)]
        advice = "To take only its weights, set model.init_from"
    else:
        refused = [key for key in changed if key in FIXED or not matches(key, FREE)]
        if (before["data.too_long"], now["data.too_long"]) == ("refuse", "drop"):  # no row that was trained moves
            refused.remove("data.too_long")
        if any(step <= saved.step for step in {*before["data.skip_steps"]} ^ {*now["data.skip_steps"]}):
            refused.append("data.skip_steps")
        advice = "To change them, branch a new run with --from"
    if refused:
        lines = listed(refused + [key for key in changed if key in DATA], before, now)
        raise UserError(
            f"cannot continue {saved.folder} with these changes:{lines}\n"
            f"To continue it unchanged, use --config {saved.folder}/config.yaml. {advice}"
        )
    if is_branch and resolved and (notable := [key for key in changed if not matches(key, RECORDS)]):
        say(f"the branch differs from its checkpoint in:{listed(notable, before, now)}")


def listed(keys: list[str], before: dict[str, Any], now: dict[str, Any]) -> str:
    return redact("".join(f"\n  {key}: was {before[key]}, now {now[key]}" for key in dict.fromkeys(keys)))


def weight_schedules(config: Config) -> list[Any]:
    return [source.weight for source in config.data.sources or [] if isinstance(source.weight, list)]


def refuse_other_data(saved: Checkpoint, config: Config, statistics: list[dict[str, Any]]) -> None:
    for use, keys in (("train", DATA[:2]), ("validation", DATA[2:4]), ("test", DATA[4:])):
        before, now = ([p for p in parts if p["use"] == use] for parts in (saved.state["statistics"], statistics))
        is_same = [(p["digest"], p["share"]) for p in before] == [(p["digest"], p["share"]) for p in now]
        if not is_same or weight_schedules(saved.config) != weight_schedules(config):
            old, new = flatten(saved.config), flatten(config)
            moved = [key for key in keys if old[key] != new[key]]
            named = next((key for key in keys if new[key]), DATA[0] if config.data.path else DATA[1])
            raise UserError(
                f"cannot continue {saved.folder}: the content or the weights of {named} have changed."
                f"{listed(moved, old, new)}\nGive it the same data, or branch a new run with --from"
            )


def report_changes(saved: Checkpoint, circumstances: dict[str, Any]) -> None:
    before = saved.state["circumstances"]
    changed = {
        name: f"{before.get(name)} -> {value}" for name, value in circumstances.items() if before.get(name) != value
    }
    if steps := changed.pop("steps", None):
        say(f"the run's length has changed ({steps} steps), which moves its schedule")
    for name in ("files", "hub_commits", "demo"):
        changed.pop(name, None)
    files = provenance.changed_files(before["files"], circumstances["files"]) if "files" in before else []
    if changed.pop("code", None) or files:
        named = ", ".join(files[:8]) + (f" and {len(files) - 8} more files" if len(files) > 8 else "")
        warn("the code has changed since this checkpoint was saved" + (f": {named}" if files else ""))
    if changed:
        listed = ", ".join(f"{name} {change}" for name, change in changed.items())
        warn(f"the batches are the same, but results may differ in rounding and dropout: {listed}")


def check_config(run: RunFolder, config: Config) -> None:
    """What was written out is compared first, before any data is tokenized for it."""
    if run.saved:
        refuse_changes(run.saved, config, run.is_branch, resolved=False)


def check_plan(run: RunFolder, config: Config, plan: Plan, origin: Pretrained | None) -> None:
    """The last checks before weights are allocated. `origin` is the model that the run starts from."""
    saved, commits = run.saved, hub.pinned()
    if any(commits.get(name, commit) != commit for name, commit in run.engine.broadcast(commits).items()):
        raise RunError("a hub repository got a new commit while the processes were starting. Launch again")
    if saved:
        refuse_changes(saved, config, run.is_branch, resolved=True)
        refuse_changed_model(saved)
        if plan.steps < saved.step + run.is_branch and not config.train.minutes:
            raise UserError(
                f"{saved.folder} is at step {saved.step}, and the budget ends at step {plan.steps}. "
                "Raise train.max_steps" + (", or add --cooldown STEPS" if run.is_branch else "")
            )
    if saved and not run.is_branch:
        refuse_other_data(saved, config, plan.statistics)
        report_changes(saved, plan.circumstances)
    stored_schedule = saved and (saved.config.schedule, saved.state["circumstances"]["steps"])
    if stored_schedule != (config.schedule, plan.steps) and not config.train.minutes:
        check_schedule(config, plan.steps, saved.step if saved and run.is_branch else 0)
    gather_facts(run, config, plan, origin)


def gather_facts(run: RunFolder, config: Config, plan: Plan, origin: Pretrained | None) -> None:
    """What every checkpoint stores, for the checks above, and the models that the run folder must keep."""
    run.facts = {"statistics": plan.statistics, "circumstances": plan.circumstances, "base": None}
    run.facts["probe"] = probe_logits(config.model)
    if origin and config.lora.rank:
        run.inputs[KEPT_BASE] = origin
    for folder, name in config.frozen_models.items():
        if checkpoint.find(place := str(config.kept.get(name, name))):
            run.inputs[folder] = open_model(place, trust_code=trusted(config))
