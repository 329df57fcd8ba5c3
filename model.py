"""The transformer. Its switches cover GPT-2, Llama and Qwen, and it knows nothing of objectives or engines.

The head and the loss are inside `forward`, so the whole logits never exist and autocast, DDP and FSDP cover them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import ops
from config import ModelConfig
from positions import rotation, sinusoids


class Where(NamedTuple):
    """Where each token stands. Worked out once a forward pass, and shared by all blocks."""

    visible: ops.Visible  # the keys that each query may see
    rotation: tuple[Tensor, Tensor] | None


class LayerCache:
    """One block's keys and values so far, in buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.length == 0:
            self.k, self.v = (x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (k, v))
        start, self.length = self.length, self.length + k.shape[2]
        self.k[:, :, start : self.length], self.v[:, :, start : self.length] = k, v
        return self.k[:, :, : self.length], self.v[:, :, : self.length]


def normal(rows: int, columns: int, std: float) -> Tensor:
    weight = torch.empty(rows, columns)
    return weight if weight.is_meta else weight.normal_(std=std)


class Linear(nn.Linear):
    def __init__(self, d_in: int, d_out: int, bias: bool, std: float) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would draw the weights a second time
        self.in_features, self.out_features = d_in, d_out
        self.weight = nn.Parameter(normal(d_out, d_in, std))
        self.register_parameter("bias", nn.Parameter(torch.zeros(d_out)) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        """FSDP2 and DeepSpeed hand over weights in half precision, while the residual stream stays in fp32."""
        bias = None if self.bias is None else self.bias.type_as(x)
        return F.layer_norm(x, self.normalized_shape, self.weight.type_as(x), bias, self.eps)


def make_embedding(rows: int, config: ModelConfig) -> nn.Embedding:
    return nn.Embedding.from_pretrained(normal(rows, config.d_model, config.init_std), freeze=False)


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return RMSNorm(config.d_model, config.norm_eps)
    return LayerNorm(config.d_model, config.norm_eps, bias=config.bias)


def residual_std(config: ModelConfig) -> float:
    """Each block adds two branches to the residual stream; shrinking them keeps its variance level with depth."""
    return 0.0 if config.zero_init else config.init_std / math.sqrt(2 * config.n_layers)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width, bias = config, config.d_head, config.bias or config.qkv_bias
        self.query = Linear(config.d_model, config.n_heads * width, bias, config.init_std)
        self.key = Linear(config.d_model, config.kv_heads * width, bias, config.init_std)
        self.value = Linear(config.d_model, config.kv_heads * width, bias, config.init_std)
        self.out = Linear(config.n_heads * width, config.d_model, config.bias, residual_std(config))
        if config.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(width, config.norm_eps), RMSNorm(width, config.norm_eps)

    def forward(self, x: Tensor, where: Where, cache: LayerCache | None) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.config.d_head)) for project in (self.query, self.key, self.value))
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if where.rotation:
            q, k = ops.rotate(q, *where.rotation), ops.rotate(k, *where.rotation)
        q, k, v = (rearrange(t.type_as(v), "batch time head width -> batch head time width") for t in (q, k, v))
        if cache:
            k, v = cache.extend(k, v)
        y = self.attend(q, k, v, where.visible)
        return self.out(rearrange(y, "batch head time width -> batch time (head width)"))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: ops.Visible) -> Tensor:
        return ops.attention(q, k, v, visible, self.config.attention_dropout if self.training else 0.0)


