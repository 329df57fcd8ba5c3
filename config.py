"""Every setting, with its type, default, range and meaning. docs/configuration.md is generated from this file.

To add a setting, add a field to one of the dataclasses. The settings of post-training are in
flatlm/posttrain/settings.py.
"""

import itertools
import math
import operator
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from flatlm import extensions
from flatlm.common.errors import UserError, redact
from flatlm.common.keys import Code, When, is_set, key, one_of

if TYPE_CHECKING:
    from flatlm.posttrain.settings import LoraConfig, PostTraining, PostTrainingLoss, RolloutConfig
else:
    PostTraining, PostTrainingLoss, RolloutConfig, LoraConfig = extensions.post_training_settings()

# The form of data that each built-in objective reads. It is listed here so that a config is checked without torch.
FORMS: dict[str, str | None] = {
    "pretrain": "text",
    "sft": "chats",
    "dpo": "pairs",
    "grpo": "groups",
    "online_grpo": "prompts",
    "online_dpo": "prompts",
    "distill": None,  # data.form decides
    "online_distill": "prompts",
    "kto": "labelled",
    "reward": "ranked",
}


# The conditions under which a setting has an effect. Their texts complete the sentence "It applies when ...".
ROTARY = one_of("model.positions", "rotary")
FRESH = When("model.init_from is unset or model.strict is false", lambda c: not (c.model.init_from and c.model.strict))
UNTIED = When("model.tie_embeddings is false", lambda c: not c.model.tie_embeddings)
FROM_TRAINED = is_set("model.init_from")
TEXT = When("the objective reads plain text", lambda c: c.reads_text)
CHATS = When("the objective does not read plain text", lambda c: not c.reads_text)
STREAMS = When("a source is streamed", lambda c: any(source.streaming for source in c.data.sources or []))
HELD_OUT = When("there is a validation set", lambda c: c.data.val_fraction or c.data.val_path or c.data.val_sources)
SAMPLES = When("log.sample_interval is not 0", lambda c: c.log.sample_interval != 0)
WANDB = When("log.trackers includes wandb", lambda c: "wandb" in c.log.trackers)
NAMED_OPTIMIZER = When("optim.name names a custom class", lambda c: ":" in c.optim.name)
BY_MATRIX = When("optim.name is muon or nora_nadamw", lambda c: c.optim.name in ("muon", "nora_nadamw"))
MUON = When("optim.name is muon", lambda c: c.optim.name == "muon")
NORA = When("optim.name is nora_nadamw", lambda c: c.optim.name == "nora_nadamw")
NESTEROV = When("Muon or Nora runs with optim.nesterov", lambda c: BY_MATRIX.holds(c) and c.optim.nesterov)
DECAYS = one_of("schedule.name", "cosine", "wsd", "sgdr")
SGDR = one_of("schedule.name", "sgdr")
WSD = one_of("schedule.name", "wsd")
BY_RATIO = When(
    "schedule.name is wsd, and neither schedule.stable_steps nor schedule.decay_steps is set",
    lambda c: WSD.holds(c) and c.schedule.stable_steps is None and not c.schedule.decay_steps,
)
DIAL = is_set("dial.optim")
NEXT_TOKEN = one_of("objective", "pretrain", "sft")


