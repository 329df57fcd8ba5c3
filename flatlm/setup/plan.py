"""Makes the plan from a resolved config: the number of steps and every `auto` setting. It allocates no weights."""

import dataclasses
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import torch

from config import BUDGETS, Config, ModelConfig, ScheduleConfig
from config_io import DEFAULTS
from data import Data
from flatlm import extensions
from flatlm.common import hardware, provenance
from flatlm.common.console import say, table, warn
from flatlm.common.errors import UserError, abridged
from flatlm.dataset.mixture import mean_batch_size
from flatlm.distributed.engine import Engine
from flatlm.models import probe
from flatlm.models.building import (
    builder_of,
    idle_parameters,
    make_model,
    non_embedding_parameters,
    token_budget,
    transform_of,
)
from flatlm.models.flops import flops_per_token
from flatlm.optimizers.named_optimizer import optimizer_class
from flatlm.setup import dial
from flatlm.setup.data_stats import describe_data, notes, statistics
from flatlm.setup.memory_estimate import fit_memory
from optim import groups_of, phases, rules_of

CudaGraph = Literal["step", "block"] | None
PROVISIONAL_STEPS = 1000
WHOLE_GRAPH_MIN_PASSES = 10_000  # Per block, one graph takes about 5 s to compile and saves 0.5 ms per forward pass.
WHOLE_GRAPH_MAX_LAYERS = 32  # A deeper model would take too long to compile as one graph.
TO_SAVE_MEMORY = "Shard it with accelerate_configs/fsdp2.yaml, or set model.activation_checkpointing or lora.rank"


def total_steps(config: Config, data: Data) -> int:
    train = config.train
    if train.minutes:  # Minutes are still set only in a dry run, and in the trial that converts them to steps.
        return PROVISIONAL_STEPS
    if tokens := token_budget(config):
        return math.ceil(tokens / (mean_batch_size(train) * data.tokens_per_row))
    return train.max_steps or max(1, math.ceil(round(steps_in(train.epochs or 0, config, data), 6)))


def steps_in(epochs: float, config: Config, data: Data) -> float:
    if data.rows_per_epoch is None:
        raise UserError(
            "a streamed source has no known length, so nothing can be set in epochs. Set train.max_steps or "
            "train.max_tokens, and give eval.interval and checkpoint.interval in steps"
        )
    return epochs * data.rows_per_epoch / mean_batch_size(config.train)


def fit_warm_up(config: Config, steps: int) -> None:
    """Shorten the config file's warm-up to the default ratio, if --set has made the run shorter than the warm-up."""
    before = config.schedule.warmup_steps or 0
    if before > steps and config.asked & {*BUDGETS} and "schedule.warmup_steps" not in config.asked:
        config.schedule.warmup_steps = math.ceil(DEFAULTS["schedule.warmup_ratio"] * steps)
        say(f"the warm-up is shortened from {before:,} steps to {config.schedule.warmup_steps:,}, to fit the budget")


def check_schedule(config: Config, steps: int, branch_step: int) -> None:
    """Raise an error unless every requested phase of the learning-rate schedule fits into the run."""
    schedule = config.schedule
    warmup, stable, decay = phases(schedule, steps)
    if warmup > steps:
        raise UserError(
            f"the warm-up ({warmup:,} steps) is longer than the run ({steps:,}), so the learning rate would never "
            "reach its peak. Add --set schedule.warmup_ratio=0.05"
        )
    if schedule.name == "wsd" and warmup + stable + (schedule.decay_steps or 0) > steps:
        raise UserError(
            f"the decay does not fit: {warmup:,} steps of warm-up, {stable:,} at the peak and {decay:,} of decay are "
            f"more than the run's {steps:,}. Raise train.max_steps, or lower schedule.stable_steps or "
            "schedule.decay_steps. If one of these two keys is null, its phase takes the remaining steps"
        )
    if schedule.name == "wsd" and "schedule.decay_steps" in config.asked and warmup + stable < branch_step:
        raise UserError(
            f"the decay does not fit: it would have begun after step {warmup + stable:,}, but the branch starts after "
            f"step {branch_step:,}. Use --cooldown {decay} instead of setting the schedule and the budget"
        )


