"""train.profile: a trace and a table of a launch's third to fifth steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from config import TrainConfig
from flatlm.common.console import say
from flatlm.common.files import write_text


@contextlib.contextmanager
def profile(
    train: TrainConfig, done: int, total: int, device: torch.device, folder: Path, writes: bool
) -> Iterator[torch.profiler.profile | None]:
    """Yield the profiler, if there is to be one. `done` of the `total` steps were taken before this launch."""
    stops = [step for step in (total, train.stop_after_step) if step and step > done]
    if not (train.profile and writes and stops):
        yield None
        return
    steps = range(done + 1, min(done + 5, *stops) + 1)
    unmeasured = min(2, len(steps) - 1)  # the first steps compile and allocate

    def report(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(folder / "profile.json"))
        order = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
        text = f"Steps {steps[unmeasured]} to {steps[-1]}\n{profiler.key_averages().table(order, row_limit=15)}"
        write_text(folder / "profile.txt", text)
        say(f"{text}The trace is {folder / 'profile.json'}")

    schedule = torch.profiler.schedule(wait=0, warmup=unmeasured, active=len(steps) - unmeasured, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=report) as profiler:
        yield profiler
