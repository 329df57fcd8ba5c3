"""Wraps any causal language model of Transformers in the interface of model.py's Transformer.

The embedding, blocks and head get model.py's names, so optimizers, LoRA, engines and checkpoints need no special case.
Packed sequences are unpacked into a padded batch, which keeps them apart even in a recurrent model.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from config import Config, ModelConfig
from flatlm.common.errors import UserError
from flatlm.common.hardware import send
from flatlm.hf.hf_folder import Adapted, Stored, their_config, without_code
from flatlm.layers.aux_losses import Extras, sum_by_block
from flatlm.layers.head import IGNORE, log_probs_of
from flatlm.layers.kv_cache import KVCache
from flatlm.layers.rope_scaling import TRAINED_WINDOW
from flatlm.models.building import Builder, Place
from flatlm.models.experts import mean_by_sequence
from flatlm.models.flops import flops_of_blocks_and_head
from model import Transformer
from pretrained import Pretrained


def to_model_config(settings: dict[str, Any]) -> ModelConfig:
    """Return the sizes in a config.json under our names."""
    text = their_config(settings).get_text_config(decoder=True)
    window = getattr(text, "max_position_embeddings", None)
    has_table = window and not (getattr(text, "rope_parameters", None) or getattr(text, "rotary_dim", None))
    width = getattr(text, "intermediate_size", None)
    return ModelConfig(
        n_layers=text.num_hidden_layers,
        d_model=text.hidden_size,
        n_heads=getattr(text, "num_attention_heads", 1),
        n_kv_heads=getattr(text, "num_key_value_heads", None),
        head_dim=getattr(text, "head_dim", None),
        d_mlp=width if isinstance(width, int) else None,
        vocab_size=text.vocab_size,
        max_positions=window or 2048,
        positions="learned" if has_table else "rotary",  # only a table limits data.seq_len
        transformers=without_code(settings),
    )


class HFBuilder(Builder):
    """Builds the Transformers class that model.transformers describes."""

    name = "Transformers' own class"
    is_resizable = False  # Each class has its own rules for its sizes.
    infers_in_fp16 = False
    library_bytes = 2**28

    def build(self, place: Place) -> Transformer:
        return HFWrapper(self.config, place)

    def is_causal(self) -> bool:
        return True

    def reopened(self, start: Pretrained) -> Pretrained:
        return start.as_their_class() if start.stored else start  # even if model.py could run that model

    def shape(self, start: ModelConfig | None) -> ModelConfig | None:
        """Return the shape that model.transformers describes. Its keys go on top of those of `start`."""
        model = self.config
        if start and not start.transformers:
            return start
        model.transformers = (start and start.transformers or {}) | (model.transformers or {})
        return dataclasses.replace(to_model_config(model.transformers), vocab_size=(start or model).vocab_size)

    def shrunken(self) -> ModelConfig:
        """Keep only two blocks. The widths stay, since each class relates them differently."""
        settings = self.config.transformers or {}
        layers = next(
            (key for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers") if key in settings), ""
        )
        lists = {key: value for key, value in settings.items() if isinstance(value, list) and "layer" in key}
        by_layer = {key: value[:2] for key, value in lists.items() if len(value) == settings.get(layers)}
        tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
        depth = {layers: min(2, settings[layers])} if layers else {}
        return ModelConfig(transformers=settings | by_layer | tokens | depth)

    def activation_bytes(self, estimate: float, run: Config) -> float:
        return estimate * (1.5 if run.reads_text else 3)  # It saves more tensors than model.py, and pads its chats.

    def chunks_logits(self) -> bool:
        return has_plain_head(self.config)


def build_body(config: ModelConfig) -> Any:
    import transformers
    from transformers.initialization import no_init_weights

    settings = their_config(config.transformers or {})
    text = settings.get_text_config(decoder=True)
    text.vocab_size = config.vocab_size
    for name, value in text.to_dict().items():
        if re.search("(dropout|pdrop|dropout_prob|layerdrop)$", name) and isinstance(value, int | float):
            setattr(text, name, config.attention_dropout if "att" in name else config.dropout * ("layer" not in name))
    with no_init_weights() if config.init_from and config.strict else contextlib.nullcontext():
        try:
            body = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
        except KeyError as unknown:  # an activation, say
            raise UserError(
                f"Transformers does not know {unknown}, which this model's config.json names. Correct that file, or "
                "upgrade Transformers"
            ) from None
    body.tie_weights()
    return body


def blocks_of(body: Any) -> nn.ModuleList:
    lists = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UserError(
            f"{type(body).__name__} has no nn.ModuleList of blocks, which training needs. Choose another model"
        )
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def has_plain_head(config: ModelConfig) -> bool:
    """Tell whether the logits are a product with the head's matrix, with no bias, scale or cap after it."""
    return passes_logits_on(json.dumps(config.transformers))


