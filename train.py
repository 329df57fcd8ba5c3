"""The training loop, for every objective and every kind of parallelism. `python train.py --help` lists the flags.

A config gives the same run on any number of devices. Each step's data and learning rate follow from the step number.
The summed loss is divided by the count of the whole global batch (in pretraining, its number of target tokens), so the
split into ranks and micro-batches does not change the gradient.

The CPU does not wait for the GPU: losses and metrics stay on the device until a log line is due.
"""

from flatlm.setup import cli

if __name__ == "__main__":
    ARGS, CONFIG = cli.parse()  # Parse before importing torch, so that --help and config errors are quick.
    cli.import_libraries()

from typing import Any

import torch
from accelerate import Accelerator

from config import Config
from data import Batch, Loader
from flatlm.distributed.engine import Engine
from flatlm.setup import launch
from flatlm.training import checkpoints, cuda_graph, fault_tolerance, validation
from flatlm.training.log import Log
from loss import Metrics, Objective, well_formed
from optim import Optimizer, set_learning_rate


def train(
    config: Config, run_name: str | None = None, resume: bool = False, branch: str | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Train with this config, and return the contents of summary.json.

    `branch` is a checkpoint from which a new run continues, as with --from. A dry run trains nothing, and returns the
    plan: the number of steps, the tokens and the memory that were worked out from the config.
    """
    with launch.run_folder(config, run_name, resume, branch, dry_run, train_in) as run:
        return train_in(run)


def train_in(run: launch.RunFolder, make_log: type[Log] = Log) -> dict[str, Any]:
    """Set up the model, optimizer, objective and data of a run whose folder is open, and run the training loop."""
    # Set up the hardware and the data. The engine hides the differences between one process, DDP, FSDP2 and DeepSpeed.
    accelerator = Accelerator(**launch.accelerator_options(run.config))
    engine = launch.make_engine(run.config, accelerator)
    tasks = validation.load_tasks(run.config.eval.tasks)
    config, data, plan, init_model = launch.plan_run(run, engine)  # This decides the settings left as null or auto.
    if run.is_dry:
        return plan.brief()

    # Build the model and its optimizer. Objectives call engine.forward, which is the model wrapped in autocast and DDP.
    torch.manual_seed(config.seed)  # Every rank uses the same seed, so all start from the same weights.
    model = launch.build_model(run, plan)  # the Transformer of model.py, sharded and compiled if the plan says so
    optimizer = Optimizer(model, config.optim, engine.matrix_dtype, engine.world > 1, model.parameters())
    engine.before_prepare(model, optimizer)
    if engine.uses_prepare:
        engine.forward, optimizer = accelerator.prepare(model, optimizer)
    engine.after_prepare(optimizer)
    launch.load_initial_weights(engine, init_model)

    # The objective (see loss.py) computes the loss. It holds the reference model or the RL sampler, if it needs one.
    objective = launch.build_objective(run, plan, data.tokenizer, init_model)
    loader = Loader(
        data, objective.steps_per_draw(), objective.splitter, engine.device.type == "cuda", engine.broadcast_bytes
    )
    # `log` tracks the run's progress, and decides when to validate, save and stop. If the run's length is given in
    # minutes, `train_in` is first run briefly with a silent log, to measure how many steps will fit.
    log = make_log(run, plan, objective, loader)
    # This is accumulate_gradients, captured as a CUDA graph if the setting train.compile_mode enables that.
    accumulate = cuda_graph.replayed(accumulate_gradients, plan)

    # A checkpoint holds the model, the optimizer and everything in `state`. To save and resume an object of your own,
    # add it here. It needs the methods state_dict and load_state_dict.
    state = {"data": loader, "objective": objective, "progress": log}
    checkpoints.start_or_resume(run, state)

    with fault_tolerance.saving_on_errors_and_signals(run, state):
        if config.model.init_from and log.needs_initial_scores():
            log.add_initial_scores(validation.validate(objective, data, engine, tasks))

        for step in log.remaining_steps():
            batches, count, tokens = next_batches(step, objective, loader, engine, log)
            log.add(lr=set_learning_rate(optimizer, config, log.scheduled_step(step), plan.steps))
            if batches:
                metrics = accumulate(objective, engine, batches, count, tokens)
                grad_norm = engine.clip_grad_norm()  # Gradient clipping. DeepSpeed also updates the weights here.
                optimizer.step()  # The update is skipped if the gradient norm is not finite.
                model.zero_grad()
                objective.model.after_step(metrics, grad_norm, engine.reduce)  # Custom layers update their buffers.
                log.add(*metrics, grad_norm=grad_norm)  # log.add(name=value) logs any number or tensor of yours.
            log.end_step(step)

            if log.is_due("eval"):
                log.add_scores(validation.validate(objective, data, engine, tasks))
            if log.is_due("sample"):
                log.add_sample(validation.sample(objective, data, engine))
            log.write()  # When a log line is due, this writes it to the console, metrics.csv and the trackers.
            if names := log.checkpoints_due():
                checkpoints.save(run, state, names)
            if log.status:  # The run is finished, has stopped early, is out of time, or got a signal.
                break
    return log.finish()


def next_batches(
    step: int, objective: Objective, loader: Loader, engine: Engine, log: Log
) -> tuple[list[Batch], float, float]:
    """Return this rank's micro-batches, the count that divides the loss, and the number of tokens in the step.

    Both numbers are totals over the global batch. The list of micro-batches is empty if the step is skipped.
    """
    # A run that crashed after its optimizer step, say in validation, resumes at that same step. log.begin_step then
    # returns False, so that only the validation and the saving are done again.
    if not log.begin_step(step):
        return [], 0, 0
    batches, metrics = objective.prepare(loader, step)  # Online RL samples its rollouts here.
    count, tokens = engine.sum([sum(map(objective.count, batches)), sum(batch.tokens for batch in batches)])
    log.add(metrics)
    if count == 0 or step in engine.config.data.skip_steps:
        log.say_skipped(step, is_empty=count == 0)
        return [], 0, 0
    log.count_tokens(tokens)
    engine.begin_step(step)  # This seeds dropout from the step and the rank, so checkpoints need no RNG state.
    objective.begin_step(batches, engine.sum)
    return batches, count, tokens


def accumulate_gradients(
    objective: Objective, engine: Engine, batches: list[Batch], count: float, tokens: float
) -> list[Metrics]:
    """Do gradient accumulation: run forward and backward on each micro-batch, and return the metrics of each.

    This adds the gradient of the global batch's mean loss to every `p.grad`. In fp16, `p.grad` is still multiplied by
    the loss scale, and under DeepSpeed it stays None. When a CUDA graph replays this function, its Python does not run.
    """
    metrics = []
    for number, host_batch in enumerate(batches, 1):
        batch = host_batch.to(engine.device)
        # Ranks synchronize gradients only on the last micro-batch. `layers` collects the layers' auxiliary losses.
        with engine.accumulating(last=number == len(batches)), objective.model.collecting(batch) as layers:
            loss, loss_metrics = well_formed(objective.loss(batch))  # The loss is a sum over the micro-batch.
            # The engine averages gradients over the data-parallel ranks. Multiplying by dp_size makes that a sum.
            mean = loss * (engine.dp_size / count) + layers.aux_loss * (engine.dp_size / tokens)
            # An infinite loss can have finite gradients. `1 + 0 * mean` makes them NaN, so every rank skips the update.
            engine.accelerator.backward(mean * (1 + 0 * mean.detach()))
        metrics.append(loss_metrics | layers.metrics | {"loss": (loss.detach(), objective.count(host_batch))})
    engine.end_backward()
    return metrics


if __name__ == "__main__":
    cli.main(train, CONFIG, ARGS)
