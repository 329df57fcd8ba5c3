"""The training loop: one for every objective and every engine. `python train.py --help` lists the flags.

The config defines the run, and the hardware does not. A step's rows and rate follow from the step's number, and its
loss is divided by the count over the whole global batch, however that was split among processes and micro-batches.
The host runs ahead of the device: it reads nothing back until a row of metrics is due.

Read `plan_run` and `start_run` for the set-up, `train_step` for one step, and `loop` for what happens between steps.
"""

from flatlm.setup import cli

if __name__ == "__main__":
    ARGS, CONFIG = cli.parse()  # before the slow imports
    cli.import_libraries()

import argparse
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator

from config import Config
from data import Batch, Data, Loader, Splitter
from flatlm.common import hardware
from flatlm.common.console import command, say, warn
from flatlm.common.errors import UnreachableError, disk_advice
from flatlm.common.running_means import Metrics, add, well_formed
from flatlm.distributed import ranks, split_probe
from flatlm.distributed.engine import DTYPES, Engine
from flatlm.distributed.engines import launched_engine
from flatlm.layers import fast
from flatlm.layers.collector import Collector
from flatlm.layers.compiling import compile_model
from flatlm.layers.kernels.trials import try_gpu_paths
from flatlm.models.sampling import Sampler
from flatlm.monitoring.layer_stats import Probe
from flatlm.monitoring.metrics import Tracker
from flatlm.monitoring.profiler import profile
from flatlm.monitoring.trackers import check_trackers
from flatlm.posttrain.rl.rollouts import Rollouts
from flatlm.setup import time_budget
from flatlm.setup.init_model import build_model, build_reference, load_origin
from flatlm.setup.plan import Plan, describe_plan, make_plan, refuse_too_large
from flatlm.setup.resolve_config import resolve
from flatlm.setup.unused_settings import check_settings_are_used
from flatlm.tokenizer import Tokenizer
from flatlm.training import cuda_graph, fault_tolerance, resume, validation
from flatlm.training.fault_tolerance import Checkpointer
from flatlm.training.reporting import Reporter
from flatlm.training.run_folder import RunFolder
from flatlm.training.save_load import Saver
from flatlm.training.step_log import Outcome, StepLog
from flatlm.training.stored_settings import with_stored_settings
from flatlm.training.train_state import Progress
from objectives import Objective, make_objective, objective_class
from optim import Optimizer, rate_multiplier
from pretrained import Pretrained


@dataclasses.dataclass
class Setup:
    """What is known before any weight is allocated or any file of the run is written."""

    config: Config  # with nothing left open
    accelerator: Accelerator
    engine: Engine  # what differs between one process, DDP, FSDP2, DeepSpeed and tensor parallelism
    tokenizer: Tokenizer
    data: Data
    origin: Pretrained | None  # the model that it starts from
    plan: Plan
    tasks: Any  # lm-evaluation-harness's, if eval.tasks names some
    home: RunFolder
    started: float


@dataclasses.dataclass
class Run(Setup):
    optimizer: torch.optim.Optimizer
    objective: Objective
    collector: Collector  # the model as objectives call it, which keeps the layers' auxiliary losses and statistics
    probe: Probe
    loader: Loader
    progress: Progress
    reporter: Reporter
    checkpointer: Checkpointer


def plan_run(
    config: Config, name: str | None, resuming: bool, branch: str | None, cleanup: contextlib.ExitStack
) -> Setup:
    started = time.monotonic()
    home = RunFolder(config, name, cleanup)
    check_trackers(config)
    tasks = validation.load_tasks(config.eval.tasks)
    cleanup.enter_context(hardware.settings_restored())
    cleanup.enter_context(ranks.leaving_group_if_finished())
    kind = launched_engine()
    accelerator = Accelerator(**kind.accelerator_options(config))  # the device, the precision, the processes
    engine = kind(config, accelerator)

    home.find(engine, resuming, branch)
    resume.check_config(home, config)
    with engine.main_first():  # which downloads, and builds the token cache
        config, tokenizer, origin = resolve(config, home.saved)
        engine.check_model(config)
        data = Data(config, tokenizer)
    split_probe.refuse_other_results(config.model, engine.mesh, engine.device)
    plan = make_plan(config, data, engine)
    resume.check_plan(home, config, plan, origin)
    describe_plan(plan, config, data, engine, home.path, origin.config if origin else None)
    check_settings_are_used(config, plan)
    if config.log.sample_interval != 0:
        validation.sample_prompt(config, data, tokenizer)  # if it cannot be encoded, that is an error now
    return Setup(config, accelerator, engine, tokenizer, data, origin, plan, tasks, home, started)


