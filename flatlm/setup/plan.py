"""From a resolved config to a plan: the number of steps and every `auto` setting. Allocates no weights."""

import dataclasses
import math
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from config import BUDGETS, Config, LogConfig, ModelConfig, ScheduleConfig
from data import Data
from flatlm import extensions
from flatlm.common import choices, hardware, provenance
from flatlm.common.console import say, table, warn
from flatlm.common.errors import UserError
from flatlm.distributed.engine import Engine
from flatlm.models import probe, surgery
from flatlm.models.building import flops_per_token, idle_parameters, make_model, non_embedding_parameters
from flatlm.optimizers.named_optimizer import optimizer_class
from flatlm.setup.data_stats import describe, notes, statistics
from flatlm.setup.memory_estimate import Memory, fit_memory
from optim import Group, groups_of, phases, rules_of

CudaGraph = Literal["step", "block"] | None
PROVISIONAL_STEPS = 1000
TO_SAVE_MEMORY = "Shard it with accelerate_configs/fsdp2.yaml, or use model.activation_checkpointing or lora.rank"


def total_steps(config: Config, data: Data) -> int:
    train, ratio = config.train, config.train.tokens_per_parameter
    if train.minutes:  # only in a dry run, and in the trial that turns them into steps
        return PROVISIONAL_STEPS
    if tokens := train.max_tokens or (ratio and ratio * non_embedding_parameters(config.model)):
        return math.ceil(tokens / (train.batch_size * data.tokens_per_row))
    return train.max_steps or max(1, math.ceil(round(steps_in(train.epochs or 0, config, data), 6)))


def steps_in(epochs: float, config: Config, data: Data) -> float:
    if data.rows_per_epoch is None:
        raise UserError("the length of a stream is unknown, so nothing can be set in epochs. Use steps or tokens")
    return epochs * data.rows_per_epoch / config.train.batch_size


def fit_warm_up(config: Config, steps: int) -> None:
    """A config file's warm-up that is longer than a budget given with --set shrinks in proportion."""
    schedule, recipe = config.schedule, config.recipe
    is_the_files = "schedule.warmup_steps" not in config.asked and recipe.get("schedule.warmup_steps")
    if is_the_files and config.asked & {*BUDGETS} and (before := schedule.warmup_steps or 0) > steps:
        share = before / recipe["train.max_steps"] if recipe.get("train.max_steps") else ScheduleConfig().warmup_ratio
        schedule.warmup_steps = math.ceil((share or 0) * steps)
        say(f"the warm-up shrinks with the budget, from {before:,} steps to {schedule.warmup_steps:,}")


def check_schedule(config: Config, steps: int, branch_step: int) -> None:
    """Every phase that was asked for must take place."""
    schedule = config.schedule
    warmup, stable, decay = phases(schedule, steps)
    if warmup > steps:
        raise UserError(
            f"the warm-up ({warmup:,} steps) is longer than the run ({steps:,}), so the rate would never reach its "
            "peak. Add --set schedule.warmup_ratio=0.05"
        )
    if schedule.name == "wsd" and warmup + stable + (schedule.decay_steps or 0) > steps:
        raise UserError(
            f"the decay does not fit: {warmup:,} steps of warm-up, {stable:,} at the peak and {decay:,} of decay are "
            f"more than the run's {steps:,}. Raise train.max_steps, or lower schedule.stable_steps or "
            "schedule.decay_steps. With one of those two null, it takes the steps that are left"
        )
    if schedule.name == "wsd" and "schedule.decay_steps" in config.asked and warmup + stable < branch_step:
        raise UserError(
            f"the decay does not fit: it would have begun after step {warmup + stable:,}, and the branch starts after "
            f"{branch_step:,}. Use --cooldown {decay}, in place of the schedule and the budget"
        )