@dataclass
class ModelConfig:
    init_from: str | None = key(
        None, "Take the weights, shape and tokenizer from this run, checkpoint, Transformers folder or hub id"
    )
    n_layers: int = key(3, "Number of transformer blocks", ge=1, le=1024)
    d_model: int = key(128, "Width of the residual stream", ge=1, le=2**18)
    n_heads: int = key(4, "Number of query heads in attention", ge=1, le=2**12)
    n_kv_heads: int | None = key(None, "Key and value heads, for grouped-query attention; null is n_heads", ge=1)
    head_dim: int | None = key(None, "Width of an attention head; null is d_model / n_heads", ge=1, le=2**16)
    d_mlp: int | None = key(None, "Hidden width of the MLP; null is 4 x d_model", ge=1, le=2**22)
    vocab_size: int | None = key(None, "Size of the vocabulary; null is the tokenizer's size", ge=1, le=2**24)
    max_positions: int | None = key(None, "Context window in tokens; null is data.seq_len", ge=1, le=2**30)
    positions: Literal["learned", "sinusoidal", "rotary"] = key("rotary", "Position encoding; rotary is RoPE")
    rope_theta: float = key(10000.0, "Base of RoPE's frequencies", ROTARY, gt=0)
    rope_scaling: dict[str, Any] | None = key(None, "RoPE scaling, as in Transformers: linear, llama3 or yarn", ROTARY)
    norm: Literal["layernorm", "rmsnorm"] = key("rmsnorm", "The norm before attention, the MLP and the output head")
    norm_eps: float = key(1e-5, "Epsilon that every norm adds to the variance", gt=0)
    activation: Literal["gelu", "gelu_tanh", "swiglu", "relu2"] = key("relu2", "The MLP's activation function")
    attention: Literal["standard", "scored"] | Code = key(
        "standard", "A custom subclass of Attention; scored is the example in experiments/scored_attention.py"
    )
    qk_norm: bool = key(True, "Apply RMSNorm to each head's queries and keys, before RoPE")
    bias: bool = key(False, "Add biases to the blocks' linear layers and to LayerNorm")
    qkv_bias: bool = key(False, "Add biases to queries, keys and values even if `bias` is false, as in Qwen2")
    tie_embeddings: bool = key(False, "Use the embedding matrix as the output head (weight tying)")
    scale_embeddings: bool = key(False, "Multiply the embeddings by the square root of d_model")
    init_std: float = key(0.02, "Standard deviation of the initial weights", FRESH, gt=0)
    zero_init: bool = key(False, "Initialize the residual projections and an untied output head to zero", FRESH)
    dropout: float = key(0.0, "Dropout on embeddings and residual branches, in pretrain, sft and distill", ge=0, lt=1)
    attention_dropout: float = key(0.0, "Dropout on attention weights; it disables the fast CPU kernel", ge=0, lt=1)
    activation_checkpointing: bool = key(False, "Recompute each block in the backward pass: less memory, more time")
    parameters: int | None = key(None, "The expected parameter count; a model with any other count is rejected", ge=1)
    mlp: Literal["standard"] | Code = key("standard", "A custom nn.Module that replaces each block's MLP")
    block: Literal["standard"] | Code = key("standard", "A custom subclass of Block")
    architecture: Literal["standard"] | Code = key("standard", "A custom subclass of Transformer")
    args: dict[str, Any] = key({}, "Keyword arguments for the custom `attention`, `mlp`, `block` and `architecture`")
    window: int | None = key(None, "Sliding-window attention: the tokens that a query sees, including its own", ge=1)
    window_pattern: str | None = key(
        None, "Repeating pattern of windowed (S) and full (L) layers, as in SSSL; null is all S", is_set("model.window")
    )
    logit_softcap: float | None = key(None, "Soft cap: logits become cap * tanh(logits / cap), as in Gemma 2", gt=0)
    experts: int | None = key(None, "Replace each MLP with a mixture of this many experts (MoE)", ge=2, le=2**12)
    experts_per_token: int = key(
        2, "Experts that a token uses. An expert's width is d_mlp divided by this", is_set("model.experts"), ge=1
    )
    strict: bool = key(True, "false lets the model differ from init_from, and loads the weights that fit", FROM_TRAINED)
    freeze: list[str] = key([], "Name patterns of parameters to freeze, such as [embedding, blocks.0, '*.mlp']")
    transformers: dict[str, Any] | None = key(
        None, "Filled in from init_from: the config.json of an architecture that model.py cannot express"
    )
    new_rows: list[int] | None = key(
        None, "Filled in when tokens are added to init_from: the range of new token ids, [start, stop)", ge=0
    )
    depth: int | None = key(None, "Size the model with one number: sets n_layers, d_model and n_heads", ge=1, le=1024)
    width_per_layer: int = key(64, "d_model is depth times this number", is_set("model.depth"), ge=2, le=2**12)
    base_width: int | None = key(None, "muP: the d_model at which the learning rates were tuned", ge=1)
    base_layers: int | None = key(None, "Depth muP: the n_layers at which the learning rates were tuned", ge=1)

    @property
    def layer_names(self) -> list[str]:
        return [self.attention, self.mlp, self.block, self.architecture]

    @property
    def named_layers(self) -> dict[str, str]:
        """The custom class of each of `attention`, `mlp`, `block` and `architecture` that has one."""
        attention = "experiments.scored_attention:ScoredAttention" if self.attention == "scored" else self.attention
        mlp = "flatlm.models.experts:Experts" if self.experts and self.mlp == "standard" else self.mlp
        slots = {"attention": attention, "mlp": mlp, "block": self.block, "architecture": self.architecture}
        return {slot: name for slot, name in slots.items() if name != "standard"}

    @property
    def windows(self) -> list[int | None]:
        """Each block's sliding window; None is full attention."""
        pattern = self.window_pattern or "S"
        return [self.window if pattern[index % len(pattern)] == "S" else None for index in range(self.n_layers)]

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def d_head(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def d_hidden(self) -> int:
        return self.d_mlp or 4 * self.d_model

    @property
    def width_ratio(self) -> float:
        """muP's ratio of d_model to base_width. docs/experiments.md lists what this and `depth_ratio` scale."""
        return self.d_model / (self.base_width or self.d_model)

    @property
    def depth_ratio(self) -> float:
        return self.n_layers / (self.base_layers or self.n_layers)

    @property
    def matrix_std(self) -> float:
        """The standard deviation of the initial weights of a block's matrices."""
        return self.init_std / math.sqrt(self.width_ratio)

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.base_width or self.d_model) if self.scale_embeddings else 1.0

    @property
    def context(self) -> int:
        assert self.max_positions, "model.max_positions must be set. A run takes it from data.seq_len"
        return self.max_positions

    def shape_at_depth(self) -> dict[str, Any]:
        """Return the model keys that `depth` sets. d_mlp keeps its ratio to d_model, and n_kv_heads to n_heads."""
        assert self.depth
        width = self.depth * self.width_per_layer
        head_dim = self.head_dim or self.width_per_layer
        sharing = max(1, self.n_heads // self.kv_heads)  # query heads per key-value head
        heads = sharing * max(1, int(width / head_dim / sharing + 0.5))
        unit = math.lcm(8, self.experts_per_token)
        return {
            "n_layers": self.depth,
            "d_model": width,
            "n_heads": heads,
            "n_kv_heads": self.n_kv_heads and heads // sharing,
            "head_dim": self.head_dim if heads == self.depth else head_dim,
            "d_mlp": self.d_mlp and unit * max(1, round(width * self.d_mlp / self.d_model / unit)),
            "parameters": None,
        }


# A run sets these model keys freely. The other model keys describe the weights, so they are taken from init_from.
TRAINING_KEYS = {"init_from", "init_std", "zero_init", "dropout", "attention_dropout", "activation_checkpointing"}
TRAINING_KEYS |= {"strict", "freeze", "depth", "width_per_layer", "new_rows"}


@dataclass
class Source:
    path: str | list[str] = key("", "A file, folder, glob, URL (or a list of these), a hub id, or builtin:NAME")
    name: str | None = key(None, "The source's name in logs and in --set; null derives it from the path")
    subset: str | None = key(None, "The configuration (subset) of a hub dataset")
    revision: str | None = key(None, "The branch or commit of a hub dataset")
    split: str | None = key(None, "The split of a dataset, folder or glob to read; null is train")
    text_field: str | None = key(None, "The column that holds the text; null is data.text_field")
    columns: dict[str, str | None] | None = key(None, "The column mapping for this source; null is data.columns")
    header: list[str] | None = key(None, "Column names for a CSV or TSV file that has no header line")
    join: str | None = key(None, "Join all the records into one document, with this text between them")
    dtype: Literal["uint16", "uint32"] | None = key(
        None, "Type of the token ids in a .bin file; null is the smaller type that fits the vocabulary"
    )
    weight: float | list[list[float]] = key(
        1.0, "Relative share of the training tokens; or [share of the run, weight] stages: [[0, 3], [0.8, 1]]", ge=0
    )
    streaming: bool = key(False, "Read the source while training, instead of downloading and tokenizing it first")
    encoding: str | None = key(None, "The text encoding of this source's files; null is data.encoding")
    too_long: Literal["refuse", "drop", "cut"] | None = key(None, "Overrides data.too_long for this source")
    max_dropped: float | None = key(None, "Overrides data.max_dropped for this source", ge=0, le=1)
    odd_files: Literal["refuse", "allow"] | None = key(None, "Overrides data.odd_files for this source")


def source_names(sources: list[Source]) -> list[str]:
    """Return each source's name for logs and `--set`: its `name`, or else its file name. Duplicates get a number."""
    names: dict[str, None] = {}
    for number, source in enumerate(sources, 1):
        path = source.path if isinstance(source.path, str) else source.path[0]
        name = source.name or Path(redact(path).removeprefix("builtin:")).name.split(".")[0]
        name = re.sub(r"[^\w-]+", "_", name).strip("_") or "data"
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)


