"""Detect this machine's hardware, and choose the precision and kernels that suit it.

Every `auto` setting is decided from these fixed properties, never from a timing or from free memory.
"""

import contextlib
import ctypes
import os
import platform
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from flatlm.common.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense half-precision TFLOP/s with fp32 accumulation, from the vendors' data sheets. The first matching name is used.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "B200": 2250, "A100": 312}
PEAK_TFLOPS |= {"L40S": 362, "L4": 121, "RTX 4090": 165, "RTX 3090": 71, "V100": 125, "T4": 65}
CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE = 34, 100  # 100 is also returned if CUDA_VISIBLE_DEVICES hides all GPUs


class Features(NamedTuple):
    """What a device and this build of torch support. `features(device)` detects it."""

    kind: str  # cpu, cuda, mps or xpu
    generation: tuple[int, int] = (0, 0)  # NVIDIA's compute capability
    bf16: bool = False  # supported natively, not emulated
    flash: bool = False  # CUDA's flash attention, which needs an A100 or later
    memory: int = 0  # bytes
    # These kernels are tested before the first step, and turned off if they fail:
    varlen: bool = False  # flash attention over packed documents and sliding windows
    cudnn: bool = False  # cuDNN's attention, which is faster than flash attention from the H100 on
    grouped_mm: bool = False  # one matmul for all experts


VOLTA, AMPERE, HOPPER = (7, 0), (8, 0), (9, 0)
WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else name


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_nvidia_gpu() -> bool:
    """Ask the NVIDIA driver whether there is a GPU, because torch does not report one that its build cannot use."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) not in (CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE)


def why_gpu_is_unusable(present: torch.device) -> str | None:
    """Return the reason why this build of torch cannot use the machine's NVIDIA GPU, or None if there is none."""
    if present.type == "cuda" and torch.version.cuda:
        oldest = min(divmod(int(re.sub(r"\D", "", arch)), 10) for arch in torch.cuda.get_arch_list())
        if torch.cuda.get_device_capability() < oldest:
            return f"it has no kernels for the {device_name(present)}"
    elif present.type == "cpu" and has_nvidia_gpu():
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:  # a build without CUDA, or a driver that is too old for it
            return str(error).partition(". ")[0]
    return None


def choose_device(name: str) -> torch.device:
    """Return the device for a value of train.device or --device. Every command calls this before it runs a model."""
    # On the H100 and later, torch prefers cuDNN attention, which builds a new plan for every sequence length. That is
    # slow for chats and generation, so kernels/attention.py turns it on only where shapes are fixed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if name == "cpu" or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    present = default_device()
    if reason := why_gpu_is_unusable(present):
        wheel = f"torch=={torch.__version__.partition('+')[0]}+cu126 --index-url https://download.pytorch.org/whl/cu126"
        raise UserError(
            f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it: {reason}. For a CUDA 12 "
            f"driver, or a GPU as old as the V100, install another build (docs/hardware.md lists them):\n"
            f"  pip install {wheel}\nTo run on the CPU, set train.device=cpu, or --device cpu"
        )
    if name not in ("auto", present.type):
        raise UserError(
            f"the device is {name}, but torch finds only {present.type} here. Set train.device or --device to auto"
        )
    return present


def has_bf16(device: torch.device) -> bool:
    """Return True if the device supports bf16 natively. An emulated bf16 matmul is 100 times slower than fp32."""
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    return False


_features: dict[str, Features] = {}  # a plain dict, so that code under torch.compile can read it


def features(device: torch.device) -> Features:
    if device.type not in _features:
        is_nvidia = device.type == "cuda" and not torch.version.hip
        generation = torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
        flash = generation >= AMPERE and torch.backends.cuda.is_flash_attention_available()
        _features[device.type] = Features(
            kind=device.type,
            generation=generation,
            bf16=has_bf16(device),
            flash=flash,
            memory=total_memory(device),
            varlen=flash and find_spec("torch.nn.attention.varlen") is not None,
            cudnn=generation >= HOPPER and torch.backends.cudnn.is_available(),
            grouped_mm=generation[0] in (9, 10),  # on other GPUs, torch loops on the host and syncs in each call
        )
    return _features[device.type]


def turn_off(device: torch.device, kernel: str) -> None:
    """Disable a kernel for the rest of this process. `kernel` is the name of a field of Features."""
    change: dict[str, Any] = {kernel: False}
    _features[device.type] = features(device)._replace(**change)


def precision(device: Features) -> str:
    """Choose the default precision. A T4 or V100 has no bf16, but is several times as fast in fp16 as in fp32."""
    if device.bf16:
        return "bf16"
    return "fp16" if device.generation >= VOLTA else "fp32"


def compile_repays(device: Features, flops: float, block_calls: int) -> bool:
    """Return True if an eager run would take over four minutes. Compiling costs about one, and saves about a quarter.

    In eager mode a GPU reaches about 30% of its peak, unless it waits for Python, which needs about 2 ms for a block's
    forward and backward pass. On a CPU, flatlm's own kernels are as fast as compiled ones.
    """
    if device.kind in ("cpu", "mps"):
        return False
    peak = 1e15 if device.generation >= HOPPER else 3e14 if device.bf16 else 7e13  # an H100, an A100, a T4
    return max(flops / (0.3 * peak), 2e-3 * block_calls) > 240


def peak_flops(device: torch.device) -> float | None:
    """Return the device's rated peak FLOP/s in half precision, or None if it is not in PEAK_TFLOPS."""
    name = device_name(device)
    return next((1e12 * peak for model, peak in PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", name)), None)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device. On CUDA the copy is from pinned memory, so the host does not wait for it."""
    # On MPS, or in a CUDA graph, an asynchronous copy could outlive the temporary that it reads.
    if tensor.is_cpu and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def missing_for_compile(device: torch.device) -> str | None:
    """Return the requirement of torch.compile that this machine lacks, or None if it has them all."""
    if device.type == "mps":
        return "a device other than MPS"
    if not shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")):
        return "a C++ compiler"
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or "")
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        return "Python.h (the python3-dev package)"
    return "Triton" if device.type != "cpu" and find_spec("triton") is None else None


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
    """Return the bytes of device memory for one process. On a CPU, the local processes share the RAM equally."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min([psutil.virtual_memory().total, *_container_limit("memory.max")]) // local_processes()


def peak_memory_mb(device: torch.device) -> float:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_allocated(device) / 2**20
    if device.type == "mps":  # MPS records no peak, but its allocator keeps the memory that it has taken
        return torch.mps.driver_allocated_memory() / 2**20
    if sys.platform == "linux":  # getrusage would report the launcher's peak if that was higher
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 2**10
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the OS, which would zero them again page by page at every step.

    This uses more memory, so nothing is changed if the user has set MALLOC_MMAP_THRESHOLD_.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        if libc.mallopt(mmap_threshold, 2**30):  # older versions refuse so high a threshold
            libc.mallopt(trim_threshold, 2**31 - 1)


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    """Restore torch's process-wide settings and CPU random state on exit, so that a run does not affect its caller."""
    threads = torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    matmul_precision = torch.get_float32_matmul_precision()
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        if deterministic != torch.are_deterministic_algorithms_enabled():  # setting it imports the compiler
            torch.use_deterministic_algorithms(deterministic)