def describe_schedule(schedule: ScheduleConfig, steps: int) -> str:
    names = ["warm-up", "peak", {"sgdr": "restarts", "constant": "peak"}.get(schedule.name, "decay")]
    parts, done = [], 0
    for name, length in zip(names, phases(schedule, steps), strict=True):
        if (length := min(length, steps - done)) > 0:
            parts.append(f"{name} in steps {done + 1:,}-{done + length:,}")
            done += length
    return f"{schedule.name}: {', '.join(parts)}"


def choose_compile(config: Config, device: torch.device, flops: float, block_calls: int = 0) -> bool:
    """Decide whether to use torch.compile. `flops` and `block_calls` are one process's totals for the whole run."""
    asked, missing = config.train.compile, hardware.missing_for_compile(device)
    if asked is True and missing:
        raise UserError(f"train.compile needs {missing}. Install that, or set train.compile=false")
    if asked != "auto":
        return asked
    repays = hardware.compile_repays(hardware.features(device), flops, block_calls)
    if config.train.minutes:
        repays = device.type not in ("cpu", "mps") and config.train.minutes > 4
    if repays and missing:
        warn(f"the model is not compiled, so training is slower: torch.compile needs {missing}")
    return repays and not missing


def choose_whole_graph(config: Config, engine: Engine, forward_passes: int) -> bool:
    """Tell whether to compile all blocks as one graph, which cuts the host overhead that a GPU would wait for.

    Distributed runs compile each block separately, so that communication can overlap the backward pass.
    """
    needs_hooks = engine.world > 1 or engine.expected or config.model.activation_checkpointing or config.log.layers
    repays = config.train.compile is True or bool(config.train.minutes) or forward_passes > WHOLE_GRAPH_MIN_PASSES
    return (
        engine.device.type != "cpu" and not needs_hooks and repays and config.model.n_layers <= WHOLE_GRAPH_MAX_LAYERS
    )


def choose_cuda_graph(config: Config, engine: Engine, compiles: bool, micro_batches: int) -> tuple[CudaGraph, str]:
    """Return what to capture as a CUDA graph, and torch.compile's mode. Graphs cannot nest, so only one may capture."""
    model, data, asked = config.model, config.data, config.train.compile_mode
    if engine.device.type != "cuda" or asked not in hardware.WITHOUT_CUDA_GRAPHS:
        return None, asked if compiles else "default"
    # A whole step can be replayed only if its Python code is known to do the same in every step.
    varies = data.layout != "packed" or data.document_attention or config.loss.neftune_alpha or engine.expected
    is_wrapped = model.activation_checkpointing or not transform_of(config).is_identity
    is_plain = config.objective == "pretrain" and not (varies or is_wrapped)
    if asked == "reduce-overhead" and engine.world == 1 and is_plain and probe.is_static(model):
        return "step", "default"
    if not compiles:
        return None, "default"
    # With gradient accumulation, each replay would overwrite the previous one's gradients.
    if micro_batches > 1 or model.activation_checkpointing or config.packs_sequences:
        warn(
            f"train.compile_mode is {hardware.WITHOUT_CUDA_GRAPHS[asked]}, because CUDA graphs of the blocks cannot "
            "run with gradient accumulation, activation checkpointing or packed sequences"
        )
        return None, hardware.WITHOUT_CUDA_GRAPHS[asked]
    return "block", asked


