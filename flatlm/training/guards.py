"""What watches over the loop: signals, steps that go wrong, memory that runs out, and the profiler."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

import torch

import snapshot
from console import RunError, first_line, say, warn, write_text
from run import Run
from streams import StreamError

ADVICE = "Try a lower optim.lr, a longer warm-up, train.precision=fp32 or model.qk_norm=true"


@contextlib.contextmanager
def stop_signals(run: Run) -> Iterator[list[float]]:
    """Yields a list that stays empty until a signal asks for a stop. A second Ctrl-C gives up on saving."""
    received: list[float] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and received and time.monotonic() - received[0] > 2:  # launchers repeat it at once
            raise KeyboardInterrupt
        received.append(time.monotonic())
        run.loader.stop_retrying()

    names = ["SIGINT", "SIGTERM", "SIGUSR1"] if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, note) for name in names if (number := getattr(signal, name, None))}
    pid = run.folder / "pid"  # launchers do not pass SIGUSR1 on, so a job script sends it to this process
    try:
        if run.engine.is_main:
            write_text(pid, f"{os.getpid()}\n")
        yield received
    finally:
        if run.engine.is_main:
            pid.unlink(missing_ok=True)
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def saving_if_data_stops(run: Run) -> Iterator[None]:
    try:
        yield
    except StreamError as error:  # raised on every process, between steps, so the state is whole
        snapshot.save(run)
        raise RunError(f"{error}. Step {run.progress.step} is saved: continue with --resume") from None


@contextlib.contextmanager
def out_of_memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            raise
        raise RunError(
            f"out of memory ({first_line(error)}). Lower train.micro_batch_size (results stay the same), data.seq_len "
            "or rollout.chunk_size, set model.activation_checkpointing=true, or use accelerate_configs/fsdp2.yaml"
        ) from None


def gradient_norms(run: Run) -> dict[str, float]:
    norms = run.engine.gradient_norms()
    if idle := [name for name, norm in norms.items() if norm == 0]:
        warn(f"step {run.progress.step}: no gradient for {', '.join(idle)}")
    return {f"grad_norm/{name}": norm for name, norm in norms.items()}


def review_gradient(run: Run, norm: float) -> None:
    """Count and report a step that was skipped, and warn of a spike."""
    progress, config = run.progress, run.config
    if math.isfinite(norm):
        if progress.step > 10 and norm > config.log.spike_factor * progress.mean_grad_norm > 0:
            warn(
                f"step {progress.step}: gradient norm {norm:.3g}, after a recent mean of {progress.mean_grad_norm:.3g}"
            )
        progress.mean_grad_norm += max(0.05, 1 / progress.step) * (norm - progress.mean_grad_norm)
        progress.failures_in_a_row = 0
        return
    progress.skipped += 1
    if (scale := run.engine.loss_scale()) and scale > 1:  # how fp16 finds its scale, and no failure
        say(f"step {progress.step} skipped: fp16 overflowed, and the loss scale is now {scale:g}")
        return
    progress.failures_in_a_row += 1
    warn(f"step {progress.step} skipped: the loss or its gradient is not finite. {ADVICE}")
    if progress.failures_in_a_row >= config.train.max_skipped_steps:
        raise RunError(
            f"training diverged: {progress.failures_in_a_row} steps in a row were not finite. Checkpoints in "
            f"{run.folder} are intact; branch from one with --from. {ADVICE}"
        )


@contextlib.contextmanager
def profiling(run: Run) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step."""
    done, train = run.progress.step, run.config.train
    stops = [step for step in (run.plan.steps, train.stop_after_step) if step and step > done]
    if not (train.profile and run.engine.is_main and stops):
        yield lambda: None
        return
    steps = range(done + 1, min(done + 5, *stops) + 1)
    unmeasured = min(2, len(steps) - 1)  # the first steps compile and allocate

    def report(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(run.folder / "profile.json"))
        order = "self_cpu_time_total" if run.engine.device.type == "cpu" else "self_device_time_total"
        text = f"Steps {steps[unmeasured]} to {steps[-1]}\n{profiler.key_averages().table(order, row_limit=15)}"
        write_text(run.folder / "profile.txt", text)
        say(f"{text}The trace is {run.folder / 'profile.json'}")

    schedule = torch.profiler.schedule(wait=0, warmup=unmeasured, active=len(steps) - unmeasured, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=report) as profiler:
        yield profiler.step