def describe_schedule(schedule: ScheduleConfig, steps: int) -> str:
    names = ["warm-up", "peak", {"sgdr": "restarts", "constant": "peak"}.get(schedule.name, "decay")]
    parts, done = [], 0
    for name, length in zip(names, phases(schedule, steps), strict=True):
        if (length := min(length, steps - done)) > 0:
            parts.append(f"{name} in steps {done + 1:,}-{done + length:,}")
            done += length
    return f"{schedule.name}: {', '.join(parts)}"


class Plan(NamedTuple):
    steps: int
    tokens: int
    parameters: dict[str, int]  # by part
    groups: list[tuple[Group, int]]  # the optimizer's, each with its number of parameters
    memory: Memory
    compile: bool
    flops_per_token: float
    intervals: dict[str, float]  # steps between logs, validations, samples and checkpoints; 0 is only at the end
    compile_mode: str = "default"
    cuda_graph: CudaGraph = None
    statistics: list[dict[str, Any]] = []  # of each source
    circumstances: dict[str, Any] = {}  # what decides the last digits of a result, besides the config
    idle_parameters: int = 0  # that any one token does not use
    non_embedding_parameters: int = 0
    peak_flops: float | None = None  # of all its devices, where that is known

    def brief(self) -> dict[str, Any]:
        """What a dry run returns."""
        return {
            "steps": self.steps,
            "tokens": self.tokens,
            "data": self.statistics,
            "flops": self.tokens * self.flops_per_token,
            "non_embedding_parameters": self.non_embedding_parameters,
            "memory": self.memory.total,
        }

    def mfu(self, tokens_per_sec: float) -> dict[str, float]:
        return {"utilisation": tokens_per_sec * self.flops_per_token / self.peak_flops} if self.peak_flops else {}


def choose_compile(config: Config, device: torch.device, flops: float, block_calls: int = 0) -> bool:
    """`flops` and `block_calls` are one process's work in the whole run."""
    asked, missing = config.train.compile, hardware.missing_for_compile(device)
    if asked is True and missing:
        raise UserError(f"train.compile needs {missing}. Install that, or set train.compile=false")
    if asked != "auto":
        return asked
    repays = choices.compile_repays(hardware.features(device), flops, block_calls)
    if config.train.minutes:
        repays = device.type not in ("cpu", "mps") and config.train.minutes > 4
    if repays and missing:
        warn(f"training stays eager, which is slower: torch.compile needs {missing}")
    return repays and not missing


def choose_cuda_graph(config: Config, engine: Engine, compiles: bool, micro_batches: int) -> tuple[CudaGraph, str]:
    """What is replayed as a CUDA graph, and torch.compile's mode. Graphs cannot nest."""
    model, data, asked = config.model, config.data, config.train.compile_mode
    if engine.device.type != "cuda" or asked not in choices.WITHOUT_CUDA_GRAPHS:
        return None, asked if compiles else "default"
    if asked == "reduce-overhead" and engine.world == 1 and not engine.expected and step_repeats(config):
        return "step", "default"
    if not compiles:
        return None, "default"
    fixed_shapes = config.form == "text" and not data.document_attention
    if obstacle := choices.cuda_graph_obstacle(micro_batches, model.activation_checkpointing, fixed_shapes):
        warn(f"CUDA graphs cannot {obstacle}, so train.compile_mode is {choices.WITHOUT_CUDA_GRAPHS[asked]}")
        return None, choices.WITHOUT_CUDA_GRAPHS[asked]
    return "block", asked


def step_repeats(config: Config) -> bool:
    """Whether all that the host does in a step's forward and backward passes is known to be the same in the next."""
    model, data = config.model, config.data
    varies = data.layout != "packed" or data.document_attention or config.loss.neftune_alpha
    is_plain = config.objective == "pretrain" and not (varies or model.activation_checkpointing or config.lora.rank)
    return is_plain and probe.is_static(model)


