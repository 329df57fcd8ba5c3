"""A model that no stock class computes, as a Transformers model. An export's modeling_flatlm.py subclasses these.

Exports import this module by its name, so `Config` and `CausalLM` stay where they are.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from config import ModelConfig
from flatlm.layers.kv_cache import KVCache
from flatlm.models.building import new_model, training_only
from flatlm.models.probe_logits import refuse_changed_export


class Config(transformers.PreTrainedConfig):
    model_type = "flatlm"
    flatlm: dict[str, Any] | None = None  # a ModelConfig. A name like .file:Class is of a file in the export
    probe_logits: list[list[float]] | None = None
    num_hidden_layers: int = 1
    use_cache: bool = True


class SharedCache(KVCache):
    """Our KV cache's masks and positions, over Transformers' storage, which beam search knows how to reorder."""

    def __init__(self, theirs: Any, real: Tensor | None) -> None:
        super().__init__(0, real)
        self.theirs, self.length = theirs, theirs.get_seq_length()

    def extend(self, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
        if self.calls == len(self.theirs.layers):  # a looped block needs more than there are blocks
            self.theirs.layers.append(DynamicLayer())
        self.calls += 1
        return self.theirs.update(k, v, self.calls - 1)


class CausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        package = type(self).__module__.rpartition(".")[0]  # where Transformers put the export's files
        settings: dict[str, Any] = {
            key: package + value if isinstance(value, str) and value.startswith(".") else value
            for key, value in (config.flatlm or {}).items()
        }
        with torch.device("cpu"):  # not on Transformers' meta device: a layer may compute tensors that are not stored
            self.model = new_model(ModelConfig(**settings))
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
        for name, value in self.unstored.items():  # which Transformers has replaced by empty ones
            tensors[name].data.copy_(value)
        refuse_changed_export(self.config.probe_logits, self.model.config)
        return loaded

    def get_input_embeddings(self) -> Any:
        return self.model.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        is_padded = attention_mask is not None and not attention_mask.all()
        real = attention_mask.bool() if attention_mask is not None and is_padded else None
        cache = options.get("past_key_values") if cache is None else cache  # its older name
        if cache is None and (use_cache or is_padded):
            cache = DynamicCache()
        logits = self.model(input_ids, cache=None if cache is None else SharedCache(cache, real), last=logits_to_keep)
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return CausalLMOutputWithPast(loss, logits, cache if use_cache is not False else None)
