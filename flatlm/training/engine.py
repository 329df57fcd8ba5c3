"""Accelerate's set-up, and all that differs between one process, DDP, FSDP2 and DeepSpeed.

Whatever the engine, `read` and `write` move one whole tensor at a time. Checkpoints, loading and the weight average
are built on those two, which is why a checkpoint belongs to no engine.
"""

import atexit
import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn

import choices
import hardware
import launch
from config import Config, TrainConfig
from console import UserError, warn
from optim import OPTIMIZERS, Optimizer, local, my_rows, whole

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(name: str, device: torch.device) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # "no" is also the launcher's default
    if launched != "no" and (name not in ("auto", launched) or launched not in DTYPES):
        raise UserError(f"the launcher asks for {launched}, train.precision for {name}. Set only train.precision")
    name = name if launched == "no" else launched
    if name == "bf16" and not hardware.has_bf16(device):
        warn("this hardware emulates bf16, which can be a hundred times slower. Set train.precision=auto")
    return name if name != "auto" else choices.precision(hardware.features(device))


def choose_threads(config: TrainConfig) -> int:
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    asked = os.environ.get("OMP_NUM_THREADS", "")
    by_user = int(asked) if asked.isdigit() and not (launched and asked == "1") else 0  # launchers set 1 unasked
    return config.threads or by_user or max(1, hardware.cores() // hardware.local_processes())


class Engine:
    """One process, or DDP."""

    shards_weights = False  # if so, every process must join in every forward pass
    shards_state = False
    can_compile = True
    expected: DistributedType | None = None

    def __init__(self, config: Config) -> None:
        self.config, train, device = config, config.train, hardware.choose_device(config.train.device)
        self.precision = choose_precision(train.precision, device)
        if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO").upper() != "NO":
            raise UserError("remove dynamo from the launcher's settings, and set train.compile=true")
        launch.name_ignored_settings(self.expected.value if self.expected else "")
        AcceleratorState._reset_state(reset_partial_state=True)  # a singleton, and one process may train many runs
        group = InitProcessGroupKwargs(timeout=timedelta(minutes=train.timeout_minutes))
        if device.type == "cpu" and self.expected == DistributedType.DEEPSPEED:
            group.backend = "gloo"
        self.accelerator = Accelerator(
            cpu=device.type == "cpu" and self.expected is None,
            mixed_precision="no" if self.precision == "fp32" else self.precision,
            kwargs_handlers=[group],
        )
        self.device, self.is_main = self.accelerator.device, self.accelerator.is_main_process
        self.rank, self.world = self.accelerator.process_index, self.accelerator.num_processes
        self.name = "DDP" if self.world > 1 else "single process"
        self.refuse_wrong_launch()
        if self.precision == "fp16" and self.device.type == "cpu" and self.expected != DistributedType.DEEPSPEED:
            # Accelerate would silently train in fp32.
            self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu")
        torch.set_num_threads(choose_threads(train))
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if train.fast_paths else "highest")  # TF32
        if self.device.type == "cpu" and train.fast_paths:
            hardware.keep_freed_memory()

    def refuse_wrong_launch(self) -> None:
        """Most wrong set-ups would otherwise train something else and exit 0."""
        launched = max(int(os.environ.get(name, "1")) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"))
        actual = self.accelerator.distributed_type
        if self.expected not in (None, actual):
            raise UserError(
                f"the launcher asked for {type(self).__name__}, but Accelerate set up {actual.value} on {self.device}. "
                "Without GPUs, launch with accelerate_configs/cpu_ddp.yaml, and leave ACCELERATE_USE_CPU unset"
            )
        if launched > self.world:
            raise UserError(
                f"{launched} processes were started, but each would train alone. "
                "Start them with `accelerate launch --config_file accelerate_configs/...` or torchrun"
            )
        if self.accelerator.gradient_accumulation_steps != 1:
            raise UserError("remove gradient accumulation from the launcher's settings: train.batch_size decides it")

    def place(self, block: nn.Module) -> nn.Module:
        """Called with each block as it is built, so that the host never holds the whole model.

        Frozen matrices are kept in the compute type: autocast would make that copy anyway, and keep it for backward.
        """
        for p in block.parameters():
            if not p.requires_grad and p.ndim > 1:
                p.data = p.data.to(DTYPES[self.precision])
        return block.to(self.device)

    def frozen_bytes(self) -> int:
        """Of each frozen weight in a block."""
        return DTYPES[self.precision].itemsize

    def with_autocast(self, model: nn.Module) -> nn.Module:
        """What Accelerate does for DDP, for the engines where it does not: all then compute in the same types."""
        if self.precision != "fp32":
            model.forward = torch.autocast(self.device.type, DTYPES[self.precision])(model.forward)
        return model

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        return self.accelerator.prepare_model(model.requires_grad_(False).eval(), evaluation_mode=True)

    def prepare(self, model: nn.Module) -> nn.Module:
        """Make the optimizer, and return what to call in place of the model."""
        self.own(model.to(self.device))
        forward, self.stepper = self.accelerator.prepare(model, self.optimizer)
        self.forward: Any = forward
        return forward

    def own(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = Optimizer(model, self.config.optim, DTYPES["bf16" if self.precision == "bf16" else "fp32"])
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.groups = {p: group for group in self.optimizer.param_groups for p in group["params"]}

    def seed(self, *entropy: int) -> None:
        """Dropout depends on the step and the rank alone, so there is no random state to save or to disturb."""
        seed = hash((*entropy, self.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else self.accelerator.no_sync(self.forward)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def gradient_norms(self) -> dict[str, float]:
        """Between the last backward and the step; 0 for a parameter that has none."""
        scale = self.loss_scale() or 1.0
        return {n: 0.0 if p.grad is None else float(whole(p.grad).norm()) / scale for n, p in self.trained.items()}

    def clip_and_step(self) -> float:
        """Returns the gradient's norm. If that is not finite, no process takes the step."""
        limit, scaler = self.config.optim.grad_clip or math.inf, self.accelerator.scaler
        self.accelerator.unscale_gradients()  # its clip_grad_norm_ would do that twice under FSDP2
        norm = float(whole(nn.utils.clip_grad_norm_(self.trained.values(), limit)))
        if math.isfinite(norm):
            self.stepper.step()
        elif scaler:
            scaler.update(scaler.get_scale() / 2)
        self.model.zero_grad()
        return norm

    def loss_scale(self) -> float | None:
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else None

    def state_dict(self) -> dict[str, Any]:
        """A parameter that sometimes has no gradient has had fewer updates than the others."""
        state: dict[str, Any] = {"updates": {name: self.optimizer.state[p]["step"] for name, p in self.trained.items()}}
        return state | ({"scaler": self.accelerator.scaler.state_dict()} if self.accelerator.scaler else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.trained.keys() & state.get("updates", {}).keys():
            self.optimizer.state[self.trained[name]]["step"] = state["updates"][name]
        if self.accelerator.scaler and "scaler" in state:
            self.accelerator.scaler.load_state_dict(state["scaler"])

    def start_state(self, updates: int = 0) -> None:
        """Create the optimizer's state, once the weights are in place, as it is after so many updates."""
        for group in self.optimizer.param_groups:
            for p in group["params"]:
                self.optimizer.state_of(p, group)["step"] = updates

    def read(self, p: Tensor, state: str | None = None) -> Tensor:
        """A whole parameter, or the named part of its optimizer state. Every process must call it."""
        return whole((self.optimizer.state[p][state] if state else p).detach())

    @torch.no_grad()
    def write(self, p: Tensor, value: Tensor, state: str | None = None) -> None:
        local(self.optimizer.state[p][state] if state else p).copy_(my_rows(value, p))

    def release(self, reference: nn.Module | None = None) -> None:
        """Drop gathered copies of the weights, which a write would leave stale."""

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout, no gradients, and the averaged weights if there are any."""
        self.swap_average()
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train()
        self.swap_average()

    def swap_average(self) -> None:
        self.release()
        if self.config.optim.ema_decay:
            for p in self.trained.values():
                raw, average = self.read(p).clone(), self.read(p, "average")
                self.write(p, average)
                self.write(p, raw, "average")

    def sum(self, values: Sequence[Tensor | float]) -> list[float]:
        """Over all processes, in one collective."""
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        stacked = torch.stack([torch.as_tensor(value, dtype=dtype, device=self.device) for value in values])
        if self.world > 1:
            torch.distributed.all_reduce(stacked)
        return stacked.tolist()

    def anyone(self, flag: bool) -> bool:
        """Whether a generation must go on: with sharded weights, until every process has finished."""
        return self.sum([flag])[0] > 0 if self.shards_weights else flag

    def gather(self, value: Any) -> list[Any]:
        return gather_object([value])

    def broadcast(self, value: Any) -> Any:
        return broadcast_object_list([value])[0]


class FSDP2(Engine):
    shards_weights, shards_state, expected = True, True, DistributedType.FSDP

    def __init__(self, config: Config) -> None:
        if os.environ.get("FSDP_VERSION") != "2":
            raise UserError("FSDP 1 flattens parameters and is not supported. Set fsdp_version: 2 in the launch file")
        super().__init__(config)
        self.name, self.plugin = "FSDP2", self.accelerator.state.fsdp_plugin
        if self.plugin.activation_checkpointing or os.environ.get("FSDP_OFFLOAD_PARAMS") == "true":
            raise UserError(
                "remove fsdp_activation_checkpointing and fsdp_offload_params from the launch file. "
                "Set model.activation_checkpointing=true, or offload with accelerate_configs/zero3_offload.yaml"
            )

    def place(self, block: nn.Module) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if not hasattr(self, "mesh"):
            self.mesh = init_device_mesh(self.device.type, (self.world,))
        policy = MixedPrecisionPolicy(DTYPES[self.precision], torch.float32, cast_forward_inputs=False)
        fully_shard(block, mesh=self.mesh, mp_policy=policy, reshard_after_forward=self.plugin.reshard_after_forward)
        return block

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        return self.place(self.with_autocast(model.requires_grad_(False).eval()))

    def frozen_bytes(self) -> int:
        return 4  # shards stay in fp32, and are cast as they are gathered

    def prepare(self, model: nn.Module) -> nn.Module:
        self.own(self.place(self.with_autocast(model)))
        self.forward, self.stepper = model, self.accelerator.prepare_optimizer(self.optimizer, device_placement=False)
        return model

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # putting off the reduction would keep whole gradients on every process

    def release(self, reference: nn.Module | None = None) -> None:
        for module in [*self.model.modules(), *(reference.modules() if reference else [])]:
            getattr(module, "reshard", lambda: None)()


class DeepSpeed(Engine):
    shards_state, expected = True, DistributedType.DEEPSPEED

    def __init__(self, config: Config) -> None:
        if len(set(OPTIMIZERS[config.optim.name])) > 1:
            raise UserError(
                f"optim.name={config.optim.name} works on whole matrices, and DeepSpeed hands optimizers flattened "
                "shards. Use DDP or FSDP2, or optim.name=adamw"
            )
        if config.objective.startswith("online"):
            raise UserError(
                f"{config.objective} generates between steps, which is not supported under DeepSpeed. Use FSDP2"
            )
        super().__init__(config)
        self.settings = self.accelerator.state.deepspeed_plugin.deepspeed_config
        self.stage = self.settings["zero_optimization"]["stage"]
        if self.stage not in (1, 2, 3):
            raise UserError(
                "DeepSpeed without ZeRO is DDP. Set zero_stage to 1, 2 or 3, or use accelerate_configs/ddp.yaml"
            )
        self.name, self.shards_weights = f"DeepSpeed ZeRO-{self.stage}", self.stage == 3
        self.can_compile = self.stage < 3  # its hooks swap the weights under a compiled block
        unused = [key for key in ("optimizer", "scheduler") if self.settings.pop(key, None)]
        ours = {
            "train_micro_batch_size_per_gpu": 1,  # it only counts with these; the loop does the batching
            "gradient_accumulation_steps": 1,
            "train_batch_size": self.world,
            "gradient_clipping": config.optim.grad_clip,  # it clips by itself, at 1.0 unless told
            "zero_force_ds_cpu_optimizer": False,
        }
        unused += [key for key, value in ours.items() if self.settings.get(key, value) not in (value, "auto")]
        if unused and "ACCELERATE_DEEPSPEED_CONFIG_FILE" in os.environ:
            warn(f"these keys of deepspeed_config_file are ignored: {', '.join(unused)}. The training config decides")
        self.settings |= ours

    def place(self, block: nn.Module) -> nn.Module:
        if self.stage == 3 and not hasattr(self, "model"):  # the reference, built later, is not DeepSpeed's
            import deepspeed

            offload = {"offload_param": self.settings["zero_optimization"].get("offload_param", {})}
            settings = {"train_batch_size": self.world, "zero_optimization": {"stage": 3, **offload}}
            deepspeed.zero.Init(module=block, config_dict_or_path=settings, dtype=DTYPES[self.precision])
        return block

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        return self.with_autocast(model.requires_grad_(False).eval().to(self.device, DTYPES[self.precision]))

    def prepare(self, model: nn.Module) -> nn.Module:
        self.own(self.with_autocast(model))
        self.forward, _ = self.accelerator.prepare(model, self.optimizer)
        self.zero = self.forward.optimizer
        return self.forward

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        self.forward.set_gradient_accumulation_boundary(last)
        return contextlib.nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.forward.backward(loss)  # Accelerate's would also take the step

    def gradient_norms(self) -> dict[str, float]:
        from deepspeed.utils import safe_get_full_grad

        return {n: float(safe_get_full_grad(p).norm()) / (self.loss_scale() or 1.0) for n, p in self.trained.items()}

    def clip_and_step(self) -> float:
        self.forward.step()
        return math.nan if self.zero.overflow else float(self.forward.get_global_grad_norm())

    def loss_scale(self) -> float | None:
        return self.zero.loss_scale if self.precision == "fp16" else None

    def state_dict(self) -> dict[str, Any]:
        return {"zero_scaler": {k: v for k, v in vars(self.zero.loss_scaler).items() if isinstance(v, int | float)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.precision == "fp16" and state.get("zero_scaler", {}).get("dynamic"):
            vars(self.zero.loss_scaler).update(state["zero_scaler"])

    def start_state(self, updates: int = 0) -> None:
        if self.stage == 3:  # it lends the optimizer its flat shards only during a step
            self.zero._set_fp32_optimizer_param_groups()
            super().start_state(updates)
            self.zero._clear_fp32_optimizer_param_groups()
        else:
            super().start_state(updates)
            self.zero._lazy_init_hp_params_optimizer_state()

    def read(self, p: Tensor, state: str | None = None) -> Tensor:
        from deepspeed import utils

        if p not in self.groups:
            return p.detach()
        return utils.safe_get_full_optimizer_state(p, state) if state else utils.safe_get_full_fp32_param(p)

    @torch.no_grad()
    def write(self, p: Any, value: Tensor, state: str | None = None) -> None:
        from deepspeed import utils

        value = value.to(self.device)
        if hasattr(p, "ds_tensor"):
            size = p.ds_tensor.numel()
            value = nn.functional.pad(value.flatten(), (0, size * self.world - value.numel())).view(-1, size)[self.rank]
            set_weights, set_state = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        else:
            set_weights, set_state = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if state:
            set_state(p, value, state)
            return
        getattr(p, "ds_tensor", p).copy_(value)  # the copy that computes
        if p in self.groups:
            set_weights(p, value)  # the fp32 copy that the optimizer updates

    def release(self, reference: nn.Module | None = None) -> None:
        if self.stage == 3:
            self.zero.empty_partition_cache()


def start_engine(config: Config) -> Engine:
    """The one that the launcher asked for."""
    for variable, engine in (("ACCELERATE_USE_FSDP", FSDP2), ("ACCELERATE_USE_DEEPSPEED", DeepSpeed)):
        if os.environ.get(variable, "").lower() == "true":
            return engine(config)
    return Engine(config)


@atexit.register
def _leave_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