def make_attention(config: ModelConfig) -> Attention:
    if config.attention == "scored":
        from experiments.scored_attention import ScoredAttention

        return ScoredAttention(config)
    return Attention(config)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": ops.relu_squared,
    "swiglu": F.silu,
}


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation, gated = ACTIVATIONS[config.activation], config.activation == "swiglu"
        self.gate = Linear(config.d_model, config.d_hidden, config.bias, config.init_std) if gated else None
        self.up = Linear(config.d_model, config.d_hidden, config.bias, config.init_std)
        self.down = Linear(config.d_hidden, config.d_model, config.bias, residual_std(config))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm, self.attention = make_norm(config), make_attention(config)
        self.mlp_norm, self.mlp = make_norm(config), MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, where: Where, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), where, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, place: Callable[[Block], nn.Module] = lambda block: block) -> None:
        """`place` gets each block as soon as it is built, so an engine can shard a model too large to build whole."""
        super().__init__()
        assert config.vocab_size, "set from the tokenizer when the run is set up"
        self.config, self.compiled = config, False
        self.embedding = make_embedding(config.vocab_size, config)
        self.position_embedding = make_embedding(config.context, config) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(place(Block(config)) for _ in range(config.n_layers))
        self.norm = make_norm(config)
        head_std = 0.0 if config.zero_init else config.init_std
        self.head = None if config.tie_embeddings else Linear(config.d_model, config.vocab_size, False, head_std)

    def forward(
        self,
        ids: Tensor,  # (batch, time)
        targets: Tensor | None = None,  # like ids: the token that follows each, or ops.IGNORE
        weights: Tensor | None = None,  # like ids
        *,
        lengths: tuple[int, ...] | None = None,  # of the documents that fill the rows; none sees another
        mask: Tensor | None = None,  # (batch, cached + time), False on padding
        cache: list[LayerCache] | None = None,
        noise: Tensor | None = None,  # like ids: uniform noise up to this size is added to the embeddings
        temperature: float = 1.0,
        smoothing: float = 0.0,
        entropy: bool = False,
        last: int = 0,  # logits for only so many final positions; 0 is all
    ) -> Any:
        """Logits. Given targets, their log-probs (and entropies if asked). Given weights too, the weighted sum."""
        positions, where = self.locate(ids, lengths, mask, cache[0].length if cache else 0)
        x = self.embed(ids, positions, noise)
        for i, block in enumerate(self.blocks):
            if self.config.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, where, None, use_reentrant=False)
            else:
                x = block(x, where, cache[i] if cache else None)
        x = self.norm(x[:, -last:]) / temperature
        head = (self.head or self.embedding).weight
        if targets is None:
            return ops.linear(x, head)
        scores, entropies = ops.log_probs(x, head, targets, weights, smoothing, entropy, self.compiled)
        return (scores, entropies) if entropy else scores

    def locate(
        self, ids: Tensor, lengths: tuple[int, ...] | None, mask: Tensor | None, cached: int
    ) -> tuple[Tensor, Where]:
        keys = torch.arange(cached + ids.shape[1], device=ids.device)
        queries = keys[cached:, None]
        if lengths is not None:
            positions = ops.document_positions(lengths, len(ids), ids.device)
            compiled = self.compiled and torch.is_grad_enabled()
            visible = ops.within_documents(lengths, positions, compiled, self.config.attention_dropout)
        elif mask is not None:  # padding takes no position, and sees itself so that its softmax is defined
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, cached:]
            visible = ((keys <= queries) & mask.bool()[:, None, None]) | (keys == queries)
        else:
            positions = queries.T
            visible = keys <= queries if cached and ids.shape[1] > 1 else None
        return positions, Where(
            visible, rotation(positions, self.config) if self.config.positions == "rotary" else None
        )

    def embed(self, ids: Tensor, positions: Tensor, noise: Tensor | None) -> Tensor:
        x = self.embedding(ids)
        if ops.autocasts(x):  # the residual stream is fp32 under every engine
            x = x.float()
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.d_model)
        if noise is not None:
            x = x + torch.empty_like(x).uniform_(-1, 1) * noise[..., None].type_as(x)
        if self.position_embedding:
            x = x + self.position_embedding(positions)
        if self.config.positions == "sinusoidal":
            x = x + sinusoids(positions, self.config.d_model).type_as(x)
        return self.dropout(x)
