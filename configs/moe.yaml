# 25m-modern.yaml with 8 gated experts in each block, of which a token uses 2. It exports as Qwen3-MoE.
# Nobody has run this recipe to its end.
extends: 25m-modern.yaml
model:
  parameters: null
  activation: swiglu
  d_mlp: 896  # about the FLOPs of the dense recipe's ungated 1,280
  experts: 8
  experts_per_token: 2

demo:
  data: {path: "builtin:python", val_fraction: 0.02}
  train: {max_steps: 60, batch_size: 2}
  schedule: {warmup_ratio: 0.1}
  log: {interval: 1}
  eval: {interval: 30, max_batches: 4}
