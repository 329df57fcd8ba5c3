"""The training loop: one for every objective and every engine. `python train.py --help` lists the flags.

The config defines the run, and the hardware does not. A step's rows and rate follow from the step's number, and its
loss is divided by the count over the whole global batch, however that was split among processes and micro-batches.
"""

import train_cli

if __name__ == "__main__":
    ARGS, CONFIG = train_cli.parse()  # before the slow imports

import contextlib
import math
import shlex
import time
from collections.abc import Callable
from typing import Any

import guards
from batches import Batch
from config import Config
from console import UnreachableError, command, say, warn
from objectives import Metrics, add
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
        return logged | means(run, metrics)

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
    return logged | means(run, metrics)


def means(run: Run, metrics: Metrics) -> dict[str, float]:
    """Each metric's sum over its count, both taken over all processes."""
    totals = run.engine.sum([value for pair in metrics.values() for value in pair] + [0])
    return {
        name: total / count for name, total, count in zip(metrics, totals[::2], totals[1::2], strict=False) if count
    }


def validate(run: Run) -> dict[str, float]:
    """Scores over all held-out data, and for each source if there are several."""
    totals: Metrics = {}
    for source in run.data.validation:
        for number, batches in enumerate(run.data.validation_batches(source, run.splitter)):
            metrics = run.objective.validate(batches, number)
            totals = add(totals, metrics)
            if len(run.data.validation) > 1:
                totals = add(totals, {f"loss/{source}": metrics["loss"]})
    scores = {f"val_{name}": value for name, value in means(run, totals).items()}
    if "val_bits_per_byte" in scores:
        scores["val_perplexity"] = math.exp(min(scores["val_loss"], 700))
    return scores


def record_scores(run: Run, scores: dict[str, float]) -> bool:
    """Whether they are the best so far."""
    progress, score, sign = run.progress, run.objective.score, 1 if run.objective.higher_is_better else -1
    gain = sign * (scores[score] - progress.best.get(score, -sign * math.inf))
    progress.latest = scores
    progress.validations_without_gain = 0 if gain > run.config.eval.min_delta else progress.validations_without_gain + 1
    if gain > 0:
        progress.best, progress.best_step = scores, progress.step
    return gain > 0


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


def loop(run: Run, signals: list[float], after_step: Callable[[], None]) -> str:
    """Train to the end, and say what ended it."""
    config, progress, intervals = run.config, run.progress, run.plan.intervals
    deadline = run.started + 60 * (config.train.max_minutes or math.inf)
    first_step, prepared, end = progress.step + 1, None, reason_to_end(run)
    while not end:
        step = progress.step = progress.step + 1
        began, tokens = time.perf_counter(), progress.tokens
        prepared = prepared if prepared and config.train.overfit else run.objective.prepare(run.loader, step)
        metrics = train_step(run, *prepared)
        metrics |= progress.record(
            metrics.get("loss"), progress.tokens - tokens, time.perf_counter() - began, step > first_step
        )
        after_step()

        # One process's signal or clock decides for all, or the others would wait for it forever.
        signalled, late = run.engine.sum([len(signals), time.monotonic() > deadline])
        end = reason_to_end(run) or ("out of time" if late else None)
        validates, is_best = bool(end) or is_due(step, intervals["eval"]), False
        samples = config.log.sample_interval != 0 and (end or is_due(step, intervals["sample"]))
        if validates or samples:
            with run.engine.evaluating():
                scores = validate(run) if validates else {}
                if samples:
                    run.sample()
            is_best = bool(scores) and record_scores(run, scores)
            metrics |= scores | (run.scalars() if validates else {})
            end = end or reason_to_end(run)
        if validates or is_due(step, intervals["log"]):
            run.tracker.log({"step": step, **metrics, **run.loader.metrics()})

        if not end and (signalled or step == config.train.stop_after_step):
            end = "interrupted"
        if is_best:
            run.save(best=True)
        scheduled = is_due(step, intervals["checkpoint"]) and not progress.failures_in_a_row  # keep the good ones
        if end or scheduled or step in config.checkpoint.milestones:
            run.save()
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
        signals = cleanup.enter_context(guards.stop_signals())
        run.publish_pid()
        with guards.profiling(run) as after_step:
            status = loop(run, signals, after_step)
        summary = run.finish(status)
        say(closing_words(run, summary))
        return summary


def closing_words(run: Run, summary: dict[str, Any]) -> str:
    text = f"{summary['status']} at step {summary['steps']}, after {summary['wall_clock_sec']:.0f} s"
    if run.config.train.overfit:
        return text
    if summary["status"] == "interrupted":
        return f"{text}. Saved: repeat the command with --resume to continue {run.folder}"
    if (score := run.progress.best.get(run.objective.score)) is not None:
        text += f"; best {run.objective.score} {score:.4f}, at step {summary['best_step']}"
    sample = f"--- sample ---\n{run.last_sample}\n--------------\n" if run.last_sample else ""
    plot = f"plot: {run.folder / 'loss.png'}\n" if run.config.log.plot else ""
    how = "--chat" if run.config.objective != "pretrain" and run.tokenizer.chats else '--prompt "The "'
    text += f"\n{run.config.notice}" * bool(run.config.notice)
    return f"{sample}{text}\n{plot}next: {train_cli.invocation('generate')} {shlex.quote(str(run.folder))} {how}"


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
