objective: pretrain
seed: 0
model:
  init_from: null
  n_layers: 2
  d_model: 16
  n_heads: 2
  n_kv_heads: null
  head_dim: null
  d_mlp: 32
  vocab_size: 257
  max_positions: 32
  positions: rotary
  rope_theta: 10000.0
  rope_scaling: null
  norm: rmsnorm
  norm_eps: 1.0e-05
  activation: relu2
  attention: standard
  qk_norm: true
  bias: false
  qkv_bias: false
  tie_embeddings: false
  scale_embeddings: false
  init_std: 0.02
  zero_init: false
  dropout: 0.0
  attention_dropout: 0.0
  activation_checkpointing: false
  parameters: null
data:
  path: null
  sources:
  - path: data/*.parquet
    name: web
    subset: null
    revision: null
    split: null
    text_field: null
    columns: null
    header: null
    join: null
    dtype: null
    weight: 3.0
    streaming: true
  - path: data/text.jsonl
    name: null
    subset: null
    revision: null
    split: null
    text_field: null
    columns: null
    header: null
    join: null
    dtype: null
    weight: 1.0
    streaming: false
  val_fraction: 0.2
  val_path: null
  val_sources: null
  text_field: text
  columns: {}
  tokenizer: byte
  bpe_vocab_size: 4096
  chat_template: null
  template_args: {}
  seq_len: 32
  layout: packed
  stride: null
  document_attention: false
  start_epoch: 0
  start_sample: 0
  block_rows: 8
  retry_minutes: 30.0
  cache_dir: null
train:
  max_steps: 10
  max_tokens: null
  epochs: null
  max_minutes: null
  batch_size: 4
  micro_batch_size: auto
  device: cpu
  precision: fp32
  compile: auto
  compile_mode: default
  fast_paths: true
  deterministic: false
  threads: null
  timeout_minutes: 120.0
  max_skipped_steps: 5
  overfit: false
  profile: false
optim:
  name: muon
  lr: 0.01
  betas: null
  eps: 1.0e-08
  weight_decay: 0.1
  grad_clip: 1.0
  matrix_lr: null
  matrix_weight_decay: null
  momentum: 0.95
  nesterov: true
  lookahead: null
  ns_steps: 5
  muon_scale: match_rms_adamw
  nora_eps: 1.0e-10
  ema_decay: 0.0
schedule:
  name: wsd
  warmup_ratio: 0.05
  warmup_steps: null
  floor: 0.0
  cycle_length: 1000
  t_mult: 2.0
  stable_ratio: 0.3
  stable_steps: null
  decay_steps: null
  decay_shape: linear
loss:
  label_smoothing: 0.0
  neftune_alpha: 0.0
  dpo_beta: 0.1
  kl_weight: 0.01
  clip: 0.2
rollout:
  rewards:
  - function: numeric_answer
    name: null
    weight: 1.0
    args: {}
  group_size: 4
  max_tokens: 64
  temperature: 0.7
  top_k: 0
  top_p: 0.9
  interval: 1
  chunk_size: auto
  skip_cut_off: false
lora:
  rank: 0
  alpha: 16.0
  targets: null
log:
  out_dir: .
  interval: 1
  metrics: null
  trackers: []
  project: flatlm
  grad_norms: false
  spike_factor: 10.0
  sample_interval: null
  sample_prompt: null
  sample_tokens: 4
  plot: false
eval:
  interval: 4
  interval_epochs: null
  max_batches: 2
  patience: null
  min_delta: 0.0
checkpoint:
  interval: 1000
  interval_epochs: null
  keep: 5
  milestones: []