def prepare_model(setup: Setup) -> tuple[Any, torch.optim.Optimizer]:
    """The model as it is to be called, and its optimizer."""
    config, engine, plan = setup.config, setup.engine, setup.plan
    if config.train.fast_paths:
        try_gpu_paths(config.model, engine.device, DTYPES[engine.precision])
    torch.manual_seed(config.seed)  # the same on every process, so all draw the same weights
    model = build_model(config, engine)  # FSDP2 and tensor parallelism shard each block as it is built
    if plan.compile:
        compile_model(model, plan.compile_mode, fixed_shapes=config.form == "text")
    optimizer = Optimizer(model, config.optim, engine.matrix_dtype, distributed=engine.world > 1)
    engine.before_prepare(model, optimizer)
    forward = model
    if engine.uses_prepare:
        forward, optimizer = setup.accelerator.prepare(model, optimizer)  # autocast, and DDP or DeepSpeed
    engine.after_prepare(forward, optimizer)
    load_origin(model, setup.origin, engine)
    engine.start_state()
    return forward, optimizer


def start_run(setup: Setup, cleanup: contextlib.ExitStack) -> Run:
    config, engine, tokenizer, plan, home = setup.config, setup.engine, setup.tokenizer, setup.plan, setup.home
    refuse_too_large(plan, engine)
    cleanup.enter_context(fast.plain(not config.train.fast_paths))
    if plan.compile:
        cleanup.callback(torch.compiler.reset)
    forward, optimizer = prepare_model(setup)

    kind, model = objective_class(config), engine.model
    frozen, reference = build_reference(kind.needs_reference(config), model, forward, config, setup.origin, engine)
    collector = Collector(forward, model.blocks)
    any_rank = engine.any_rank if engine.shards_weights else None
    sampler = Sampler(forward, config.model, tokenizer, engine.device, any_rank=any_rank)
    splitter = Splitter.for_run(config, tokenizer, plan.memory.micro_batch_size, engine.dp_rank, engine.dp_size)
    rollouts = Rollouts(config, sampler, plan.memory.chunk_size, plan.steps) if kind.samples else None
    objective = make_objective(
        config, tokenizer, collector, reference, engine.device, ranks=engine, splitter=splitter, rollouts=rollouts
    )

    saver = Saver(config, tokenizer, engine, frozen)
    progress = resume.restore(home, saver, setup.data, objective)  # from the checkpoint, if there is one
    pins = engine.device.type == "cuda"  # so that the next batch is copied while this one runs
    loader = Loader(setup.data, objective.rows_per_draw(), splitter, pins, engine.broadcast_bytes)
    cleanup.callback(loader.close)

    home.open(engine, config, progress.step)  # nothing is written before this
    tracker = cleanup.enter_context(Tracker(home.path, config, progress.logged_step, plan.steps, engine.is_main))
    log = StepLog(config, plan, progress, home.path)
    reporter = Reporter(config, plan, engine, objective, loader, sampler, setup.tasks, tracker, log, setup.started)
    checkpointer = Checkpointer(engine, saver, log, loader, objective, home.facts, setup.started)
    if home.has_only_best:  # it was killed before this step's numbered checkpoint, which may be a milestone
        checkpointer.save(numbered=True)
    return Run(
        **vars(setup),
        optimizer=optimizer,
        objective=objective,
        collector=collector,
        probe=Probe(config.log, engine, collector),
        loader=loader,
        progress=progress,
        reporter=reporter,
        checkpointer=checkpointer,
    )


def train_step(run: Run, batches: list[Batch], count: float, tokens: float) -> Outcome:
    """One optimizer step on this process's micro-batches. `count` and `tokens` are those of the global batch."""
    engine, objective, optimizer, step = run.engine, run.objective, run.optimizer, run.progress.step + 1
    metrics: Metrics = {}
    for number, on_host in enumerate(batches, 1):
        batch = on_host.to(engine.device)
        with engine.accumulating(last=number == len(batches)):
            run.collector.expect(batch.real)
            loss, more = well_formed(objective.loss(batch))  # forward: a sum over the micro-batch
            # The step's loss is a mean over the global batch. Engines average over the ranks, which is undone here.
            mean = loss * (engine.dp_size / count) + run.collector.loss() * (engine.dp_size / tokens)
            run.accelerator.backward(fault_tolerance.spreading_nan(mean))
        metrics = add(metrics, more | {"loss": (loss, objective.count(on_host))})
    engine.end_backward()

    logged: dict[str, Any] = {}
    with run.probe.around_update(logged, step, is_logged=run.reporter.writes_row(step)):
        logged["grad_norm"] = norm = engine.clip_grad_norm()  # DeepSpeed also steps here, and not below
        optimizer.step()  # does nothing, on the device, if the norm is not finite
        optimizer.zero_grad()
    logged |= run.collector.finish_step(tokens, engine.reduce, was_taken=norm.isfinite())
    return Outcome(metrics, logged, engine.loss_scale())