class Plan:
    """Describes what the run will do. It is worked out on a meta-device model, which has shapes but no weights."""

    def __init__(self, config: Config, data: Data, engine: Engine) -> None:
        self.steps = total_steps(config, data)
        self.token_budget = token_budget(config)
        data.plan(self.steps)
        self.tokens = round(data.batches.rows_in(self.steps) * data.tokens_per_row)
        # Under a budget in tokens or epochs, batch-size stages start at shares of the data. Converting that budget to
        # steps would move them.
        is_staged = len(config.train.batch_stages) > 1
        self.stages_by_data = is_staged and not (config.train.max_steps or config.train.minutes)
        self.derived = dial.derived_settings(config)
        self.statistics = statistics(data)  # one entry for each data source
        if not config.train.minutes:
            fit_warm_up(config, self.steps)
        if self.steps < 100 and "log.interval" not in config.given:
            config.log.interval = 1  # Otherwise a short run's curve would be a point or two.
        self.intervals: dict[str, float] = {"log": config.log.interval}  # in steps; 0 means only at the end
        for name, section in (("eval", config.eval), ("checkpoint", config.checkpoint)):
            epochs = section.interval_epochs
            self.intervals[name] = steps_in(epochs, config, data) if epochs else section.interval
        self.intervals["sample"] = config.log.sample_interval or self.intervals["eval"]

        if "named" in rules_of(config.optim):
            optimizer_class(config.optim)  # A wrong class name raises an error here, before training.
        with torch.device("meta"):
            model = make_model(config)
        transform = transform_of(config)
        self.parameters: Counter[str] = Counter()  # counts by part of the model
        for name, p in model.named_parameters():
            self.parameters[transform.part_of(name)] += p.numel()
        self.parameters["blocks"] += transform.packed_weights(model)[0]
        self.idle_parameters = idle_parameters(model)  # unused by a token, such as the experts it is not routed to
        self.non_embedding_parameters = non_embedding_parameters(config.model)
        self.groups = [(group, sum(p.numel() for p in group["params"])) for group in groups_of(model, config.optim)]
        self.names = {p: name for name, p in model.named_parameters()}
        self.memory = fit_memory(config, engine, model, self.groups, data.tokens_per_row)
        self.micro_batches = math.ceil(config.train.largest_batch / (engine.dp_size * self.memory.micro_batch_size))

        self.flops_per_token = flops_per_token(dataclasses.replace(config.model, max_positions=config.data.seq_len))
        peak = 1e12 * config.log.peak_tflops if config.log.peak_tflops else hardware.peak_flops(engine.device)
        self.peak_flops = peak and peak * engine.world
        flops = self.flops_per_token * self.tokens / engine.world
        block_calls = config.model.n_layers * self.steps * self.micro_batches
        self.compile = choose_compile(config, engine.device, flops, block_calls)
        if self.compile and not engine.can_compile:
            warn(f"the model is not compiled, because {engine.name} cannot run compiled blocks")
            self.compile = False
        self.compiles_whole = self.compile and choose_whole_graph(config, engine, self.steps * self.micro_batches)
        self.cuda_graph, self.compile_mode = choose_cuda_graph(config, engine, self.compile, self.micro_batches)
        self.environment: dict[str, Any] = {  # what affects a result's last digits, besides the config
            "steps": self.steps,
            "code": provenance.CODE,
            "files": provenance.code_files(config.named_code),
            "demo": config.is_demo,
            "hardware": hardware.device_name(engine.device),
            "engine": engine.name,
            "world_size": engine.world,
            "threads": torch.get_num_threads(),
            "precision": engine.precision,
            "micro_batch_size": self.memory.micro_batch_size,
            "compile": self.compile,
            "fast_paths": config.train.fast_paths,
            "versions": provenance.versions(),
        }

    def brief(self) -> dict[str, Any]:
        """Return the result of a dry run."""
        sizes = {"steps": self.steps, "tokens": self.tokens, "non_embedding_parameters": self.non_embedding_parameters}
        costs = {"flops": self.tokens * self.flops_per_token, "memory": self.memory.total}
        return sizes | costs | {"data": self.statistics, "derived": self.derived, "stages_by_data": self.stages_by_data}

    def mfu(self, tokens_per_sec: float) -> dict[str, float]:
        return {"utilisation": tokens_per_sec * self.flops_per_token / self.peak_flops} if self.peak_flops else {}


def describe_groups(plan: Plan) -> str:
    """Return the table of optimizer groups. Groups that share a role also list the parameters that they hold."""
    roles, rows = Counter(group["role"] for group, _ in plan.groups), []
    for group, count in plan.groups:
        names = dict.fromkeys(re.sub(r"^blocks\.\d+\.|\.weight$", "", plan.names[p]) for p in group["params"])
        holds = f"for {abridged(', '.join(names))}" if roles[group["role"]] > 1 else ""
        settings = f"lr {group['peak_lr']:g}, decay {group['weight_decay']:g}"
        rows.append([f"  {group['rule']}", group["role"], f"{count:,}", settings, holds])
    return table(rows)


