"""The training loop: one for every objective and every engine. `python train.py --help` lists the flags.

The config defines the run, and the hardware does not. A step's rows and rate follow from the step's number, and its
loss is divided by the count over the whole global batch, however that was split among processes and micro-batches.
"""

import train_cli

if __name__ == "__main__":
    ARGS, CONFIG = train_cli.parse()  # before the slow imports
    train_cli.import_libraries()

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import guards
import snapshot
import summary
import validation
from batches import Batch
from config import Config
from console import UnreachableError, command, warn
from objectives import Metrics, add, means
from optim import rate_multiplier
from run import Run


def train_step(run: Run, batches: list[Batch], metrics: Metrics) -> dict[str, float]:
    """One optimizer step on this process's micro-batches."""
    config, engine, objective, progress = run.config, run.engine, run.objective, run.progress
    multiplier = rate_multiplier(config.schedule, progress.step - 1, run.plan.steps)
    for group in engine.optimizer.param_groups:
        group["lr"] = group["peak_lr"] * multiplier
    count, tokens = engine.sum([sum(map(objective.count, batches)), sum(batch.tokens for batch in batches)])
    progress.tokens += int(tokens)
    logged = {"lr": config.optim.lr * multiplier}
    if count == 0:
        progress.skipped += 1
        warn(f"step {progress.step} skipped: nothing in its batch can be learned from")
        return logged | means(metrics, engine.gather)

    engine.seed(config.seed, progress.step)
    for batch in batches:
        with engine.accumulating(last=batch is batches[-1]):
            loss, more = objective.loss(batch.to(engine.device))
            # Engines average over processes, hence `world`. Adding 0 * loss turns a loss that is not finite into
            # gradients that are not, so every process sees it and all skip the step together.
            engine.backward(loss * (engine.world / count + 0 * loss.detach()))
        metrics = add(metrics, more | {"loss": (loss.detach(), objective.count(batch))})
    if config.log.grad_norms and is_due(progress.step, config.log.interval):
        logged |= guards.gradient_norms(run)
    logged["grad_norm"] = engine.clip_and_step()
    guards.review_gradient(run, logged["grad_norm"])
    return logged | means(metrics, engine.gather)


def is_due(step: int, interval: float) -> bool:
    """An interval given in epochs is not a whole number of steps."""
    return interval > 0 and int(step / interval + 1e-9) > int((step - 1) / interval + 1e-9)


def reason_to_end(run: Run) -> str | None:
    progress, config = run.progress, run.config
    if config.eval.patience and progress.validations_without_gain >= config.eval.patience:
        return "stopped early"
    if config.train.overfit and progress.first_loss is not None and progress.last_loss is not None:
        if run.objective.overfitted(progress.first_loss, progress.last_loss):
            return "overfitted"
    return "finished" if progress.step >= run.plan.steps else None


def evaluate(run: Run, is_last: bool) -> dict[str, float]:
    """Validate and sample, if it is time to. Returns what to log."""
    step, intervals, logged = run.progress.step, run.plan.intervals, {}
    scheduled = is_due(step, intervals["eval"])
    samples = run.config.log.sample_interval != 0 and (is_last or is_due(step, intervals["sample"]))
    if is_last or scheduled or samples:
        with run.engine.evaluating():
            if is_last or scheduled:
                if scores := validation.validate(run):
                    validation.record_scores(run, scores, scheduled)
                logged = scores | validation.scalars(run)
            if samples:
                validation.sample(run)
    return logged


def loop(run: Run, signals: list[float], after_step: Callable[[], None]) -> str:
    """Train to the end, and say what ended it."""
    config, progress, intervals = run.config, run.progress, run.plan.intervals
    deadline = run.started + 60 * (config.train.max_minutes or math.inf)
    prepared, end = None, reason_to_end(run)
    while not end:
        began, tokens, is_first = time.perf_counter(), progress.tokens, prepared is None
        if prepared is None or not config.train.overfit:
            with guards.saving_if_data_stops(run):
                prepared = run.objective.prepare(run.loader, progress.step + 1)
        step = progress.step = progress.step + 1
        metrics = train_step(run, *prepared)
        metrics |= progress.record(metrics.get("loss"), progress.tokens - tokens, time.perf_counter() - began, is_first)
        after_step()

        # One process's signal or clock decides for all, or the others would wait for it forever.
        signalled, late = run.engine.sum([len(signals), time.monotonic() > deadline])
        scores = evaluate(run, is_last=bool(late or reason_to_end(run)))
        end = reason_to_end(run) or ("out of time" if late else None)
        if end or scores or is_due(step, intervals["log"]):
            run.tracker.log({"step": step, **metrics, **scores, **run.loader.metrics()})
        run.tracker.advance()
        if not end and (signalled or step == config.train.stop_after_step):
            end = "interrupted"

        if progress.best_step == step:
            snapshot.save(run, best=True)
        scheduled = is_due(step, intervals["checkpoint"]) and not progress.failures_in_a_row  # keep the good ones
        if end or scheduled or step in config.checkpoint.milestones:
            snapshot.save(run)
    return end


def train(
    config: Config, run_name: str | None = None, resume: bool = False, branch: str | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Run a config, and return what summary.json holds."""
    with guards.out_of_memory_advice(), contextlib.ExitStack() as cleanup:
        run = Run(config, run_name, resume, branch, cleanup)
        if dry_run:
            return {"steps": run.plan.steps, "tokens": run.plan.tokens, "data": run.statistics}
        run.start()
        with guards.stop_signals(run) as signals:
            with guards.profiling(run) as after_step:
                status = loop(run, signals, after_step)
            return summary.finish(run, status)


def main(config: Config) -> None:
    if ARGS.overfit_tiny:
        from checks import overfit_gate

        raise SystemExit(0 if overfit_gate(config, train) else 1)
    train(config, ARGS.run_name, ARGS.resume, ARGS.branch, ARGS.dry_run)


if __name__ == "__main__":
    with command():
        try:
            main(CONFIG)
        except UnreachableError as error:
            main(train_cli.demo_instead(ARGS, error))
