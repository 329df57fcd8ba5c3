"""Runs a model and its optimizer on one process or under DDP. fsdp2.py and zero.py override what differs for them.

In every engine, `read` and `write` move one whole, unsharded tensor at a time. Checkpoints, loading weights and
validating the EMA use only these two methods, so any engine can load any engine's checkpoint.
"""

import atexit
import contextlib
import functools
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.utils import broadcast
from torch import Tensor, nn

from config import Config
from flatlm.common.errors import RunError, first_line
from flatlm.common.hardware import DTYPES
from flatlm.distributed import launch_config
from flatlm.models import probe
from flatlm.optimizers.tensors import clip_, local, local_shard, whole
from optim import Optimizer

SLOTS = 8  # numbers that fit in the all-reduce that begins every exchange
MAIN_FIRST_TIMEOUT = timedelta(days=14)  # Tokenizing can take days. If the main process dies, the wait ends at once.
GRACE_SECONDS = 5  # lets a failed rank print its error, since a launcher kills all ranks when one exits


class PeerError(RunError):
    """Raised on the other ranks when one rank announces that it has failed."""


@functools.cache
def host_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=timeout)


class Ranks:
    """Lets the ranks agree on counts, signals and failures. Every rank must make the same calls in the same order.

    The ranks communicate on the host, through a gloo group of their own. Every exchange begins with an all-reduce of a
    small tensor of fixed size, whose first element flags a failure. So a failed rank's announcement pairs up with
    whichever exchange the other ranks have reached, and all ranks leave the training loop together.
    """

    def __init__(self, rank: int, world: int) -> None:
        self.rank = rank
        self.world = world
        self.is_main = rank == 0
        self.ranks_per_row = 1  # Under context or tensor parallelism, this many ranks train on the same examples.
        self.group = host_group() if world > 1 else None
        self.main_first_group = host_group(MAIN_FIRST_TIMEOUT) if world > 1 else None

    def all_reduce(self, values: Sequence[Any], failure: str | None = None) -> list[float]:
        """Sum host numbers over all ranks, or raise PeerError if another rank has failed."""
        numbers = np.zeros(1 + max(SLOTS, len(values)))
        numbers[: 1 + len(values)] = [failure is not None, *map(float, values)]
        if self.group:
            dist.all_reduce(torch.from_numpy(numbers[: 1 + SLOTS]), group=self.group)
            if numbers[0]:
                first = next(filter(None, self.exchange(failure)))
                if failure is None:
                    raise PeerError(first)
            elif len(values) > SLOTS:
                dist.all_reduce(torch.from_numpy(numbers[1 + SLOTS :]), group=self.group)
        return numbers[1 : 1 + len(values)].tolist()

    def sum(self, values: Sequence[Any]) -> list[float]:
        """Sum host numbers over the data-parallel ranks."""
        return [total / self.ranks_per_row for total in self.all_reduce(values)]

    def reduce(self, tensor: Tensor) -> Tensor:
        """Sum a device tensor over the data-parallel ranks. The host does not wait for it."""
        if self.world == 1:
            return tensor
        total = tensor.detach() / self.ranks_per_row
        dist.all_reduce(total)
        return total

    def any_rank(self, flag: bool) -> bool:
        return self.all_reduce([flag])[0] > 0

    def exchange(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def raise_if_peer_failed(self) -> None:
        """Raise PeerError if another rank has failed. Call this before a device collective that could then hang."""
        self.all_reduce([])

    def announce_failure(self, error: Exception) -> None:
        self.all_reduce([], failure=f"process {self.rank} failed ({first_line(error)})")

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """Run the block on the main process first. The other ranks wait, and raise PeerError if it fails.

        Unlike Accelerate's `main_process_first`, this is not limited by train.timeout_minutes.
        """

        def meet() -> None:
            if self.main_first_group:
                dist.all_reduce(torch.zeros(1), group=self.main_first_group)

        if not self.is_main:
            meet()
            self.raise_if_peer_failed()
            yield
            return
        try:
            yield
        except Exception as error:
            meet()
            self.announce_failure(error)
            raise
        meet()
        self.raise_if_peer_failed()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. Values are pickled, so use this only for log lines, validation and rollouts."""
        self.raise_if_peer_failed()
        return self.exchange(value)

    def gather_shares(self, value: Any) -> list[Any]:
        """Return each data-parallel rank's value."""
        return self.gather(value)[:: self.ranks_per_row]

    def broadcast(self, value: Any) -> Any:
        """Return the main process's value, which is pickled."""
        self.raise_if_peer_failed()
        values = [value]
        if self.group:
            dist.broadcast_object_list(values, 0, group=self.group)
        return values[0]

    def broadcast_bytes(self, payload: bytes | None) -> bytes:
        """Return the main process's bytes, without pickling them."""
        mine = payload if self.is_main and payload else b""
        [size] = self.all_reduce([len(mine)])
        buffer = bytearray(mine or int(size))
        if self.group and size:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=self.group)
        return bytes(buffer)