@dataclass
class DataConfig:
    path: str | None = key("builtin:python", "A single source of training data; replaces `sources`")
    sources: list[Source] | None = key(None, "A weighted mixture of sources: a list, or the path of a YAML file")
    val_fraction: float | None = key(0.05, "Share of each source held out for validation; 0 is none", ge=0, lt=1)
    val_path: str | None = key(None, "A single source of validation data; replaces `val_fraction` and `val_sources`")
    val_sources: list[Source] | None = key(None, "Several validation sources, scored both separately and together")
    test_fraction: float | None = key(None, "Share of each source held out for `eval.py --test`", ge=0, lt=1)
    test_path: str | None = key(None, "A source of test data, which only `eval.py --test` scores")
    text_field: str = key("text", "The column that holds the text", TEXT)
    columns: dict[str, str | None] = key(
        {}, "Maps each standard column name to your column, to a format string ('Classify: {ticket}') or to null", CHATS
    )
    tokenizer: str | None = key(None, "char, byte, bpe, a hub id or a folder; null is init_from's tokenizer, or byte")
    bpe_vocab_size: int = key(4096, "Size of the vocabulary that `bpe` learns", one_of("data.tokenizer", "bpe"), ge=257)
    chat_template: str | None = key(None, "A Jinja file, or `default`, to replace the tokenizer's template", CHATS)
    template_args: dict[str, Any] = key({}, "Variables for the chat template, such as {enable_thinking: false}", CHATS)
    seq_len: int | None = key(
        None, "Sequence length in tokens; null is the model's context (at most 1024), or else 128", ge=1, le=2**26
    )
    layout: Literal["packed", "documents", "windows"] = key(
        "packed", "How text is cut into sequences: packed end to end, one document each, or overlapping windows"
    )
    stride: int | None = key(None, "Tokens between window starts in the `windows` layout; null is seq_len / 2", ge=1)
    document_attention: bool = key(False, "Mask attention between the documents that are packed into a sequence")
    too_long: Literal["refuse", "drop", "cut"] = key(
        "refuse", "What to do with a chat or document longer than seq_len: raise an error, drop it or truncate it"
    )
    max_dropped: float | None = key(
        None, "Share of a source's records that may be dropped as unusable; null is 0, or 0.01 for a stream", ge=0, le=1
    )
    decontaminate: bool = key(True, "Remove copies of validation and test text from every training source")
    allow_omissions: bool = key(False, "Train on a chat even if the chat template leaves out a part of it", CHATS)
    row_rules: Literal[1, 2, 3] = key(
        3, "Version of the rules for reading folders and columns and holding out data; a resumed run keeps its own"
    )
    folder_split: str | None = key(
        None, "The split to read from a folder or glob, or `all` for every file, even backups; null is train"
    )
    odd_files: Literal["refuse", "allow"] = key(
        "refuse", "allow skips a folder's PDFs and archives, and reads a text file as prose even if it looks tabular"
    )
    skip_steps: list[int] = key([], "Steps to skip without training; every other step keeps its batch", ge=1)
    start_epoch: int = key(0, "Skip this many epochs of data before the first step", ge=0)
    start_sample: int = key(0, "Skip this many more examples before the first step", ge=0)
    block_rows: int = key(2048, "Records of a stream that are tokenized and shuffled together", STREAMS, ge=1)
    retry_minutes: float = key(30.0, "Minutes for which a stream that fails during training is retried", STREAMS, ge=0)
    cache_dir: str | None = key(None, "The folder of the token cache; null is $FLATLM_CACHE, or else ~/.cache/flatlm")
    encoding: str | None = key(None, "Encoding of text files without a byte-order mark, such as cp1252; null is UTF-8")
    control_tokens: Literal["tokens", "text"] = key(
        "tokens", "Whether a marker such as <|endoftext|> in plain text becomes a special token or stays text"
    )
    new_tokens: list[str] = key([], "Tokens to add to the tokenizer, such as ['<answer>']; decoding keeps them")
    form: Literal["text", "chats"] | None = key(
        None, "Whether the data is text or chats; null decides from its columns", one_of("objective", "distill")
    )

    @property
    def row_length(self) -> int:
        assert self.seq_len, "data.seq_len must be set. A run takes it from the model"
        return self.seq_len


