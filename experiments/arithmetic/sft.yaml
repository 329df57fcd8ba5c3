# The same sums as chats. Kept short, so that the later stages have something left to teach.
extends: pretrain.yaml
objective: sft
train:
  max_steps: 150
optim:
  lr: 2e-3