class Engine(Ranks):
    """Trains on one process, or with a copy of the model on each data-parallel rank (DDP)."""

    name = "DDP"
    expected: DistributedType | None = None
    shards_weights = False
    shards_state = False
    shards_frozen_models = False  # whether frozen weights, the reference model and the teacher are sharded too
    casts_reference = False  # whether the reference model is stored in the compute dtype
    offloads = False  # whether the optimizer state is offloaded to the host
    can_compile = True

    @classmethod
    def accelerator_options(cls, config: Config) -> dict[str, Any]:
        return launch_config.accelerator_options(config, cls.expected)

    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        launch_config.refuse_wrong_launch(config.train, accelerator, self.expected)
        launch_config.configure_torch(config.train, accelerator.device)
        super().__init__(accelerator.process_index, accelerator.num_processes)
        self.config = config
        self.accelerator = accelerator
        self.device = accelerator.device
        self.precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
        self.compute_bytes = DTYPES[self.precision].itemsize
        self.matrix_dtype = DTYPES["bf16" if self.precision == "bf16" else "fp32"]  # for Muon's Newton-Schulz
        self.reference: nn.Module | None = None  # the frozen starting model, if the objective needs a copy
        self.evaluation = contextlib.ExitStack()  # Closing this undoes `validation.evaluating`.
        self.is_in_step = False  # whether the ranks may be waiting for each other in a forward or backward pass
        self.before_clipping: Callable[[], None] | None = None  # for log.layers and log.grad_norms
        if self.precision == "fp16" and self.device.type == "cpu" and self.expected != DistributedType.DEEPSPEED:
            accelerator.native_amp = True  # Otherwise Accelerate would silently train in fp32.
            accelerator.scaler = torch.amp.GradScaler("cpu")

        self.cp_size, self.tp_size = config.train.context_parallel, config.train.tensor_parallel
        self.ranks_per_row = self.cp_size * self.tp_size
        self.dp_size, self.dp_rank = self.world // self.ranks_per_row, self.rank // self.ranks_per_row
        self.shards_weights |= self.tp_size > 1
        self.forward_has_collectives = self.shards_weights or self.cp_size > 1
        self.can_compile &= self.ranks_per_row == 1
        sizes = {"context": self.cp_size, "tensor": self.tp_size}
        axes = [f"{axis} parallelism by {size}" for axis, size in sizes.items() if size > 1]
        self.name = " with ".join([*axes, self.name] if self.world > self.tp_size or self.expected else axes)
        self.name = self.name or "single process"

    # Setting up

    @functools.cached_property
    def mesh(self) -> Any:
        """Arrange the ranks along three axes: data (dp), context (cp) and tensor parallelism (tp).

        The ranks along tp are adjacent, because they communicate the most. Accelerate's ParallelismConfig is not used,
        since it rejects CPUs, and data parallelism without FSDP.
        """
        shape = (self.dp_size, self.cp_size, self.tp_size)
        return dist.init_device_mesh(self.device.type, shape, mesh_dim_names=("dp", "cp", "tp"))

    @functools.cached_property
    def replicas(self) -> Any:
        """Return the ranks that compute with the same weights. They average gradients, and FSDP2 shards over them."""
        return self.mesh["dp", "cp"]._flatten("dp_cp")  # torch has no public way to join axes. torchtitan does so too.

    def place(self, block: nn.Module) -> nn.Module:
        """Move a newly built block to the device, so that the host never holds the whole model.

        Frozen matrices are stored in the compute dtype, since autocast would make and keep such a copy anyway.
        """
        for p in block.parameters():
            if not p.requires_grad and p.ndim > 1 and p.is_floating_point():
                p.data = p.data.to(DTYPES[self.precision])
        return self.split(block.to(self.device))

    def split(self, block: nn.Module) -> nn.Module:
        """Under tensor parallelism, divide the block's matrices among the ranks."""
        if self.tp_size == 1:
            return block
        from flatlm.distributed import tensor_parallel

        return tensor_parallel.split(block.to(self.device), self.mesh["tp"])

    def place_whole(self, model: nn.Module) -> None:
        """Move the rest of the finished model to the device. `place` has already moved its blocks."""
        self.wrap_forward(model).to(self.device)

    def wrap_forward(self, model: nn.Module) -> nn.Module:
        """Add context parallelism and autocast to `forward`. Accelerate adds autocast only to a model that it wraps."""
        if self.cp_size > 1:
            from flatlm.distributed import context_parallel

            context_parallel.split(model, self.mesh["cp"].get_group())
        if self.precision != "fp32":
            model.forward = torch.autocast(self.device.type, DTYPES[self.precision])(model.forward)
        return model

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        return model.requires_grad_(False).eval()

    def bucket_bytes(self, trained: int) -> float:
        """Return the bytes of the engine's gradient bucket, if it has one, for `trained` parameters."""
        return 0

    @property
    def uses_prepare(self) -> bool:
        """Tell whether to call `accelerator.prepare`.

        DDP cannot wrap tensor-parallel weights. For one process in fp32, `prepare` only costs a second of imports.
        """
        return self.tp_size == 1 and (self.world > 1 or self.precision != "fp32")

    def before_prepare(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model: Any = model
        self.forward: Any = model  # Objectives call this. `prepare` may wrap it in autocast and DDP.
        self.optimizer = optimizer
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        if self.world > 1:  # Buffers are not broadcast in `forward`, which ranks call unequally often to generate.
            warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)  # Accelerate lacks the new option.
            self.accelerator.ddp_handler = DistributedDataParallelKwargs(
                broadcast_buffers=False, find_unused_parameters=self.may_skip_parameters
            )

    @functools.cached_property
    def may_skip_parameters(self) -> bool:
        return not probe.uses_every_parameter(self.config.model)

    @functools.cached_property
    def has_own_buffers(self) -> bool:
        """Tell whether the model has buffers that a forward pass may change."""
        return not getattr(self.model, "has_constant_buffers", False) and any(True for _ in self.model.buffers())

    def after_prepare(self, prepared_optimizer: Any) -> None:
        prepared_optimizer.scaler = None  # `clip_grad_norm` does the loss scaler's work, without reading the device.

    def start_state(self, updates: int = 0) -> None:
        """Create the optimizer's state, with its step counts at `updates`. Call this once the weights are loaded."""
        for group in self.optimizer.param_groups:
            for p in group["params"]:
                self.optimizer.state_of(p, group)
                self.optimizer.set_updates(p, updates)

    # In a step

    def begin_step(self, step: int) -> None:
        """Seed dropout from the run's seed, the step and the rank, so that no random state needs saving."""
        self.is_in_step = True
        seed = hash((self.config.seed, step, self.rank // self.tp_size)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Return a micro-batch's context for gradient accumulation. Ranks average gradients only after the last one."""
        return contextlib.nullcontext() if last or self.tp_size > 1 else self.accelerator.no_sync(self.forward)

    def end_backward(self) -> None:
        if self.tp_size > 1:
            from flatlm.distributed import tensor_parallel

            replicas = None if self.shards_state else self.replicas  # FSDP2 averages over the replicas by itself.
            tensor_parallel.combine_gradients(self.trained, self.mesh["tp"], replicas)
        if self.world > 1 and self.has_own_buffers:  # Keep buffers equal, since only the main process's are saved.
            broadcast(list(self.model.buffers()))

    def clip_grad_norm(self) -> Tensor:
        """Clip the gradients, and return their norm before that. If it is not finite, the optimizer skips its step."""
        if self.before_clipping:
            self.before_clipping()
        grads = [p.grad for p in self.trained.values() if p.grad is not None]
        norm = clip_(grads, self.config.optim.grad_clip, self.loss_scale(), self.shards_weights)
        is_finite = norm.isfinite()
        self.optimizer.skip = (~is_finite).float()
        if scaler := self.accelerator.scaler:  # Halve the scale after an overflow, and double it at each interval.
            taken = scaler._growth_tracker.add_(is_finite)
            grows = taken >= scaler.get_growth_interval()
            scaler._scale.mul_(torch.where(is_finite, 1.0 + grows, 0.5))
            taken.masked_fill_(grows, 0)
        return norm

    def loss_scale(self) -> Tensor | float:
        """Return fp16's loss scale, or 1. GradScaler's public methods read the device, and cannot handle DTensors."""
        return self.accelerator.scaler._scale.clone() if self.accelerator.scaler else 1.0

    def gradient_norms(self) -> dict[str, float]:
        """Return each parameter's gradient norm, or 0 if it has no gradient. Call this before clipping."""
        scale = float(self.loss_scale())
        return {n: 0.0 if p.grad is None else float(whole(p.grad).norm()) / scale for n, p in self.trained.items()}

    # Between steps

    def state_dict(self) -> dict[str, Any]:
        """Return each parameter's update count, which lags if it has missed gradients, and the other small state."""
        counts = {name: self.optimizer.state[p]["step"] for name, p in self.trained.items() if p in self.groups}
        updates = dict(zip(counts, torch.stack([*counts.values()]).long().tolist(), strict=True))
        state: dict[str, Any] = {"updates": updates}
        if self.optimizer.named:
            state["optimizer"] = self.optimizer.named.state_dict()
        return state | ({"scaler": self.accelerator.scaler.state_dict()} if self.accelerator.scaler else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, count in state.get("updates", {}).items():
            if self.trained.get(name) in self.groups:
                self.optimizer.set_updates(self.trained[name], count)
        if self.optimizer.named:
            self.optimizer.named.load_state_dict(state["optimizer"])
        if self.accelerator.scaler and "scaler" in state:
            self.accelerator.scaler.load_state_dict(state["scaler"])

    def read(self, p: Tensor, state: str | None = None) -> Tensor:
        """Return a whole, unsharded parameter, or its optimizer state named `state`. Every rank must call this."""
        return whole((self.optimizer.state[p][state] if state else p).detach())

    @torch.no_grad()
    def write(self, p: Tensor, value: Tensor, state: str | None = None) -> None:
        local(self.optimizer.state[p][state] if state else p).copy_(local_shard(value, p))

    def release(self) -> None:
        """Drop gathered copies of the weights, which a write would leave stale."""


def leave_group() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def leaving_group_if_finished() -> Iterator[None]:
    """Destroy the process group at exit only if the run succeeds. Under NCCL that call waits for all the ranks."""
    atexit.unregister(leave_group)
    yield
    atexit.register(leave_group)


@contextlib.contextmanager
def exiting_at_once_on_failure() -> Iterator[None]:
    """Exit at once if the command fails on this rank, so that the launcher ends the job and frees every GPU."""
    try:
        yield
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else traceback.format_exc()
        if not (status and dist.is_available() and dist.is_initialized()):
            raise
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            print("" if isinstance(status, int) else status, file=sys.stderr, flush=True)
        if isinstance(error.__context__, PeerError):
            time.sleep(GRACE_SECONDS)
        os._exit(status if isinstance(status, int) else 1)