@dataclass
class TrainConfig:
    max_steps: int | None = key(1000, "The budget (the run's length) in optimizer steps; replaces other budgets", ge=1)
    max_tokens: int | None = key(None, "The budget in tokens; the step that reaches it is the last", ge=1)
    epochs: float | None = key(None, "The budget in passes over the data, rounded up to whole steps", gt=0)
    minutes: float | None = key(None, "The budget in minutes; a short timing trial converts it to steps", gt=0)
    max_minutes: float | None = key(None, "Save and exit after this many minutes, without changing the schedule", gt=0)
    stop_after_step: int | None = key(None, "Save a checkpoint and exit after this step, as if interrupted", ge=1)
    batch_size: int | list[list[float]] = key(
        16, "Global batch size in examples; or [share of the budget, size] stages: [[0, 4], [0.5, 16]]", le=2**24
    )
    micro_batch_size: int | Literal["auto"] = key(
        "auto", "Examples in one forward pass on one rank; gradient accumulation makes up the batch size", ge=1
    )
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = key("auto", "The device to train on; AMD GPUs are `cuda`")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = key(
        "auto", "Mixed precision; auto is bf16 where the hardware has it, fp16 on a T4 or V100, and otherwise fp32"
    )
    compile: bool | Literal["auto"] = key("auto", "Use torch.compile; auto does so for GPU runs long enough to gain")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = key(
        "default", "The mode of torch.compile; reduce-overhead uses CUDA graphs"
    )
    fast_paths: bool = key(True, "Use flatlm's fast kernels; false uses plain torch operators instead")
    deterministic: bool = key(False, "Use slower GPU kernels that are reproducible bit for bit, as CPU kernels are")
    memory_gb: float | None = key(None, "Memory per rank to plan for, in GB; null is the device's memory", gt=0)
    threads: int | None = key(None, "CPU threads per rank; null divides the cores among the ranks", ge=1, le=2**12)
    timeout_minutes: float = key(120.0, "Minutes that a rank waits for the other ranks before it fails", gt=0)
    max_skipped_steps: int = key(5, "Stop after this many consecutive steps with a non-finite loss or gradient", ge=1)
    overfit: bool = key(False, "Repeat the first batch until it is memorized, as --overfit_tiny does")
    profile: bool = key(False, "Profile steps 3 to 5 with torch.profiler; the run folder gets a trace and a table")
    tokens_per_parameter: float | None = key(
        None, "The budget in tokens per parameter, counting the blocks' matrices and the output head", gt=0
    )
    tensor_parallel: int = key(1, "Tensor parallelism: the number of ranks that split each block's matrices", ge=1)
    context_parallel: int = key(1, "Context parallelism: the number of ranks that split each sequence", ge=1)

    @property
    def batch_stages(self) -> list[tuple[float, int]]:
        """The batch-size schedule, as pairs of (share of the budget at which a stage starts, batch size)."""
        stages = stages_of(self.batch_size, "train.batch_size", example="[[0, 4], [0.5, 16]]")
        if any(size < 1 or size % 1 for _, size in stages):
            raise UserError(f"train.batch_size is {self.batch_size}, but a batch size is a whole number of at least 1")
        return [(share, int(size)) for share, size in stages]

    @property
    def largest_batch(self) -> int:
        return max(size for _, size in self.batch_stages)


