"""Sets up train.py's loop: opens the run, chooses the engine, makes the plan, and builds the model and objective."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator

from config import Config
from config_io import updated
from data import Data, Splitter
from flatlm.common import hardware, hub
from flatlm.common.console import warn
from flatlm.common.errors import RunError, UserError, disk_advice
from flatlm.common.hardware import DTYPES
from flatlm.distributed.engine import Engine, leaving_group_if_finished
from flatlm.layers import fast
from flatlm.layers.aux_losses import AuxLosses
from flatlm.layers.compiling import compile_model, compiler_settings
from flatlm.models import probe
from flatlm.models.building import is_causal, make_model, transform_of
from flatlm.monitoring.metrics import check_trackers
from flatlm.setup.plan import Plan, check_schedule, describe_plan, refuse_too_large
from flatlm.setup.resolve_config import resolve
from flatlm.setup.unused_settings import check_settings_are_used
from flatlm.tokenizer import Tokenizer
from flatlm.training import validation
from flatlm.training.fault_tolerance import out_of_memory_advice
from flatlm.training.run_folder import RunFolder as RunFolder
from flatlm.training.run_folder import choose_folder
from loss import Objective, make_objective, no_reference, objective_class
from model import Transformer

if TYPE_CHECKING:
    from pretrained import Pretrained


@contextlib.contextmanager
def run_folder(
    config: Config, name: str | None, resuming: bool, branch: str | None, is_dry: bool, train_in: Callable[..., Any]
) -> Iterator[RunFolder]:
    """Open a run. A resume or a branch takes its stored settings, and train.minutes is converted to steps."""

    def train_trial(trial: Config, make_log: Any) -> Any:
        with opened(trial, None, False, branch, False) as run:
            return train_in(run, make_log)

    config = updated(config)
    folder = choose_folder(config, name, resuming, branch)
    resumes = folder if resuming and (folder / "config.yaml").exists() else None
    if resumes or branch:  # This comes before the Accelerator, since the precision and the mesh are settings too.
        from flatlm.training import resume

        config = resume.with_stored_settings(config, resumes, branch)
    elif config.schedule.cooldown:
        raise UserError("--cooldown decays the learning rate from a checkpoint: add --from CHECKPOINT")
    if config.train.minutes and not is_dry:
        from flatlm.setup import time_budget

        config = time_budget.in_steps(config, config.train.minutes, train_trial)
    with opened(config, name, resuming, branch, is_dry) as run:
        yield run


@contextlib.contextmanager
def opened(config: Config, name: str | None, resuming: bool, branch: str | None, is_dry: bool) -> Iterator[RunFolder]:
    """Yield the RunFolder, and on exit undo everything that the run changed in this process."""
    with out_of_memory_advice(), disk_advice(), contextlib.ExitStack() as cleanup:
        run = RunFolder(config, name, resuming, branch, is_dry, cleanup)
        check_trackers(config)
        cleanup.enter_context(hardware.settings_restored())
        cleanup.enter_context(leaving_group_if_finished())
        yield run


def launched_engine() -> type[Engine]:
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        from flatlm.distributed.fsdp2 import FSDP2

        return FSDP2
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        from flatlm.distributed.zero import DeepSpeed

        return DeepSpeed
    return Engine


def accelerator_options(config: Config) -> dict[str, Any]:
    """Return the Accelerator's arguments: the device, the precision and the timeout."""
    return launched_engine().accelerator_options(config)


def make_engine(config: Config, accelerator: Accelerator) -> Engine:
    return launched_engine()(config, accelerator)


