"""Builds the Accelerator's arguments from the config and the launcher's settings, and reports those that it ignores.

`accelerate launch` passes its flags and its launch file to the workers as environment variables, which are read here.
"""

import os
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch.distributed import distributed_c10d

from config import Config, TrainConfig
from flatlm.common import hardware
from flatlm.common.console import warn
from flatlm.common.errors import UserError

# For each ignored launcher setting: its environment variable, and the value that the launcher sets by default.
IGNORED = {
    "fsdp_sharding_strategy": ("FSDP_SHARDING_STRATEGY", "FULL_SHARD"),
    "fsdp_min_num_params": ("FSDP_MIN_NUM_PARAMS", "100000000"),
    "fsdp_auto_wrap_policy": ("FSDP_AUTO_WRAP_POLICY", None),
    "fsdp_transformer_layer_cls_to_wrap": ("FSDP_TRANSFORMER_CLS_TO_WRAP", None),
    "fsdp_backward_prefetch": ("FSDP_BACKWARD_PREFETCH", None),
    "fsdp_state_dict_type": ("FSDP_STATE_DICT_TYPE", None),
    "fsdp_forward_prefetch": ("FSDP_FORWARD_PREFETCH", "false"),
    "fsdp_use_orig_params": ("FSDP_USE_ORIG_PARAMS", "true"),
    "fsdp_cpu_ram_efficient_loading": ("FSDP_CPU_RAM_EFFICIENT_LOADING", "true"),
    "fsdp_sync_module_states": ("FSDP_SYNC_MODULE_STATES", "true"),
    "fsdp_activation_checkpointing_offload": ("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD", "false"),
    "fsdp_ignored_modules": ("FSDP_IGNORED_MODULES", None),
    "zero3_init_flag": ("ACCELERATE_DEEPSPEED_ZERO3_INIT", "false"),
    "zero3_save_16bit_model": ("ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL", "false"),
    "deepspeed_moe_layer_cls_names": ("ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES", None),
}


def check_launcher(config: Config) -> None:
    """Reject launcher settings that ask for a different result. Warn about those that only tune speed or memory."""
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO").upper() != "NO":
        raise UserError("remove dynamo from the launcher's settings, and set train.compile=true")
    clip = os.environ.get("ACCELERATE_GRADIENT_CLIPPING", "auto")
    if clip.lower() not in ("auto", "none") and float(clip) != config.optim.grad_clip:
        raise UserError(f"remove gradient_clipping from the launcher's settings, and set optim.grad_clip={clip}")
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "false") != "false":
        raise UserError(
            "remove parallelism_config from the launcher's settings, and set train.tensor_parallel or "
            "train.context_parallel. The remaining processes are data-parallel"
        )
    if ignored := [key for key, (variable, default) in IGNORED.items() if os.environ.get(variable, default) != default]:
        warn(
            f"these launcher settings are ignored: {', '.join(ignored)}. Each block is sharded as it is built, and all "
            "engines share one checkpoint format. You can remove them from the launch file"
        )


def choose_precision(name: str, device: torch.device) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # "no" is also the launcher's default
    if launched != "no" and (name not in ("auto", launched) or launched not in ("bf16", "fp16")):
        raise UserError(
            f"the launcher asks for {launched} mixed precision, but train.precision is {name}. Remove mixed_precision "
            "from the launcher's settings, and set only train.precision"
        )
    name = name if launched == "no" else launched
    if name == "bf16" and not hardware.has_bf16(device):
        warn("this hardware emulates bf16, which can be a hundred times slower. Set train.precision=auto")
    return name if name != "auto" else hardware.precision(hardware.features(device))


def choose_threads(config: TrainConfig) -> int:
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    asked = os.environ.get("OMP_NUM_THREADS", "")
    by_user = int(asked) if asked.isdigit() and not (launched and asked == "1") else 0  # Launchers default to 1.
    return config.threads or by_user or max(1, hardware.cores() // hardware.local_processes())


def accelerator_options(config: Config, expected: DistributedType | None) -> dict[str, Any]:
    device = hardware.choose_device(config.train.device)
    precision = choose_precision(config.train.precision, device)
    check_launcher(config)
    AcceleratorState._reset_state(reset_partial_state=True)  # It is a singleton, but a process may train many runs.

    timeout = timedelta(minutes=config.train.timeout_minutes)
    # The process groups that DeviceMesh and DeepSpeed create use torch's default timeouts: ten minutes for NCCL.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    group = InitProcessGroupKwargs(timeout=timeout)
    if device.type == "cpu" and expected == DistributedType.DEEPSPEED:
        group.backend = "gloo"
    return {
        "cpu": device.type == "cpu" and expected is None,
        "mixed_precision": "no" if precision == "fp32" else precision,
        "kwargs_handlers": [group],
    }


def divisors(number: int) -> str:
    return ", ".join(str(size) for size in range(1, number + 1) if number % size == 0)


def refuse_wrong_launch(config: TrainConfig, accelerator: Accelerator, expected: DistributedType | None) -> None:
    """Reject a launch that Accelerate did not set up as asked. Most would otherwise train wrongly and exit with 0."""
    launched = max(int(os.environ.get(name, "1")) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"))
    actual = accelerator.distributed_type
    if expected and expected != actual:
        raise UserError(
            f"the launcher asked for {expected.value}, but Accelerate set up {actual.value} on {accelerator.device}. "
            "Without GPUs, launch with accelerate_configs/cpu_ddp.yaml, and leave ACCELERATE_USE_CPU unset"
        )
    if launched > accelerator.num_processes:
        raise UserError(
            f"{launched} processes were started, but each would train alone. "
            "Start them with `accelerate launch --config_file accelerate_configs/...` or torchrun"
        )
    if accelerator.gradient_accumulation_steps != 1:
        raise UserError(
            "remove gradient accumulation from the launcher's settings. It follows from train.batch_size and "
            "train.micro_batch_size"
        )
    if (world := accelerator.num_processes) % (size := config.context_parallel * config.tensor_parallel):
        raise UserError(
            f"train.context_parallel times train.tensor_parallel is {size}, and must divide the number of processes, "
            f"{world}. Make it one of {divisors(world)}, or launch more with --num_processes"
        )


def configure_torch(config: TrainConfig, device: torch.device) -> None:
    torch.set_num_threads(choose_threads(config))
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if config.fast_paths else "highest")  # TF32
    if device.type == "cpu" and config.fast_paths:
        hardware.keep_freed_memory()
