"""A decoder-only transformer. Its options cover GPT-2, Llama, Mistral and Qwen: RoPE, GQA, QK-norm, sliding windows.

Training, validation and generation all run the code in this file, so an edit takes effect everywhere. Besides torch, it
calls four fast kernels: `cpu.linear`, `cpu.rms_norm`, `attention` and `head.log_probs`. To change what a kernel
computes, replace its call with your own code. docs/forking.md shows attention written out in plain torch.

The cross-entropy is computed inside `forward`. That lets the logits be computed a chunk at a time, to save memory, and
keeps the loss inside autocast, DDP and FSDP2.
"""

import math
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import ModelConfig
from flatlm.layers import head, masks, rope_scaling, seams
from flatlm.layers.aux_losses import Extras, joined, with_extras
from flatlm.layers.block_runner import BlockRunner, Where
from flatlm.layers.kernels import cpu
from flatlm.layers.kernels.attention import attention
from flatlm.layers.kv_cache import KVCache


def relu_squared(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # CUDA's autocast would run `square` in fp32.


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return the original transformer's position encoding, (batch, time, width): sines and cosines, interleaved."""
    angles = positions[..., None] * 10000.0 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


def rotary_frequencies(config: ModelConfig, device: torch.device) -> tuple[Tensor, float]:
    """Return RoPE's frequencies in radians per token, (d_head / 2,), and YaRN's attention factor (1 without YaRN)."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.d_head, 2, device=device) / config.d_head)
    return rope_scaling.scaled(frequencies, config) if config.rope_scaling else (frequencies, 1.0)


def rotation(positions: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines that `rotate` takes, each (batch, time, 1, d_head), for positions (batch, time)."""
    frequencies, gain = rotary_frequencies(config, positions.device)
    angles = positions[..., None, None] * frequencies
    cos, sin = gain * angles.cos(), gain * angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to x, (batch, time, heads, d_head): rotate each pair of channels i and i + d_head / 2 by its angle."""
    partners = x.roll(x.shape[-1] // 2, dims=-1)
    return torch.addcmul(x * cos, partners, sin)  # x * cos + partners * sin. The first half of `sin` is negated.


def upcast(x: Tensor) -> Tensor:
    """Cast x to fp32 under autocast, so that mixed precision keeps the residual stream and the norms in fp32."""
    return x.float() if not x.is_meta and torch.is_autocast_enabled(x.device.type) else x


def normal(rows: int, columns: int, std: float) -> Tensor:
    weight = torch.empty(rows, columns)
    return weight if weight.is_meta else weight.normal_(std=std)


class Matrix(nn.Linear):
    """The base class of `Linear` below. The output head is a plain Matrix, so edits to `Linear` do not affect it."""

    def __init__(self, d_in: int, d_out: int, bias: bool, std: float) -> None:
        nn.Module.__init__(self)  # Skip nn.Linear.__init__, which would initialize the weights a second time.
        self.in_features, self.out_features = d_in, d_out
        self.weight = nn.Parameter(normal(d_out, d_in, std))
        self.register_parameter("bias", nn.Parameter(torch.zeros(d_out)) if bias else None)


class Linear(Matrix):
    """The linear layer of Attention and MLP. The mixture of experts (flatlm/models/experts.py) does not use it."""

    def forward(self, x: Tensor) -> Tensor:
        return cpu.linear(x, self.weight, self.bias)  # F.linear, by a faster library on some CPUs


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = upcast(x)
        weight = self.weight.type_as(x)  # FSDP2 and DeepSpeed cast weights to half precision.
        return cpu.rms_norm(x, weight, self.eps)  # F.rms_norm, with a faster backward pass on a CPU


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.type_as(x)
        return F.layer_norm(x, self.normalized_shape, self.weight.type_as(x), bias, self.eps)


def make_embedding(rows: int, config: ModelConfig) -> nn.Embedding:
    return nn.Embedding.from_pretrained(normal(rows, config.d_model, config.init_std), freeze=False)


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return RMSNorm(config.d_model, config.norm_eps)
    return LayerNorm(config.d_model, config.norm_eps, bias=config.bias)


def residual_std(config: ModelConfig) -> float:
    """Return the initial std of the projections into the residual stream. As in GPT-2, it shrinks with depth.

    Each block adds two branches to the stream, so dividing by sqrt(2 * layers) makes its variance independent of depth.
    """
    return 0.0 if config.zero_init else config.matrix_std / math.sqrt(2 * (config.base_layers or config.n_layers))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.d_head
        bias = config.bias or config.qkv_bias
        self.query = Linear(config.d_model, config.n_heads * width, bias, config.matrix_std)
        self.key = Linear(config.d_model, config.kv_heads * width, bias, config.matrix_std)
        self.value = Linear(config.d_model, config.kv_heads * width, bias, config.matrix_std)
        self.out = Linear(config.n_heads * width, config.d_model, config.bias, residual_std(config))
        if config.qk_norm:
            self.query_norm = RMSNorm(width, config.norm_eps)
            self.key_norm = RMSNorm(width, config.norm_eps)

    def forward(self, x: Tensor, where: Where, cache: KVCache | None) -> Tensor:
        """Map x, (batch, time, d_model), to the same shape. `where` holds the positions, RoPE's angles and the mask."""
        q, k, v = self.queries_keys_values(x, where)
        return self.attend_and_project(q, k, v, where, cache)

    def queries_keys_values(self, x: Tensor, where: Where) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v, each (batch, time, heads, d_head), after QK-norm and RoPE."""
        q, k, v = (t.unflatten(-1, (-1, self.config.d_head)) for t in (self.query(x), self.key(x), self.value(x)))
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if where.rotation:
            q, k = rotate(q, *where.rotation), rotate(k, *where.rotation)
        return q, k, v

    def attend_and_project(self, q: Tensor, k: Tensor, v: Tensor, where: Where, cache: KVCache | None) -> Tensor:
        """Add k and v to the KV cache if there is one, attend, and project the heads to (batch, time, d_model)."""
        q, k, v = (t.type_as(v).transpose(1, 2) for t in (q, k, v))  # (batch, heads, time, d_head)
        if cache:
            k, v = cache.extend(k, v, where.visible.window)
        y = self.attend(q, k, v, where.visible)
        return self.out(y.transpose(1, 2).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: masks.Mask) -> Tensor:
        """Return softmax(q k^T / sqrt(d_head)) v, (batch, heads, time, d_head). `visible` is the attention mask.

        With grouped-query attention, k and v have fewer heads than q. With a KV cache, they are longer than q.
        """
        return attention(q, k, v, visible, self.config.attention_dropout if self.training else 0.0)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": relu_squared,
    "swiglu": F.silu,
}


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        is_gated = config.activation == "swiglu"
        self.gate = Linear(config.d_model, config.d_hidden, config.bias, config.matrix_std) if is_gated else None
        self.up = Linear(config.d_model, config.d_hidden, config.bias, config.matrix_std)
        self.down = Linear(config.d_hidden, config.d_model, config.bias, residual_std(config))

    def forward(self, x: Tensor) -> Tensor:
        if self.gate:
            return self.down(self.activation(self.gate(x)) * self.up(x))
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, index: int = 0) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        # Build the class that the config key model.attention gives, or Attention by default. Likewise for the MLP.
        self.attention = seams.build(config, "attention", Attention, index=index)
        self.mlp_norm = make_norm(config)
        self.mlp = seams.build(config, "mlp", MLP, index=index)
        # A custom MLP is given `where` and `cache` only if its `forward` has arguments with those names.
        self.mlp_arguments = [name for name in ("where", "cache") if seams.asks_for(self.mlp.forward, name)]
        self.dropout = nn.Dropout(config.dropout)
        self.branch_scale = 1 / config.depth_ratio  # depth muP; it is 1 unless model.base_layers is set

    def forward(self, x: Tensor, where: Where, cache: KVCache | None) -> tuple[Tensor, Extras]:
        """Return the new residual stream, (batch, time, d_model), and the extras of the attention and the MLP.

        Extras are a dict that a layer may return beside its output: auxiliary losses, statistics to log, or tensors
        for later blocks. The layers in this file return none.
        """
        y, attention_extras = with_extras(self.attention(self.attention_norm(x), where, cache))
        x = x.add(self.dropout(y), alpha=self.branch_scale)
        arguments = {name: {"where": where, "cache": cache}[name] for name in self.mlp_arguments}
        y, mlp_extras = with_extras(self.mlp(self.mlp_norm(x), **arguments))
        x = x.add(self.dropout(y), alpha=self.branch_scale)
        return x, joined(attention_extras, mlp_extras)


class Options(TypedDict, total=False):
    """Optional keyword arguments of `Transformer.forward`. All except the first three are passed on to `predict`."""

    noise: Tensor | None  # (batch, time): the amplitude of NEFTune's uniform noise on each token's embedding
    # A (batch, time) mask of the tokens that are not padding. If it is given, `forward` returns a pair: its usual
    # result, and each of the layers' extras summed over those tokens.
    extras_over: Tensor | None
    on_hidden: Callable[[Any, Tensor], Any] | None  # called as on_hidden(model, hidden_states) instead of `predict`
    temperature: float
    last: int  # compute logits only for this many final positions
    smoothing: float  # label smoothing
    entropy: bool  # also return the entropy of each prediction
    score: Callable[[Tensor, Tensor], Tensor] | None  # return score(logits, targets) instead of the log-probs
    count: int | None  # an upper bound on the number of targets that are not IGNORE, so that a GPU can skip the rest


class Transformer(nn.Module):
    causal = True  # Set this False if tokens see later tokens. The objective must then define validate and generate.
    compiled = False
    row_part = (0, 1)  # Context parallelism splits each sequence into n slices. This is (this rank's slice, n).

    def __init__(self, config: ModelConfig, place: Callable[[Block], nn.Module] = lambda block: block) -> None:
        """Build the model. Under FSDP2, `place` shards each block as it is built, so no device holds all of them."""
        super().__init__()
        assert config.vocab_size, "model.vocab_size must be set. A run takes it from the tokenizer"
        self.config = config
        self.embedding = make_embedding(config.vocab_size, config)
        self.position_embedding = make_embedding(config.context, config) if config.positions == "learned" else None
        self.dropout = nn.Dropout(config.dropout)
        blocks = (seams.build(config, "block", Block, index=index) for index in range(config.n_layers))
        self.blocks = nn.ModuleList(map(place, blocks))
        self.norm = make_norm(config)
        head_std = 0.0 if config.zero_init else config.init_std
        self.head = None if config.tie_embeddings else Matrix(config.d_model, config.vocab_size, False, head_std)

    def forward(
        self,
        ids: Tensor,  # (batch, time)
        targets: Tensor | None = None,  # (batch, time): the next token at each position, or IGNORE
        weights: Tensor | None = None,  # (batch, time): a weight for each target
        *,
        lengths: masks.Lengths | None = None,  # the lengths of packed documents, to keep attention inside each one
        cache: KVCache | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return logits, (batch, time, vocabulary), or the log-probs of `targets` if they are given, (batch, time).

        If `weights` are given too, return the weighted sum of the log-probs. Pretraining's loss is minus that sum.
        """
        real = options.pop("extras_over", None)  # the mask of real tokens, as opposed to padding
        on_hidden = options.pop("on_hidden", None)
        # `visible` is a list with one attention mask for each block, since their sliding windows may differ.
        positions, visible = masks.locate(ids, lengths, cache, self.config.windows, self.row_part)
        angles = rotation(positions, self.config) if self.config.positions == "rotary" else None
        where = Where(visible[0], angles, positions, real, ids, carried={})
        # run(index, x) runs block `index` with its mask in `where`, and handles activation checkpointing and the cache.
        run = BlockRunner(self.blocks, where, visible, cache, self.config.activation_checkpointing)
        x = self.embed(ids, positions, options.pop("noise", None))  # (batch, time, d_model)
        x = self.run_blocks(x, run)
        result = on_hidden(self, x) if on_hidden else self.predict(x, targets, weights, **options)
        return result if real is None else (result, run.summed_extras(real))

    def embed(self, ids: Tensor, positions: Tensor, noise: Tensor | None) -> Tensor:
        x = upcast(self.embedding(ids))
        if self.config.scale_embeddings:
            x = x * self.config.embedding_scale
        if noise is not None:
            x = x + torch.empty_like(x).uniform_(-1, 1) * noise[..., None].type_as(x)
        if self.position_embedding:
            x = x + self.position_embedding(positions)
        if self.config.positions == "sinusoidal":
            x = x + sinusoids(positions, self.config.d_model).type_as(x)
        return self.dropout(x)

    def run_blocks(self, x: Tensor, run: BlockRunner) -> Tensor:
        for index in range(len(self.blocks)):
            x = run(index, x)
        return x

    def predict(
        self,
        x: Tensor,
        targets: Tensor | None = None,
        weights: Tensor | None = None,
        temperature: float = 1.0,
        last: int = 0,  # use only this many final positions; 0 uses all
        **options: Any,  # the fields of head.Scoring
    ) -> Any:
        """Apply the final norm and the output head to x, (batch, time, d_model). The result is as in `forward`."""
        # Dividing x is the same as dividing the logits. width_ratio is muP's, and is 1 unless model.base_width is set.
        x = self.norm(x[:, -last:] if last else x) / (temperature * self.config.width_ratio)
        weight = (self.head or self.embedding).weight
        # The soft cap is defined on the logits before the temperature, so the cap is divided by the temperature too.
        cap = self.config.logit_softcap and self.config.logit_softcap / temperature
        scoring = head.Scoring(cap=cap, compiled=self.compiled, **options)
        if targets is None:
            return head.soft_cap(cpu.linear(x, weight), cap)
        logp, entropies = head.log_probs(x, weight, targets, weights, scoring)  # minus the cross-entropy, in chunks
        return (logp, entropies) if scoring.entropy else logp