def stages_of(value: float | list[list[float]], name: str, example: str) -> list[list[float]]:
    """Check a setting that is a number or a list of stages, and return it as [starting share, number] pairs."""
    stages = value if isinstance(value, list) else [[0, value]]
    starts = [stage[0] for stage in stages] if all(len(stage) == 2 for stage in stages) else []
    if starts[:1] != [0] or not all(a < b for a, b in itertools.pairwise([*starts, 1])):
        raise UserError(
            f"{name} is {value}. Give a number, or [share of the budget, number] pairs whose shares start at 0, "
            f"rise, and stay below 1, such as {example}"
        )
    return stages


@dataclass
class OptimConfig:
    name: Literal["adamw", "nadamw", "muon", "nora_nadamw"] | Code = key(
        "adamw", "The optimizer, or a custom class. Muon and Nora update block matrices, and AdamW or NAdamW the rest"
    )
    lr: float = key(1e-3, "Peak learning rate", ge=0)
    betas: list[float] | None = key(None, "Adam's betas; null is [0.9, 0.95], or [0.9, 0.999] for NAdamW", ge=0, lt=1)
    eps: float = key(1e-8, "Epsilon in the denominator of AdamW and NAdamW", gt=0)
    weight_decay: float = key(0.1, "Decoupled weight decay of matrices and embeddings, but not norms or biases", ge=0)
    grad_clip: float = key(1.0, "Gradient clipping: the largest gradient norm; 0 turns clipping off", ge=0)
    matrix_lr: float | None = key(None, "Peak learning rate of block matrices; null is `lr`, or 5e-3 for Nora", ge=0)
    matrix_weight_decay: float | None = key(
        None, "Weight decay of block matrices; null is `weight_decay`, or 0 for Nora", ge=0
    )
    momentum: float = key(0.95, "Momentum of Muon and Nora", BY_MATRIX, ge=0, lt=1)
    nesterov: bool = key(True, "Nesterov momentum: step along a mix of the gradient and the momentum", BY_MATRIX)
    lookahead: float | None = key(None, "Momentum's share of Nesterov's mix; null is `momentum`", NESTEROV, ge=0, le=1)
    ns_steps: int = key(5, "Number of Newton-Schulz iterations in Muon", MUON, ge=1, le=100)
    muon_scale: Literal["match_rms_adamw", "original"] = key(
        "match_rms_adamw", "Scale Muon's update to the RMS of AdamW's, or by the matrix's aspect ratio (original)", MUON
    )
    nora_eps: float = key(1e-10, "Lower bound on the row norms that Nora divides by", NORA, gt=0)
    ema_decay: float = key(0.0, "Decay of an EMA of the weights, which validation then uses; 0 is no EMA", ge=0, lt=1)
    args: dict[str, Any] = key({}, "Keyword arguments for the custom optimizer class", NAMED_OPTIMIZER)
    matrices_only: bool = key(False, "The custom optimizer updates block matrices, and AdamW the rest", NAMED_OPTIMIZER)
    embedding_lr: float | None = key(None, "Peak learning rate of the embeddings and a tied head; null is `lr`", ge=0)
    head_lr: float | None = key(None, "Peak learning rate of the output head; null is `lr`", UNTIED, ge=0)
    vector_lr: float | None = key(None, "Peak learning rate of norms, biases and scalars; null is `lr`", ge=0)


