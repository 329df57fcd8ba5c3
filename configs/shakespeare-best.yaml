# The lowest loss on Tiny Shakespeare within the budget of nanoGPT's CPU recipe: 0.85M parameters, 1,536,000 tokens.
extends: shakespeare.yaml
model:
  n_layers: 4
  d_model: 128
  n_heads: 4
  d_mlp: 368
  rope_theta: 200
  init_std: 0.06
train:
  max_steps: 1000
  batch_size: 24
optim:
  lr: 0.007
  momentum: 0.9
  ns_steps: 5
  weight_decay: 0.1
