"""Tensor parallelism, as in Megatron-LM: the ranks along the mesh's tp axis split each block's matrices.

The query, key, value, gate and up projections are split by output, so each rank has some of the heads and hidden units.
attention.out and mlp.down are split by input, and their results are summed over the ranks. Every other parameter is
replicated.
"""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from flatlm.common.errors import UserError
from flatlm.optimizers.tensors import is_sharded, local, shard_count

PER_HEAD = ("attention.query_norm.weight", "attention.key_norm.weight")
SPLIT_BY_INPUT = ("attention.out.", "mlp.down.")


def style_of(name: str) -> Any:
    """Return how to split a linear layer. LoRA's B @ A is split like its base, and the output of A is replicated."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    by_input = f"{name}.".startswith(SPLIT_BY_INPUT)
    if (".lora_B." if by_input else ".lora_A.") in name:
        return ColwiseParallel(output_layouts=Replicate())
    return RowwiseParallel() if by_input else ColwiseParallel()


def split(block: Any, tp: DeviceMesh) -> nn.Module:
    from torch.distributed.tensor import DTensor, Replicate, parallel

    def replicated(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Mark the input as replicated here, so that its gradient is all-reduced once, and not for each matrix."""
        return DTensor.from_local(inputs[0], tp, [Replicate()]), *inputs[1:]

    plan = {name: style_of(name) for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
    parallel.parallelize_module(block, tp, plan, src_data_rank=None)
    for layer in (block.attention, block.mlp):
        layer.register_forward_pre_hook(replicated)
    for name, p in block.named_parameters():
        if name.startswith(("attention.", "mlp.")) and not is_sharded(p) and name not in PER_HEAD:
            raise UserError(
                f"train.tensor_parallel cannot split {name}. Set it to 1, and use DDP or FSDP2. Or, if all heads share "
                "that parameter, add it to PER_HEAD in flatlm/distributed/tensor_parallel.py"
            )
    return block


def combine_gradients(trained: dict[str, nn.Parameter], tp: DeviceMesh, replicas: DeviceMesh | None) -> None:
    """All-reduce the gradients of the parameters that are replicated along the tp axis.

    A QK-norm's gain has seen only this rank's heads, so its gradient is summed. The other gradients should be equal on
    all ranks already, and are averaged in case a kernel is not deterministic. Given `replicas`, also average every
    gradient over the data- and context-parallel ranks, because DDP cannot wrap split weights.
    """
    for name, p in trained.items():
        if p.grad is None:
            continue
        grad = local(p.grad)
        if shard_count(p, "tp") == 1:
            dist.all_reduce(grad, group=tp.get_group())
            if not name.endswith(PER_HEAD):
                grad.div_(tp.size())
        if replicas is not None and replicas.size() > 1:
            dist.all_reduce(grad.div_(replicas.size()), group=replicas.get_group())