OWN_RATES = ["matrix_lr", "embedding_lr", "head_lr", "vector_lr"]  # Each overrides optim.lr for some parameters.


@dataclass
class DialConfig:
    """Describes a tuned reference run. flatlm/setup/dial.py derives the settings of a run of any size from it."""

    optim: dict[str, float] = key(
        {}, "The reference run's learning rates and weight decays, such as {lr: 0.01}; empty turns the dial off"
    )
    parameters: int = key(110_100_480, "Parameters in the reference run's block matrices and output head", DIAL, ge=1)
    tokens: int = key(1_321_205_760, "Tokens that the reference run trained on", DIAL, ge=1)
    batch_tokens: int = key(2**19, "Tokens in each of the reference run's batches", DIAL, ge=1)


@dataclass
class ScheduleConfig:
    name: Literal["constant", "cosine", "wsd", "sgdr"] = key(
        "cosine", "The learning-rate schedule; wsd is warmup-stable-decay, and sgdr is cosine with restarts"
    )
    warmup_ratio: float | None = key(0.05, "Length of the linear warm-up, as a share of the run", ge=0, le=1)
    warmup_steps: int | None = key(None, "Length of the linear warm-up in steps; replaces `warmup_ratio`", ge=0)
    floor: float = key(0.0, "The final learning rate, as a share of the peak", DECAYS, ge=0, le=1)
    cycle_length: int = key(1000, "Steps in the first cosine cycle", SGDR, ge=1)
    t_mult: float = key(2.0, "Each cycle is this many times as long as the previous one", SGDR, ge=1)
    stable_ratio: float = key(0.8, "Share of the steps after warm-up that stay at the peak", BY_RATIO, ge=0, le=1)
    stable_steps: int | None = key(None, "Steps at the peak; null follows from decay_steps or stable_ratio", WSD, ge=0)
    decay_steps: int | None = key(None, "Steps in the decay phase; null is the rest of the run", WSD, ge=1)
    decay_shape: Literal["linear", "square"] = key("linear", "Decay as 1 - progress, or as the square of that", WSD)
    cooldown: int | None = key(None, "With --from: decay the learning rate over this many steps, then stop", ge=1)
    short_steps: int = key(
        0, "Sequence-length warm-up: for this many first steps, sequences are cut into pieces of short_len", TEXT, ge=0
    )
    short_len: int = key(
        64, "Sequence length during short_steps; it must divide data.seq_len", is_set("schedule.short_steps"), ge=1
    )


