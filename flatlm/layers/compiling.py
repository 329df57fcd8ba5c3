"""Applies torch.compile to the embedding, the blocks and the final norm. head.py compiles its own softmax.

The blocks are compiled in one of two ways. Whole compilation puts all blocks in one graph, which has the least host
overhead in a step, but takes longer to compile the deeper the model is. Regional compilation reuses the graph of one
block for all blocks, so the hooks of DDP, FSDP2 and activation checkpointing run between them. Either way, the names in
the state dict do not change, and validation and generation stay eager.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from flatlm.common import hardware
from flatlm.common.console import warn
from flatlm.layers.block_runner import BlockRunner, Where


@contextlib.contextmanager
def compiler_settings(layers: int) -> Iterator[None]:
    """Configure torch.compile for a run, and drop its graphs afterwards. These settings have no public API."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    settings = {
        "optimize_ddp": False,  # DDP's optimizer would cut a block's graph at each gradient bucket.
        "skip_nnmodule_hook_guards": False,  # A hook that is added after compiling would otherwise never run.
        "recompile_limit": 8 + 4 * layers,  # Blocks that differ, such as in window size, each need their own graphs.
    }
    # Compile the backward pass with the forward pass. An error in a lazy compile would come too late to fall back.
    with dynamo.patch(settings), functorch.patch(force_non_lazy_backward_lowering=True):
        try:
            yield
        finally:
            torch.compiler.reset()


class Compiler:
    """Compiles functions. After a failure it warns once, and functions that have not yet run compiled stay eager."""

    def __init__(self, mode: str = "default") -> None:
        self.mode = mode
        self.has_failed = False

    def __call__(self, function: Callable[..., Any], mark: Callable[[Any], Any]) -> Callable[..., Any]:
        """Compile `function`. `mark` is applied to each positional argument, to mark its dynamic dimensions."""
        from torch._dynamo.exc import TorchDynamoException

        graph = torch.compile(function, mode=self.mode)
        has_run = False

        def compiled(*args: Any, **options: Any) -> Any:
            nonlocal has_run
            if has_run or not self.has_failed:
                try:
                    result, has_run = graph(*map(mark, args), **options), True
                    return result
                except TorchDynamoException as error:
                    if not self.has_failed:
                        warn(f"torch.compile failed, so training goes on eagerly, which is slower: {error}")
                    self.has_failed, has_run = True, False
            return function(*args, **options)

        return compiled


def mark_dynamic(tensor: Any, dimension: int) -> Any:
    """Mark a dimension as dynamic, so that torch.compile does not first compile for its current size."""
    if isinstance(tensor, Tensor) and tensor.ndim > dimension:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)  # This has no public API.
    return tensor


def mark_varying(argument: Any, fixed_shapes: bool) -> Any:
    """Mark as dynamic what changes between steps: the packed documents and, unless `fixed_shapes`, the length."""
    from torch.fx.experimental.sym_node import DynamicInt

    if isinstance(argument, BlockRunner):  # It is marked in place, because its caller reads the extras from it.
        argument.where = mark_varying(argument.where, fixed_shapes)
        argument.visible = [one._replace(documents=argument.where.visible.documents) for one in argument.visible]
        return argument
    if not isinstance(argument, Where):
        return argument if fixed_shapes else mark_dynamic(argument, 1)
    where, documents = argument, argument.visible.documents
    for tensor in (*(where.rotation or ()), where.positions, where.real, where.ids, *where.carried.values()):
        mark_varying(tensor, fixed_shapes)
    if not documents:
        return where
    mark_varying(documents.positions, fixed_shapes)
    offsets = documents.query_offsets, documents.key_offsets, documents.host_offsets
    for tensor in (*offsets, documents.kept, documents.source):
        mark_dynamic(tensor, 0)
    documents = documents._replace(longest=DynamicInt(documents.longest))
    return where._replace(visible=where.visible._replace(documents=documents))


def compile_model(model: Any, mode: str, fixed_shapes: bool, whole: bool = False, frozen: bool = False) -> None:
    """Compile a model in place. A `frozen` model, such as DPO's reference, runs compiled without gradients too."""
    compiler = Compiler(mode)

    def compiled_in_training(function: Callable[..., Any]) -> Callable[..., Any]:
        graph = compiler(function, functools.partial(mark_varying, fixed_shapes=fixed_shapes))

        def compiled_or_eager(x: Tensor, *args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or not (frozen or torch.is_grad_enabled()):
                return function(x, *args, **options)
            # Cache the device's features now, because the compiler cannot trace their detection.
            hardware.features(x.device)
            return graph(x, *args, **options)

        return compiled_or_eager

    model.compiled = True
    model.embed = compiled_in_training(model.embed)
    if whole:
        model.run_blocks = compiled_in_training(model.run_blocks)
    for module in (*model.blocks, model.norm):
        module.forward = compiled_in_training(module.forward)
    if mode in hardware.WITHOUT_CUDA_GRAPHS:
        model.register_forward_pre_hook(begin_micro_batch, with_kwargs=True)


def begin_micro_batch(model: Any, args: Any, options: dict[str, Any]) -> None:
    """Tell CUDA graphs that an iteration starts. torch's own guess is wrong when the lower blocks are frozen."""
    if options.get("extras_over") is not None:  # AuxLosses passes this option once in each micro-batch.
        torch.compiler.cudagraph_mark_step_begin()


@functools.cache
def for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with the first dimension of each tensor argument marked as dynamic."""
    return Compiler()(function, lambda argument: mark_dynamic(argument, 0))