def advance(run: Run, step_on: Callable[..., Outcome], batches: list[Batch], metrics: Metrics) -> None:
    """The host's part of a step: the rate, the counts and the seed, none of which needs the device."""
    config, engine, objective, step = run.config, run.engine, run.objective, run.progress.step + 1
    multiplier = rate_multiplier(config.schedule, step - 1, run.plan.steps)
    for group in run.optimizer.param_groups:
        group["lr"] = group["peak_lr"] * multiplier
    count, tokens = engine.sum([sum(map(objective.count, batches)), sum(batch.tokens for batch in batches)])

    outcome = Outcome()
    if count == 0:
        warn(f"step {step} skipped: nothing in its batch can be learned from")
    elif step in config.data.skip_steps:
        say(f"step {step} skipped, as data.skip_steps asks")
    else:
        engine.seed(config.seed, step)
        run.checkpointer.is_in_step = True
        objective.begin_step(batches, engine.sum)
        outcome = step_on(batches, count, tokens)
    logged = {"lr": config.optim.lr * multiplier, **outcome.logged}
    run.reporter.log.end_step(Outcome(add(metrics, outcome.metrics), logged, outcome.loss_scale), int(tokens))


def loop(run: Run, signals: list[float], profile_step: Callable[[], None]) -> str:
    """Train to the end, and say what ended it."""
    step_on = cuda_graph.as_planned(functools.partial(train_step, run), run.plan, run.engine)
    prepared = None
    with run.checkpointer.saving_on_error():  # whatever fails in here, the last whole step is saved
        end = run.reporter.before_training()
        while not end:
            if run.progress.unlogged is None:  # or else this launch resumes from an error that came after the step
                run.reporter.log.begin_step()
                if not (prepared and run.config.train.overfit):
                    prepared = run.objective.prepare(run.loader, run.progress.step + 1)  # rollouts happen here
                advance(run, step_on, *prepared)
                run.checkpointer.mark()
            profile_step()
            end = run.reporter.after_step(bool(signals))  # validate, sample and log when due: the only reads
            run.checkpointer.save(numbered=bool(end) or run.reporter.checkpoint_is_due())
    return end


def start_trial(branch: str | None, config: Config, cleanup: contextlib.ExitStack) -> time_budget.Trial:
    """A run that is only timed, for train.minutes."""
    run = start_run(plan_run(config, None, False, branch, cleanup), cleanup)
    step_on = cuda_graph.as_planned(functools.partial(train_step, run), run.plan, run.engine)

    def take_steps(count: int) -> None:
        for _ in range(count):
            advance(run, step_on, *run.objective.prepare(run.loader, run.progress.step + 1))
            run.checkpointer.mark()
        run.reporter.log.read(run.engine.gather)

    return time_budget.Trial(take_steps, run.progress.step, run.plan.compile, run.engine.broadcast)


def train(
    config: Config, run_name: str | None = None, resume: bool = False, branch: str | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Run a config, and return what summary.json holds."""
    with fault_tolerance.out_of_memory_advice(), disk_advice(), contextlib.ExitStack() as cleanup:
        config = with_stored_settings(config, run_name, resume, branch)
        if not dry_run:
            config = time_budget.in_steps(config, functools.partial(start_trial, branch))
        setup = plan_run(config, run_name, resume, branch, cleanup)
        if dry_run:
            return setup.plan.brief()
        run = start_run(setup, cleanup)
        with fault_tolerance.catching_signals(run.home.path, run.engine.is_main, run.loader.stop_retrying) as signals:
            with profile(config.train, run.progress.step, run.plan.steps, run.engine, run.home.path) as profile_step:
                status = loop(run, signals, profile_step)
            return run.reporter.finish(status, run.home.commit)


def main(config: Config, args: argparse.Namespace = cli.NO_FLAGS) -> None:
    if args.overfit_tiny:
        from flatlm.checks.invariants import overfit_gate

        raise SystemExit(0 if overfit_gate(config, train) else 1)
    train(config, args.run_name, args.resume, args.branch, args.dry_run)


if __name__ == "__main__":
    with ranks.exiting_at_once_on_failure(), command():
        try:
            main(CONFIG, ARGS)
        except UnreachableError as error:
            main(cli.demo_instead(ARGS, error), ARGS)