def micro_batches(config: Config, engine: Engine, memory: Memory) -> int:
    return math.ceil(math.ceil(config.train.batch_size / engine.dp_size) / memory.micro_batch_size)


def make_plan(config: Config, data: Data, engine: Engine) -> Plan:
    steps = total_steps(config, data)
    data.plan(steps)
    if not config.train.minutes:
        fit_warm_up(config, steps)
    tokens = round(steps * config.train.batch_size * data.tokens_per_row)
    if "named" in rules_of(config.optim):
        optimizer_class(config.optim)  # so that a wrong name is found now
    with torch.device("meta"):
        model = make_model(config)
    named = dict(model.named_parameters())
    adapters = extensions.adapters(config)
    parts: Counter[str] = Counter()
    for name, p in named.items():
        parts["adapters" if adapters and adapters.is_adapter(name) else name.split(".")[0]] += p.numel()
    parts["blocks"] += (quantized := adapters.nf4.count(model) if adapters else 0)
    sized = [(group, sum(p.numel() for p in group["params"])) for group in groups_of(model, config.optim)]
    frozen = sum(p.numel() for n, p in named.items() if n.startswith("blocks.") and p.ndim > 1 and not p.requires_grad)
    memory = fit_memory(config, engine, parts.total() - quantized, sized, data.tokens_per_row, frozen, quantized)
    flops = flops_per_token(dataclasses.replace(config.model, max_positions=config.data.seq_len))

    if steps < 100 and "log.interval" not in config.given and config.log.interval == LogConfig().interval:
        config.log.interval = 1  # or a short run's curve would be a point or two
    intervals: dict[str, float] = {"log": config.log.interval}
    for name, section in (("eval", config.eval), ("checkpoint", config.checkpoint)):
        epochs = section.interval_epochs
        intervals[name] = steps_in(epochs, config, data) if epochs else section.interval
    intervals["sample"] = config.log.sample_interval or intervals["eval"]
    passes = micro_batches(config, engine, memory)
    block_calls = config.model.n_layers * steps * passes
    compiles = choose_compile(config, engine.device, flops * tokens / engine.world, block_calls)
    if compiles and not engine.can_compile:
        warn(f"training stays eager: {engine.name} cannot run compiled blocks")
        compiles = False
    cuda_graph, mode = choose_cuda_graph(config, engine, compiles, passes)
    circumstances = {
        "steps": steps,
        "code": provenance.CODE,
        "files": provenance.code_files(config.named_code),
        "demo": config.is_demo,
        "hardware": hardware.device_name(engine.device),
        "engine": engine.name,
        "world_size": engine.world,
        "threads": torch.get_num_threads(),
        "precision": engine.precision,
        "micro_batch_size": memory.micro_batch_size,
        "compile": compiles,
        "fast_paths": config.train.fast_paths,
        "versions": provenance.versions(),
    }
    peak = 1e12 * config.log.peak_tflops if config.log.peak_tflops else hardware.peak_flops(engine.device)
    return Plan(
        steps=steps,
        tokens=tokens,
        parameters=dict(parts),
        groups=sized,
        memory=memory,
        compile=compiles,
        flops_per_token=flops,
        intervals=intervals,
        compile_mode=mode,
        cuda_graph=cuda_graph,
        statistics=statistics(data),
        circumstances=circumstances,
        idle_parameters=idle_parameters(model),
        non_embedding_parameters=non_embedding_parameters(config.model),
        peak_flops=peak and peak * engine.world,
    )


def describe_objective(config: Config) -> str:
    text, loss = str(config.objective), config.loss
    if config.objective.endswith("dpo") and loss.pairs != "dpo":
        text += f" as {loss.pairs}, beta {loss.dpo_beta:g}"
    if config.model.init_from:
        text += f", from {config.model.init_from}"
    if config.frozen_models.get("teacher-model"):
        text += f", taught by {loss.teacher}"
    return text