@dataclass
class LossConfig(PostTrainingLoss):
    label_smoothing: float = key(0.0, "Label smoothing, in training but not in validation", NEXT_TOKEN, ge=0, lt=1)
    neftune_alpha: float = key(0.0, "NEFTune: scale of the noise added to the embeddings in training", NEXT_TOKEN, ge=0)
    args: dict[str, Any] = key({}, "Keyword arguments for a custom objective class")


@dataclass
class LogConfig:
    out_dir: str = key("runs", "The folder in which run folders are created")
    interval: int = key(10, "Steps between log lines; if it is not set, a run under 100 steps logs every step", ge=1)
    metrics: list[str] | None = key(None, "Patterns, such as val_*, of metrics to log besides the basics; null is all")
    trackers: list[Literal["wandb", "tensorboard"]] = key([], "Experiment trackers that also receive the metrics")
    project: str = key("flatlm", "The wandb project, as project or team/project", WANDB)
    grad_norms: bool = key(False, "Log each parameter's gradient norm, and report parameters that get no gradient")
    spike_factor: float = key(10.0, "Warn when the gradient norm exceeds this many times its running mean", gt=1)
    sample_interval: int | None = key(None, "Steps between text samples; null is at each validation, 0 is never", ge=0)
    sample_prompt: str | None = key(None, "The prompt of the text samples; null takes one from the data", SAMPLES)
    sample_tokens: int = key(100, "Length of a text sample in tokens", SAMPLES, ge=1)
    plot: bool = key(True, "Draw loss.png after each validation, and when the run ends")
    layers: bool = key(False, "Log and plot the magnitude of each layer's activations, gradient and update")
    peak_tflops: float | None = key(
        None, "One device's peak TFLOP/s, for MFU (logged as `utilisation`); null looks it up by the GPU's name", gt=0
    )


@dataclass
class EvalConfig:
    interval: int = key(250, "Steps between validations; 0 validates only at the end", ge=0)
    interval_epochs: float | None = key(None, "Epochs between validations; replaces `interval`", gt=0)
    max_batches: int | None = key(
        None, "Validate on at most this many global batches from each source; null is all", HELD_OUT, ge=1
    )
    patience: int | None = key(None, "Early stopping: stop after this many validations without improvement", ge=1)
    min_delta: float = key(0.0, "The smallest improvement that resets the patience", is_set("eval.patience"), ge=0)

    tasks: list[str] = key([], "lm-evaluation-harness tasks or task files to score at each validation")
    task_limit: int | None = key(None, "Questions to score from each task; null is all", is_set("eval.tasks"), ge=1)
    task_template: bool = key(True, "Apply a chat model's template to the tasks' questions", is_set("eval.tasks"))


@dataclass
class CheckpointConfig:
    interval: int = key(1000, "Steps between checkpoints; 0 saves only at the end", ge=0)
    interval_epochs: float | None = key(None, "Epochs between checkpoints; replaces `interval`", gt=0)
    keep: int = key(5, "Number of recent checkpoints to keep, besides the best one and the milestones", ge=1)
    milestones: list[int] = key([], "Steps at which a checkpoint is saved and never deleted", ge=1)