def plan_run(run: RunFolder, engine: Engine) -> tuple[Config, Data, Plan, "Pretrained | None"]:
    """Return the resolved config, the data, the plan and model.init_from. This allocates no weights."""
    run.find(engine)
    with engine.main_first():  # The main process downloads the model and the tokenizer.
        config, tokenizer, init_model = resolve(run.config, run.saved)
        if run.saved:
            from flatlm.training import resume

            resume.refuse_changes(run.saved, config, run.is_branch)
        validation.refuse_next_token_uses(config)
    if engine.ranks_per_row > 1:
        from flatlm.distributed import split_probe

        split_probe.check_sizes(config)
        split_probe.refuse_other_results(config.model, engine)
    with engine.main_first():  # The main process downloads the data and builds the token cache.
        data = Data(config, tokenizer)
    run.config = engine.config = config
    plan = Plan(config, data, engine)
    commits = hub.pinned()
    if any(commits.get(name, commit) != commit for name, commit in engine.broadcast(commits).items()):
        raise RunError("a hub repository got a new commit while the processes were starting. Launch again")
    if run.saved:
        resume.check_plan(run, run.saved, config, plan)
    elif not config.train.minutes:  # With minutes, the number of steps is not known yet.
        check_schedule(config, plan.steps, 0)
    run.note_inputs(plan, init_model)
    # eval.py reads this, and need not import the objective.
    run.metadata["has_own_loss"] = validation.has_own_loss(config)
    describe_plan(plan, config, data, engine, run.path, init_model.config if init_model else None, run.is_dry)
    check_settings_are_used(config, plan)
    if config.packs_sequences and probe.mixes_packed_sequences(config.model):
        warn(
            f"in {probe.suspects(config.model)}, a sequence sees the one that is packed before it, so the results "
            "depend on the micro-batch. A layer that mixes tokens must reset its state where `where.positions` is 0"
        )
    if config.log.sample_interval != 0:
        validation.sample_prompt(config, data, tokenizer)  # A prompt that cannot be encoded fails before training.
    return config, data, plan, init_model


def build_model(run: RunFolder, plan: Plan) -> Transformer:
    """Build the model on its device. FSDP2 and tensor parallelism shard each block as it is built."""
    config, engine = run.config, run.engine
    refuse_too_large(plan, engine)
    if engine.device.type in ("cuda", "xpu"):
        torch.get_device_module(engine.device).reset_peak_memory_stats(engine.device)
    run.cleanup.enter_context(fast.plain(not config.train.fast_paths))
    if config.train.fast_paths and engine.device.type == "cuda":
        from flatlm.layers.kernels.trials import try_gpu_paths

        try_gpu_paths(config.model, engine.device, DTYPES[engine.precision])
    model = make_model(config, engine.place)
    engine.place_whole(model)
    if plan.compile:
        run.cleanup.enter_context(compiler_settings(config.model.n_layers))
        compile_model(model, plan.compile_mode, config.reads_text, plan.compiles_whole)
    return model


def load_initial_weights(engine: Engine, init_model: "Pretrained | None") -> None:
    """Load the weights of model.init_from, if it is set, and then create the optimizer's state."""
    load_init_model(engine.model, init_model, engine)
    engine.start_state()


def load_init_model(model: Any, init_model: "Pretrained | None", engine: Engine) -> None:
    if init_model:
        from flatlm.setup.starting_model import fill_from

        fill_from(init_model, model, engine)


def build_objective(run: RunFolder, plan: Plan, tokenizer: Tokenizer, init_model: "Pretrained | None") -> Objective:
    config, engine, kind = run.config, run.engine, objective_class(run.config)
    model, forward = engine.model, engine.forward
    reference = transform_of(config).reference(model, forward)
    if not reference and kind.needs_reference(config):  # a frozen copy of the starting model
        torch.manual_seed(config.seed)
        engine.reference = make_model(config, engine.place)
        engine.place_whole(engine.reference)
        if plan.compile:
            compile_model(engine.reference, "default", config.reads_text, plan.compiles_whole, frozen=True)
        reference = engine.prepare_frozen(engine.reference)
        load_init_model(engine.reference, init_model, engine)
    splitter = Splitter.for_run(config, tokenizer, plan.memory.micro_batch_size, engine.dp_rank, engine.dp_size)
    sampler = validation.make_sampler(engine, tokenizer)
    if is_causal(config.model) and (kind.samples or config.log.sample_interval != 0):
        sampler.probe()
    more = kind.more_fields(config, sampler, plan)
    called = AuxLosses(forward, model.blocks)
    objective = make_objective(
        config, tokenizer, called, reference or no_reference, engine.device, ranks=engine, splitter=splitter, **more
    )
    if config.train.overfit:
        repeat_first_batch(objective)
    return objective


def repeat_first_batch(objective: Any) -> None:
    prepare = objective.prepare
    prepared: list[Any] = []

    def prepare_once(*args: Any) -> Any:
        if not prepared:
            prepared.append(prepare(*args))
        return prepared[0]

    objective.prepare = prepare_once
