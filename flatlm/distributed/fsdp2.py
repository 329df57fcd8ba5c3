"""The FSDP2 engine: each block's weights, gradients and optimizer state are sharded along their first dimension."""

import contextlib
import os
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import nn

from config import Config
from flatlm.common.errors import UserError
from flatlm.common.hardware import DTYPES
from flatlm.distributed.engine import Engine
from optim import rules_of


class FSDP2(Engine):
    name = "FSDP2"
    expected = DistributedType.FSDP
    shards_weights = True
    shards_state = True
    shards_frozen_models = True
    uses_prepare = False  # Accelerate would shard the model only after every rank had built all of it.

    @classmethod
    def accelerator_options(cls, config: Config) -> dict[str, Any]:
        if os.environ.get("FSDP_VERSION") != "2":
            raise UserError("FSDP 1 flattens parameters and is not supported. Set fsdp_version: 2 in the launch file")
        if "named" in rules_of(config.optim):
            raise UserError(
                f"optim.name={config.optim.name} keeps state of its own, which FSDP2 cannot shard or save. Use DDP, or "
                "add its rule to optim.py"
            )
        return super().accelerator_options(config)

    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        super().__init__(config, accelerator)
        self.plugin = self.accelerator.state.fsdp_plugin
        if self.plugin.activation_checkpointing or os.environ.get("FSDP_OFFLOAD_PARAMS") == "true":
            raise UserError(
                "fsdp_activation_checkpointing and fsdp_offload_params are not supported: remove them from the launch "
                "file. Set model.activation_checkpointing=true, or offload with accelerate_configs/zero3_offload.yaml"
            )

    def shard(self, module: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(DTYPES[self.precision], torch.float32, cast_forward_inputs=False)
        reshards = self.plugin.reshard_after_forward
        fully_shard(module, mesh=self.replicas, mp_policy=policy, reshard_after_forward=reshards)
        if self.may_skip_parameters:  # For example, an expert may get no token on one rank.
            getattr(module, "set_reduce_scatter_unused_params", lambda _: None)(True)  # not in torch 2.11
        return module

    def place(self, block: nn.Module) -> nn.Module:
        return self.shard(self.split(block))

    def place_whole(self, model: nn.Module) -> None:
        self.shard(self.wrap_forward(model))

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # Delaying the reduction would keep unsharded gradients on every rank.

    def release(self) -> None:
        for module in [*self.model.modules(), *(self.reference.modules() if self.reference else [])]:
            getattr(module, "reshard", lambda: None)()
