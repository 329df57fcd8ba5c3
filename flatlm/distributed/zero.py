"""The DeepSpeed engine. ZeRO shards flat buffers: optimizer state, gradients from stage 2, and weights at stage 3."""

import contextlib
import math
import os
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from config import Config
from flatlm.common.errors import UserError
from flatlm.common.hardware import DTYPES
from flatlm.distributed.engine import Engine
from loss import objective_class
from optim import rules_of

BUCKET = 5e8  # the default of reduce_bucket_size, in elements


class DeepSpeed(Engine):
    expected = DistributedType.DEEPSPEED
    shards_state = True
    casts_reference = True
    uses_prepare = True
    has_gradients = False  # True between a step's last backward pass and its update

    @classmethod
    def accelerator_options(cls, config: Config) -> dict[str, Any]:
        if "named" in (rules := rules_of(config.optim)) or len(set(rules)) > 1:
            raise UserError(
                f"optim.name={config.optim.name} needs whole matrices, and DeepSpeed hands optimizers flattened "
                "shards. Use DDP, FSDP2 for Muon and Nora, or optim.name=adamw"
            )
        if objective_class(config).samples:
            raise UserError(
                f"{config.objective} generates between steps, which is not supported under DeepSpeed. Use FSDP2"
            )
        if config.train.tensor_parallel > 1 or config.train.context_parallel > 1:
            raise UserError(
                "under DeepSpeed, train.tensor_parallel and train.context_parallel can only be 1. Use FSDP2"
            )
        return super().accelerator_options(config)

    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        super().__init__(config, accelerator)
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # Otherwise Transformers shards every model that it builds, even on one rank alone.
        self.settings = self.accelerator.state.deepspeed_plugin.deepspeed_config
        self.stage = self.settings["zero_optimization"]["stage"]
        if self.stage not in (1, 2, 3):
            raise UserError(
                "DeepSpeed without ZeRO is DDP. Set zero_stage to 1, 2 or 3, or use accelerate_configs/ddp.yaml"
            )
        self.name = f"DeepSpeed ZeRO-{self.stage}"
        self.shards_weights = self.forward_has_collectives = self.stage == 3
        self.offloads = self.settings["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
        self.can_compile = self.stage < 3  # ZeRO-3's hooks would swap the weights under a compiled block.
        unused = [key for key in ("optimizer", "scheduler") if self.settings.pop(key, None)]
        ours = {
            "train_micro_batch_size_per_gpu": 1,  # DeepSpeed only counts with these three. train.py does the batching.
            "gradient_accumulation_steps": 1,
            "train_batch_size": self.world,
            "gradient_clipping": config.optim.grad_clip,  # DeepSpeed does the clipping, by default at 1.0.
        }
        unused += [key for key, value in ours.items() if self.settings.get(key, value) not in (value, "auto")]
        if unused and "ACCELERATE_DEEPSPEED_CONFIG_FILE" in os.environ:
            raise UserError(
                f"remove {', '.join(unused)} from deepspeed_config_file, and set them in the training config's optim, "
                "schedule and train sections"
            )
        self.settings |= ours | {"zero_force_ds_cpu_optimizer": False}
        # Sum gradients in fp32, as DDP and FSDP2 do. At stage 1, grad_accum_dtype would select another optimizer class.
        self.settings.setdefault("communication_data_type", "fp32")
        if self.stage > 1:
            self.settings.setdefault("data_types", {"grad_accum_dtype": "fp32"})

    def place(self, block: nn.Module) -> nn.Module:
        # DeepSpeed does not manage the reference model, built later.
        if self.stage == 3 and not hasattr(self, "model"):
            import deepspeed

            offload = {"offload_param": self.settings["zero_optimization"].get("offload_param", {})}
            settings = {"train_batch_size": self.world, "zero_optimization": {"stage": 3, **offload}}
            deepspeed.zero.Init(module=block, config_dict_or_path=settings, dtype=DTYPES[self.precision])
        return block

    def place_whole(self, model: nn.Module) -> None:
        """Move the buffers to the device. DeepSpeed moves the parameters, but ZeRO-3 leaves buffers on the CPU."""
        for module in self.wrap_forward(model).modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        for p in model.parameters():  # Buffers are not cast, because RoPE's frequencies must not be rounded.
            if p.is_floating_point():
                p.data = p.data.to(DTYPES[self.precision])
        return super().prepare_frozen(model.to(self.device))

    def bucket_bytes(self, trained: int) -> float:
        """Return the bytes of the gradient bucket. Only ZeRO-3 in half precision shrinks it to fit a small model."""
        size = self.settings["zero_optimization"].get("reduce_bucket_size", BUCKET)
        size = self.config.model.d_model**2 if size == "auto" else float(size)
        return 4 * min(size, trained) if self.stage == 3 and self.precision != "fp32" else self.compute_bytes * size

    def after_prepare(self, prepared_optimizer: Any) -> None:
        self.zero = self.forward.optimizer
        # Accelerate's backward would also take the optimizer step, before the gradients could be inspected.
        self.accelerator.deepspeed_engine_wrapped.backward = lambda loss, **_: self.forward.backward(loss)

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        if self.has_gradients:
            raise UserError(
                "DeepSpeed stores the gradients internally, so p.grad is None and zero_grad does nothing. To compute "
                "gradients twice in a step, as SAM does, use DDP or FSDP2"
            )
        self.has_gradients = last
        self.forward.set_gradient_accumulation_boundary(last)
        return contextlib.nullcontext()

    def gradient_norms(self) -> dict[str, float]:
        from deepspeed.utils import safe_get_full_grad

        return {n: float(safe_get_full_grad(p).norm()) / self.loss_scale() for n, p in self.trained.items()}

    def clip_grad_norm(self) -> Tensor:
        """Clip, step and zero the gradients in one call, which reads the device. `optimizer.step` then does nothing."""
        if self.before_clipping:
            self.before_clipping()
        self.forward.step()
        self.has_gradients = False
        norm = math.nan if self.zero.overflow else float(self.forward.get_global_grad_norm())
        return torch.tensor(norm, device=self.device)

    def loss_scale(self) -> float:
        return self.zero.loss_scale if self.precision == "fp16" else 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"zero_scaler": {k: v for k, v in vars(self.zero.loss_scaler).items() if isinstance(v, int | float)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.precision == "fp16" and state.get("zero_scaler", {}).get("dynamic"):
            vars(self.zero.loss_scaler).update(state["zero_scaler"])

    def start_state(self, updates: int = 0) -> None:
        if self.stage == 3:  # ZeRO-3 gives the optimizer its flat shards only during a step.
            self.zero._set_fp32_optimizer_param_groups()
            super().start_state(updates)
            self.zero._clear_fp32_optimizer_param_groups()
        else:
            super().start_state(updates)
            self.zero._lazy_init_hp_params_optimizer_state()

    def read(self, p: Tensor, state: str | None = None) -> Tensor:
        from deepspeed import utils, zero

        if p not in self.groups:
            with zero.GatheredParameters([p]):  # Only ZeRO-3 shards a frozen weight. Otherwise this does nothing.
                return p.detach().clone()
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
        getattr(p, "ds_tensor", p).copy_(value)  # the copy that the forward pass uses
        if p in self.groups:
            set_weights(p, value)  # the fp32 copy that the optimizer updates

    def release(self) -> None:
        if self.stage == 3:
            self.zero.empty_partition_cache()
