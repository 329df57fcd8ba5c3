"""Processes that train side by side, each on a GPU or on a share of the cores."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any

import loky  # whose workers, unlike the standard library's, get their own environment before anything is imported
import torch

from flatlm.common import hardware

VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


def room_for(device: torch.device, memory: int) -> int:
    """How many runs that each need so many bytes can train at once."""
    if device.type in VISIBLE:
        return torch.get_device_module(device).device_count()
    fitting = int(0.7 * hardware.total_memory(device) / (memory + 2**29))
    return max(1, min(hardware.cores(), fitting)) if device.type == "cpu" else 1


def environment(kind: str, devices: int, slot: int) -> dict[str, str]:
    """With more slots than GPUs, they share."""
    if kind not in VISIBLE:
        return {}
    names = os.environ[VISIBLE[kind]].split(",") if os.environ.get(VISIBLE[kind]) else range(devices)
    return {VISIBLE[kind]: str(names[slot % devices])}


def follow(parent: int) -> None:
    """A worker leaves Ctrl-C to its run, which saves, and does not outlive its parent."""

    def watch() -> None:
        while True:
            time.sleep(1)
            if os.getppid() != parent:
                os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Here:
    """The slot that is this process."""

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args))
        return future


@contextlib.contextmanager
def worker(device: torch.device, slot: int) -> Iterator[Executor]:
    """If the sweep is stopped or fails, the worker's run saves first."""
    env = environment(device.type, room_for(device, 0), slot)
    env["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # or loky replaces a worker that grows, and `pid` is no longer its own
    executor = loky.ProcessPoolExecutor(1, initializer=follow, initargs=(os.getpid(),), env=env)
    pid = executor.submit(os.getpid)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield executor
    except BaseException:
        with contextlib.suppress(ProcessLookupError, loky.BrokenProcessPool):
            os.kill(pid.result(), signal.SIGTERM)
        raise
    finally:
        executor.shutdown()
        signal.signal(signal.SIGTERM, before)


class Slot(contextlib.ExitStack):
    """A worker, which can be replaced by a new process."""

    def __init__(self, device: torch.device, number: int) -> None:
        super().__init__()
        self.device, self.number = device, number
        self.restart()

    def restart(self) -> None:
        self.close()
        self.executor = self.enter_context(worker(self.device, self.number))

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        with contextlib.suppress(BrokenExecutor):  # it was killed while idle
            return self.executor.submit(function, *args)
        self.restart()
        return self.executor.submit(function, *args)