def describe_plan(
    plan: Plan, config: Config, data: Data, engine: Engine, folder: Path, init_shape: ModelConfig | None, is_dry: bool
) -> None:
    """Print the plan, a line for each topic. `init_shape` is the shape of model.init_from."""
    model, train, memory = config.model, config.train, plan.memory
    total = sum(plan.parameters.values())
    parts = ", ".join(f"{part} {count:,}" for part, count in plan.parameters.items())
    stages = list(zip(data.batches.sizes, data.batches.starts, strict=True))
    later_sizes = "".join(f", {size} from step {start + 1:,}" for size, start in stages[1:])
    # Plain pretraining prints the export line only in a dry run, so that a real run imports no extension.
    has_export = extensions.has("hf") and (is_dry or init_shape or not config.reads_text)
    exports: Any = has_export and extensions.load("export", "the plan")
    lines: dict[str, list[Any]] = {  # Parts that are False, None or 0 are not printed.
        "objective": [config.objective, *config.objective_details(), model.init_from and f"from {model.init_from}"],
        "model": [
            builder_of(model).name,
            model.experts and f"{model.experts} experts, {model.experts_per_token} per token",
            f"{plan.flops_per_token:,.0f} FLOPs per token",
        ],
        "parameters": [f"{total:,} ({parts})", plan.idle_parameters and f"{total - plan.idle_parameters:,} active"],
        "budget": [
            f"{plan.steps:,} steps, {plan.tokens:,} tokens",
            data.rows_per_epoch and f"{plan.steps / steps_in(1, config, data):,.2f} epochs",
            train.minutes and f"provisional: the launch times the steps to fit {train.minutes:g} minutes",
        ],
        "batch": [
            f"{data.batches.sizes[0]} examples of up to {config.data.seq_len} tokens{later_sizes}; per process",
            f"{plan.micro_batches} x micro-batch of {memory.micro_batch_size}",
        ],
        "derived": [f"{key}={value}" for key, value in plan.derived.items()],
        "engine": [
            f"{engine.name} on {hardware.device_name(engine.device)}; processes {engine.world}",
            f"threads {torch.get_num_threads()}, precision {engine.precision}",
            f"compile {'on' if plan.compile else 'off'}",
            plan.cuda_graph and f"each {plan.cuda_graph} as a CUDA graph",
            not train.fast_paths and "fast paths off",
        ],
        "memory": [f"about {memory.total / 2**30:.1f} GB per process, of {memory.available / 2**30:.0f} GB"],
        "output": [str(folder)],
        "export": [exports and exports.describe_export(config, data.tokenizer, init_shape)],
        "schedule": [describe_schedule(config.schedule, plan.steps)],
        "optimizer": [
            config.optim.name,
            model.base_width and f"with muP for {model.width_ratio:.3g} times the width",
            model.base_layers and f"with muP for {model.depth_ratio:.3g} times the depth",
        ],
    }
    topics = [(topic, ", ".join(filter(None, line))) for topic, line in lines.items() if any(line)]
    say(f"{table(topics)}\n{describe_groups(plan)}\n{describe_data(data)}")
    if init_shape and not model.strict:
        from flatlm.models import surgery

        changes = surgery.describe_changes(surgery.weight_status(init_shape, model))
        say(f"changes to the weights of {model.init_from}:\n{changes}")
    for note in notes(data):
        warn(note)
    if memory.total > memory.available:
        warn(f"the run may not fit in memory. {TO_SAVE_MEMORY}")


def refuse_too_large(plan: Plan, engine: Engine) -> None:
    """Reject a run that clearly does not fit. The estimate is within about 20%, but ignores DeepSpeed's offloading."""
    need, available = plan.memory.total / 2**30, plan.memory.available / 2**30
    if need > 1.2 * available and not engine.offloads:
        raise UserError(
            f"the run needs about {need:.0f} GB per process, but only {available:.0f} GB are available. "
            f"{TO_SAVE_MEMORY}. To try anyway, add --set train.memory_gb={math.ceil(need)} "
            f"train.micro_batch_size={plan.memory.micro_batch_size}"
        )
