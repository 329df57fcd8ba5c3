# The lowest loss on Tiny Shakespeare within the budget of nanoGPT's CPU recipe: 0.85M parameters, 1,536,000 tokens.
extends: shakespeare.yaml
model:
  n_layers: 4
  d_model: 128
  n_heads: 4
train:
  max_steps: 1000
  batch_size: 24