@functools.cache
def passes_logits_on(settings: str) -> bool:
    """Test for a plain head on a copy of the model that has no blocks, and whose head returns known values."""
    with torch.device("meta"):
        body = build_body(to_model_config(json.loads(settings))).eval()
    head = body.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    del blocks_of(body)[:]
    with torch.device("cpu"), torch.no_grad():
        known = torch.linspace(-99, 99, 7).view(1, 1, 7)
        head.forward = lambda _: known.clone()  # type: ignore[assignment,method-assign]
        try:
            logits = body.to_empty(device="cpu")(torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits
        except Exception:  # it cannot run without its blocks. Its own head is right in any case
            return False
        return torch.equal(logits, known)


def read_weight(stored: Stored, config: ModelConfig) -> Callable[[str], Tensor]:
    """Return a function from one of our parameter names to its value. Nothing is fetched until it is called.

    A tensor comes straight from its file, unless Transformers converts it as it loads: only then is the model whole.
    """

    @functools.cache
    def their_names() -> dict[str, str]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        with torch.device("meta"):
            model = HFWrapper(config)
        if get_model_conversion_mapping(model.body, add_legacy=False):
            return {}
        theirs = {p: name for name, p in model.body.named_parameters()}
        return {name: theirs[p] for name, p in model.named_parameters() if theirs[p] in stored.tensors}

    @functools.cache
    def loaded() -> dict[str, Tensor]:
        body = stored.merged[0] if isinstance(stored, Adapted) else stored.load("auto")
        return HFWrapper(config, body=body).state_dict()

    return lambda name: stored.read(their_names()[name]) if name in their_names() else loaded()[name]


def rope_by_row(body: Any) -> bool:
    """LongRoPE and dynamic NTK take their frequencies from the batch's largest position. Give each row its own.

    Returns whether the model has such a layer.
    """

    def by_row(forward: Any, is_dynamic: bool, x: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> Any:
        rows = []
        for positions in position_ids.split(1, dim=-2):
            if is_dynamic:  # it keeps the frequencies of the longest row so far, until it meets a short one
                forward(x, torch.zeros_like(positions), *args, **options)
            rows.append(forward(x, positions, *args, **options))
        return torch.cat(rows) if isinstance(rows[0], Tensor) else tuple(map(torch.cat, zip(*rows, strict=True)))

    kinds = {module: str(getattr(module, "rope_type", "")) for module in body.modules()}  # one, or one a layer type
    found = [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]
    for module in found:
        module.forward = functools.partial(by_row, module.forward, "dynamic" in kinds[module])
    return bool(found)


class HFWrapper(Transformer):
    has_constant_buffers = True  # so the engine need not copy them in each step

    def __init__(self, config: ModelConfig, place: Place = lambda block: block, body: Any = None) -> None:
        nn.Module.__init__(self)
        self.config = config
        self.compiled = False
        body = body or build_body(config)
        self.embedding = body.get_input_embeddings()  # a parameter with two names goes by its first
        self.blocks = blocks_of(body)
        self.head = body.get_output_embeddings()
        self.norm = nn.Identity()
        self.body = body
        self.text_config = body.config.get_text_config(decoder=True)
        self.takes = inspect.signature(body.forward).parameters.keys()
        self.is_plain = has_plain_head(config)
        self.rope_follows_length = rope_by_row(body)
        if self.is_plain:  # the body then returns the head's input, which `predict` takes a chunk at a time
            self.head.forward = lambda x: x
        if config.activation_checkpointing:
            body.gradient_checkpointing_enable({"use_reentrant": False})
        for block in self.blocks:
            place(block)

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        lengths: Any = None,
        cache: KVCache | None = None,
        noise: Tensor | None = None,
        extras_over: Tensor | None = None,
        on_hidden: Callable[[Any, Tensor], Any] | None = None,  # gets the logits, unless the head is plain
        **options: Any,
    ) -> Any:
        extras: list[Extras] = []
        if cache:
            x = self.run_cached(ids, cache)
        else:
            x, extras = self.run_unpacked(ids, lengths or (ids.shape[1],) * len(ids), noise, extras_over)
        result = on_hidden(self, x) if on_hidden else self.predict(x, targets, weights, **options)
        return result if extras_over is None else (result, sum_by_block(extras, extras_over))

    def flops_per_token(self) -> float:
        return flops_of_blocks_and_head(self, [1.0] * len(self.blocks))

    def run_unpacked(
        self, ids: Tensor, lengths: tuple[int, ...], noise: Tensor | None, real: Tensor | None
    ) -> tuple[Tensor, list[Extras]]:
        """Each sequence gets a row, padded on the right, where causal attention never looks."""
        sizes, columns = np.array(lengths)[:, None], np.arange(max(lengths))
        places = send(torch.from_numpy(np.flatnonzero(columns < sizes)), ids.device)

        def padded(values: Tensor) -> Tensor:
            blank = values.new_zeros(len(sizes) * len(columns))
            return blank.index_copy(0, places, values.flatten()).view(len(sizes), -1)

        def packed(values: Tensor) -> Tensor:
            rows = values.reshape(-1, values.shape[-1])
            return (rows if len(rows) == len(places) else rows.index_select(0, places)).unflatten(0, ids.shape)

        def with_noise(module: nn.Module, inputs: Any, x: Tensor) -> Tensor:
            return x if noise is None else x + torch.empty_like(x).uniform_(-1, 1) * padded(noise)[..., None].type_as(x)

        inputs: dict[str, Any] = {"use_cache": False}
        if self.rope_follows_length:  # so padding must not lengthen a row
            inputs["position_ids"] = send(torch.from_numpy(np.minimum(columns, sizes - 1)), ids.device)
        if self.router_weight is not None:
            inputs["output_router_logits"] = bool(self.router_weight) and real is not None
        # Transformers would read the positions back from the device, to learn that no row is packed.
        not_packed = patch("transformers.masking_utils.find_packed_sequence_indices", lambda *_: None)
        with not_packed, self.embedding.register_forward_hook(with_noise):
            output = self.body(padded(ids), **inputs)
        if real is None or not (self.router_weight and getattr(output, "router_logits", None)):
            return packed(output.logits), []
        positions = (places % len(columns)).view_as(ids)
        loss = self.router_loss([packed(logits) for logits in output.router_logits], positions, real)
        return packed(output.logits), [{"router_loss": loss}]

    @property
    def router_weight(self) -> float | None:
        return getattr(self.text_config, "router_aux_loss_coef", getattr(self.text_config, "aux_loss_coef", None))

    def router_loss(self, logits: list[Tensor], positions: Tensor, real: Tensor) -> Tensor:
        """Transformers' load-balancing loss, which pools all layers, for each token.

        The loads are taken within each sequence, so that the split of a batch does not matter.
        """
        probs = torch.stack(logits).float().softmax(-1)  # (layers, batch, time, experts)
        chosen = probs.topk(self.text_config.num_experts_per_tok).indices
        load = mean_by_sequence(torch.zeros_like(probs).scatter(-1, chosen, 1).mean(0), positions, real)
        return (self.router_weight or 0) * probs.shape[-1] * (load * probs.mean(0)).sum(-1)

    def run_cached(self, ids: Tensor, cache: KVCache) -> Tensor:
        """Run a decoding step. Our KV cache holds the Transformers model's own cache, and the ids so far."""
        positions, count = cache.advance(ids), ids.shape[1]
        held, before = cache.held or (None, ids[:, :0])
        so_far = torch.cat([before, ids], dim=1)
        name = next((name for name in ("cache", "past_key_values", "cache_params") if name in self.takes), None)
        if not name or self.outgrows_short_rope(positions, cache.length):
            held, ids, positions = None, so_far, cache.positions
        inputs: dict[str, Any] = {"attention_mask": cache.real.long(), "use_cache": bool(name)}
        if "position_ids" in self.takes:
            inputs["position_ids"] = positions
        if name:
            inputs = self.body.prepare_inputs_for_generation(
                ids, **inputs, **{name: held}, is_first_iteration=held is None
            )
        output = self.body(**{"input_ids": ids} | inputs)
        cache.held = name and getattr(output, name), so_far
        return output.logits[:, -count:]

    def outgrows_short_rope(self, positions: Tensor, length: int) -> bool:
        """Whether a row now passes the length at which LongRoPE changes frequencies, which voids its cached keys."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return False
        return length > rope[TRAINED_WINDOW] and bool((positions == rope[TRAINED_WINDOW]).any())

    def predict(
        self, x: Tensor, targets: Tensor | None = None, weights: Tensor | None = None, *args: Any, **options: Any
    ) -> Any:
        return (super().predict if self.is_plain else self.from_logits)(x, targets, weights, *args, **options)

    def from_logits(
        self,
        logits: Tensor,
        targets: Tensor | None,
        weights: Tensor | None,
        temperature: float = 1.0,
        last: int = 0,
        smoothing: float = 0.0,
        entropy: bool = False,
        score: Callable[[Tensor, Tensor], Tensor] | None = None,
        count: int | None = None,  # of no use here: the logits exist already
    ) -> Any:
        """What `predict` gives, for a head that is not a plain product."""
        logits = (logits[:, -last:] if last else logits).float() / temperature
        if targets is None:
            return logits
        if score:
            values = score(logits.flatten(0, 1), targets.flatten().clamp(min=0)).view_as(targets) * (targets != IGNORE)
            return values if weights is None else (values * weights).sum()
        logp, entropies = log_probs_of(logits, targets, weights, smoothing, entropy)
        return (logp, entropies) if entropy else logp