@dataclass
class Config(PostTraining):
    objective: (
        Literal["pretrain", "sft", "dpo", "kto", "reward", "grpo", "online_grpo", "online_dpo"]
        | Literal["distill", "online_distill"]
        | Code
    ) = key("pretrain", "The training objective, or a custom subclass of one in loss.py or objectives.py")
    seed: int = key(0, "The seed of the initial weights, the data order, dropout and sampling", ge=0, lt=2**63)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    dial: DialConfig = field(default_factory=DialConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    log: LogConfig = field(default_factory=LogConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    def __post_init__(self) -> None:
        """Add attributes that are not settings and are not saved. config_io.py records where the settings came from."""
        self.name = "run"  # the default run name, taken from the config file's name
        self.file: Path | None = None  # the config file, or None if the default one was used
        self.given: dict[str, Any] = {}  # the settings that were not left to their defaults
        self.asked: set[str] = set()  # the keys that were set by --set or from Python; a resume applies these
        self.inherited: set[str] = set()  # keys meant for another config, such as a parent; no warning if unused
        self.is_demo = False
        self.minutes: float | None = None  # the value of train.minutes, after it has been converted to train.max_steps
        self.kept: dict[str, Path] = {}  # the path of the run's own copy of each of `frozen_models`, by model name
        self.trust_code = False  # whether a checkpoint may name custom code outside experiments/
        self.declared_form: str | None = None  # the objective's `reads`, once its class has been imported

    @property
    def form(self) -> str | None:
        """The form of data that the objective reads: one of the values of FORMS."""
        return FORMS.get(self.objective, self.declared_form) or self.data.form

    @property
    def reads_text(self) -> bool:
        """Whether the examples are plain text, cut to one length. Chats and pairs each have a length of their own."""
        return self.form == "text"

    @property
    def packs_sequences(self) -> bool:
        """Whether a row of a batch holds several sequences, which must not attend to each other."""
        return not self.reads_text or self.data.document_attention

    @property
    def named_code(self) -> list[str]:
        names = [self.objective, self.optim.name, *self.model.named_layers.values(), *self.rollout_code]
        return [name for name in names if ":" in name]


BUDGETS = ("train.max_steps", "train.max_tokens", "train.epochs", "train.tokens_per_parameter", "train.minutes")
# These keys apply to a single launch, so neither a resume nor a branch inherits them from the stored run.
OF_ONE_LAUNCH = {"train.stop_after_step", "train.max_minutes", "train.profile", "log.out_dir"}
# Setting one key of a group unsets the other keys of that group.
ALTERNATIVES = [
    ("data.path", "data.sources"),
    ("data.val_fraction", "data.val_path", "data.val_sources"),
    ("data.test_fraction", "data.test_path"),
    BUDGETS,
    ("schedule.warmup_ratio", "schedule.warmup_steps"),
]


def check_combinations(config: Config) -> None:
    """Raise an error for settings that are valid separately but conflict with each other."""
    model, data = config.model, config.data
    if not (data.path or data.sources):
        raise UserError("the config has no training data. Set data.path or data.sources")
    if not all(source.path for source in (data.sources or []) + (data.val_sources or [])):
        raise UserError("every entry of data.sources and data.val_sources needs a path")
    if not any(operator.attrgetter(*BUDGETS)(config)):
        raise UserError(f"the config has no budget, so the run's length is unknown. Set one of {', '.join(BUDGETS)}")
    if config.optim.betas is not None and len(config.optim.betas) != 2:
        raise UserError("optim.betas takes two numbers, such as [0.9, 0.95]")
    _ = config.train.batch_stages  # Reading the stages checks them.
    for name, value in config.dial.optim.items():
        if name not in (scaled := ["lr", *OWN_RATES, "weight_decay", "matrix_weight_decay"]) or value < 0:
            raise UserError(f"dial.optim has {name}: {value}. It takes numbers of at least 0 for {', '.join(scaled)}")
    if data.stride and data.layout != "windows":
        raise UserError("data.stride needs data.layout=windows. Set that, or remove data.stride")
    config.check_post_training()
    if config.eval.patience and not (data.val_fraction or data.val_path or data.val_sources):
        raise UserError("eval.patience needs a validation set. Set data.val_fraction or data.val_path")
    if not model.init_from:  # With init_from, the shape is checked after it has been read from that model.
        check_shape(model)


def check_shape(model: ModelConfig) -> None:
    if model.transformers:  # The Transformers class checks its own shape.
        return
    if model.window_pattern is not None and (not model.window_pattern or set(model.window_pattern) - set("SL")):
        raise UserError(f"model.window_pattern is {model.window_pattern!r}, but takes the letters S and L, as in SSSL")
    if model.experts and (model.experts_per_token > model.experts or model.d_hidden % model.experts_per_token):
        raise UserError(f"model.experts_per_token must be at most model.experts, and divide d_mlp ({model.d_hidden})")
    if not model.head_dim and model.d_model % model.n_heads:
        raise UserError(
            f"model.d_model ({model.d_model}) must be a multiple of model.n_heads ({model.n_heads})"
            + (", which model.depth has set" if model.depth else "")
        )
    if model.n_heads % model.kv_heads:
        raise UserError(f"model.n_heads ({model.n_heads}) must be a multiple of model.n_kv_heads ({model.kv_heads})")
    if model.positions == "rotary" and model.d_head % 2:
        raise UserError(
            f"RoPE needs an even head width, but it is {model.d_head}. Change model.d_model or model.head_dim"
        )
