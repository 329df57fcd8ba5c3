"""Runs a model as a Transformers model when no stock class, such as LlamaForCausalLM, computes it.

An export's modeling_flatlm.py imports this module by name and subclasses `Config` and `CausalLM`, so moving or renaming
them would break existing exports.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import find_packed_sequence_indices
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from flatlm.layers.kv_cache import KVCache, State
from flatlm.models.building import model_config, new_model, training_only
from flatlm.models.probe import refuse_changed_export


class Config(transformers.PreTrainedConfig):
    model_type = "flatlm"
    flatlm: dict[str, Any] | None = None  # This is a ModelConfig, in which .file:Class names a file of the export.
    probe_logits: list[list[float]] | None = None
    num_hidden_layers: int = 1
    use_cache: bool = True


class StateLayer(DynamicLayer):
    """Holds the recurrent state of all blocks, as the last layer of Transformers' cache."""

    is_croppable = False

    def __init__(self, states: list[State], length: int) -> None:
        super().__init__()
        self.states, self.length = states, length

    def get_seq_length(self) -> int:
        return self.length

    def apply(self, change: Callable[[Tensor], Tensor]) -> None:
        self.states = [{name: change(tensor) for name, tensor in state.items()} for state in self.states]

    def batch_select_indices(self, indices: Tensor) -> None:
        self.apply(lambda tensor: tensor[indices])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.apply(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def reset(self) -> None:
        self.states, self.length = [], 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("recurrent state cannot be rolled back. Generate without an assistant or prompt lookup")


class SharedCache(KVCache):
    """Our KV cache's masks and positions, over Transformers' storage, which beam search knows how to reorder."""

    def __init__(self, theirs: Any, real: Tensor | None, position_ids: Tensor | None, sequences: Tensor | None) -> None:
        """`real` is False on padding. `sequences` numbers each token's sequence, if several are packed in a row."""
        super().__init__(0, real if sequences is None else torch.ones_like(sequences, dtype=torch.bool))
        self.theirs, self.length = theirs, theirs.get_seq_length()
        self.position_ids, self.sequences = position_ids, sequences
        self.states = next((layer.states for layer in theirs.layers if isinstance(layer, StateLayer)), [])

    def advance(self, ids: Tensor) -> Tensor:
        counted = super().advance(ids)
        return counted if self.position_ids is None else self.position_ids

    def visible(self, window: int | None = None) -> Tensor | None:
        mask = super().visible(window)
        if mask is None or self.sequences is None:
            return mask
        return mask & (self.sequences[:, None, :, None] == self.sequences[:, None, None, :])

    def extend(self, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
        if self.calls == len(self.theirs.layers):  # A looped model has more attention calls than blocks.
            self.theirs.layers.append(DynamicLayer())
        self.calls += 1
        return self.theirs.update(k, v, self.calls - 1)

    def store_states(self) -> None:
        """Put the recurrent state into Transformers' cache after a forward pass, if the model has any."""
        if any(self.states):
            resumes = self.real[:, 1:] & ~self.real[:, :-1] & (self.positions[:, 1:] > 0)
            if resumes.any():
                raise ValueError("a recurrent layer cannot skip padding inside a sequence. Pad on the left")
            for name, tensor in (item for state in self.states for item in state.items()):
                if len(tensor) != len(self.real):
                    raise ValueError(f"cache.state[{name!r}] is {list(tensor.shape)}. Put the batch dimension first")
            self.theirs.layers[self.calls :] = [StateLayer(self.states, self.length)]


class CausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    base_model_prefix = "model"
    _supports_sdpa = True
    supports_gradient_checkpointing = True
    gradient_checkpointing = False  # Transformers sets it

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        package = type(self).__module__.rpartition(".")[0]  # where Transformers put the export's files
        settings: dict[str, Any] = {
            key: package + value if isinstance(value, str) and value.startswith(".") else value
            for key, value in (config.flatlm or {}).items()
        }
        with torch.device("cpu"):  # Transformers' meta device would lose the tensors that a layer computes itself.
            self.model = new_model(model_config(settings))
        left_out = training_only(self.model)
        tensors = dict(self.model.named_buffers()) | dict(self.model.named_parameters())
        stored = self.model.state_dict().keys() - left_out
        self.unstored = {name: tensor.detach() for name, tensor in tensors.items() if name not in stored}
        self._keys_to_ignore_on_load_missing = [f"model.{name}" for name in left_out]
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        """The layers initialise themselves."""

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(*args, **options)
        self = loaded[0] if isinstance(loaded, tuple) else loaded
        tensors = dict(self.model.named_buffers()) | dict(self.model.named_parameters())
        for name, value in self.unstored.items():  # Transformers has replaced these tensors with empty ones.
            tensors[name].data.copy_(value)
        refuse_changed_export(self.config.probe_logits, self.model.config)
        if not self.config.use_cache:
            self.generation_config.use_cache = False
        return loaded

    def get_input_embeddings(self) -> Any:
        return self.model.embedding

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **options: Any,  # These go to the loss function, such as num_items_in_batch.
    ) -> CausalLMOutputWithPast:
        if output_attentions:
            raise ValueError(
                "output_attentions is not supported, because flatlm never computes the attention weights as a tensor. "
                "Leave it out"
            )
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        ids: Any = input_ids if inputs_embeds is None else torch.zeros_like(inputs_embeds[..., 0], dtype=torch.long)
        cache = options.get("past_key_values") if cache is None else cache  # That is the cache's older name.
        real = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        sequences = None
        if position_ids is not None and attention_mask is None and cache is None:  # as in Transformers' own models
            sequences = find_packed_sequence_indices(position_ids.expand_as(ids))
        if self.training and self.gradient_checkpointing and cache is None:  # A cache would turn recomputation off.
            use_cache = False
            if real is not None and (real[:, 1:] <= real[:, :-1]).all():  # No token sees the padding on its right.
                real = None
        if cache is None and (use_cache or real is not None or position_ids is not None):
            cache = DynamicCache()
        shared = None if cache is None else SharedCache(cache, real, position_ids, sequences)

        self.model.config.activation_checkpointing = self.gradient_checkpointing
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        last = logits_to_keep if isinstance(logits_to_keep, int) and not output_hidden_states else 0
        states: list[Tensor] = []  # the input of each block, and then the output of the final norm
        with contextlib.ExitStack() as hooks:
            if inputs_embeds is not None:
                hooks.enter_context(self.model.embedding.register_forward_hook(lambda *_: inputs_embeds))
            if output_hidden_states:
                for block in self.model.blocks:
                    hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
                hooks.enter_context(self.model.norm.register_forward_hook(lambda _, __, x: states.append(x)))
            logits = self.model(ids, cache=shared, last=last)
        if shared:
            shared.store_states()
        logits = logits[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else logits[:, logits_to_keep]
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **options)
        return CausalLMOutputWithPast(loss, logits, cache if use_cache is not False else None, tuple(states) or None)
