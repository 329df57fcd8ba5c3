"""Facts about this machine. Every `auto` setting is decided from these, never from a timing or from free memory."""

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from console import UserError


@functools.cache
def cpu_info() -> dict[str, str]:
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text(encoding="utf-8").split("\n\n")[0]
        return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.split("\n"))}
    return {}


def device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    name = cpu_info().get("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else name


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_device(name: str) -> torch.device:
    present = default_device()
    if name not in ("auto", "cpu", present.type):
        raise UserError(
            f"the device is {name}, but torch finds only {present.type} here. Set train.device or --device to auto"
        )
    on_cpu = name == "cpu" or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return torch.device("cpu") if on_cpu else present


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, a bf16 matmul is a hundred times slower than fp32."""
    if device.type == "cpu":
        return bool({"avx512_bf16", "amx_bf16"} & set(cpu_info().get("flags", "").split()))
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    return False


def has_compiler(device: torch.device) -> bool:
    found = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    return bool(found) and (device.type == "cpu" or (device.type != "mps" and find_spec("triton") is not None))


def _container_limit(name: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text(encoding="utf-8").split()]
    return []


def cores() -> int:
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    if quota := _container_limit("cpu.max"):
        counts.append(max(1, quota[0] // quota[1]))
    return min(counts)


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def total_memory(device: torch.device) -> int:
    """Bytes that one process can count on."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *_container_limit("memory.max")]) // local_processes()


def peak_memory_mb(device: torch.device) -> float:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # getrusage would report the launcher's peak if that was higher
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 2**10
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, which zeroes them page by page at every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        if libc.mallopt(mmap_threshold, 2**30):  # older versions refuse so high a threshold
            libc.mallopt(trim_threshold, 2**31 - 1)
