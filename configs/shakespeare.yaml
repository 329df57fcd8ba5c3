# Tiny Shakespeare by characters to validation loss 1.88, in the least time.
model:
  n_layers: 2
  d_model: 96
  n_heads: 3
  zero_init: true
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  seq_len: 64
  val_fraction: 0.1
train:
  max_steps: 200
  batch_size: 24
optim:
  name: muon
  lr: 0.01
  weight_decay: 0
schedule:
  name: wsd
  warmup_steps: 0
  stable_ratio: 0.3
log:
  sample_tokens: 60
eval:
  interval: 0