def describe_model(model: ModelConfig) -> str:
    if not model.transformers:
        return "model.py" + (
            f", {model.experts} experts and {model.experts_per_token} a token" if model.experts else ""
        )
    return extensions.load("flatlm.hf.exports.planned", "model.transformers").describe_model(model)


def describe_plan(
    plan: Plan, config: Config, data: Data, engine: Engine, folder: Path, origin: ModelConfig | None, is_dry: bool
) -> None:
    """`origin` is the shape of model.init_from."""
    micro, available = plan.memory.micro_batch_size, plan.memory.available
    passes = micro_batches(config, engine, plan.memory)
    total = sum(plan.parameters.values())
    parts = ", ".join(f"{part} {count:,}" for part, count in plan.parameters.items())
    epochs = f", {plan.steps / steps_in(1, config, data):,.2f} epochs" if data.rows_per_epoch else ""
    lines = {
        "objective": describe_objective(config),
        "model": f"{describe_model(config.model)}; {plan.flops_per_token:,.0f} FLOPs a token",
        "parameters": f"{total:,} ({parts})"
        + (f", {total - plan.idle_parameters:,} active" * (plan.idle_parameters > 0)),
        "budget": f"{plan.steps:,} steps, {plan.tokens:,} tokens{epochs}"
        + (f", for now: {config.train.minutes:g} minutes are timed at the launch" if config.train.minutes else ""),
        "batch": f"{config.train.batch_size} rows of up to {config.data.seq_len} tokens; "
        f"on each process, {passes} x micro-batch of {micro}",
        "engine": f"{engine.name} on {hardware.device_name(engine.device)}; processes {engine.world}, "
        f"threads {torch.get_num_threads()}, precision {engine.precision}, compile {'on' if plan.compile else 'off'}"
        + (f", each {plan.cuda_graph} as a CUDA graph" if plan.cuda_graph else "")
        + ("" if config.train.fast_paths else ", fast paths off"),
        "memory": f"about {plan.memory.total / 2**30:.1f} GB a process, of {available / 2**30:.0f} GB",
        "output": folder,
        "schedule": describe_schedule(config.schedule, plan.steps),
        "optimizer": config.optim.name,
    }
    # Any model can be exported. Plain pretraining says how only in a dry run, so that it imports no extension.
    if extensions.has("hf") and (is_dry or origin or config.form != "text"):
        lines["export"] = extensions.load("flatlm.hf.exports.planned", "the plan").describe_export(
            config, data.tokenizer, origin
        )
    if config.model.base_width or config.model.base_layers:
        ratios = f"{config.model.width_ratio:.3g} times the width and {config.model.depth_ratio:.3g} times the depth"
        lines["optimizer"] = f"{lines['optimizer']}; muP carries the rates to {ratios}"
    groups = [
        [f"  {group['rule']}", group["role"], f"{count:,}", f"lr {group['peak_lr']:g}, decay {group['weight_decay']:g}"]
        for group, count in plan.groups
    ]
    say(f"{table(lines.items())}\n{table(groups)}\n{describe(data)}")
    if origin and not config.model.strict:
        say(f"of the weights of {config.model.init_from}:\n{surgery.describe(surgery.fates(origin, config.model))}")
    for note in notes(data):
        warn(note)
    if plan.memory.total > available:
        warn(f"that may not fit. {TO_SAVE_MEMORY}")


def refuse_too_large(plan: Plan, engine: Engine) -> None:
    """The estimate is good to about a fifth, and does not know what DeepSpeed offloads."""
    need, available = plan.memory.total / 2**30, plan.memory.available / 2**30
    if need > 1.2 * available and not engine.offloads:
        raise UserError(
            f"the run needs about {need:.0f} GB a process, and there are {available:.0f} GB. {TO_SAVE_MEMORY}. "
            f"To try it as it is, add --set train.memory_gb={math.ceil(need)} "
            f"train.micro_batch_size={plan.memory.micro_batch_size}"
        )
