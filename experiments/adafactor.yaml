# An optimizer from a library needs no code at all: python train.py --config experiments/adafactor.yaml
extends: tiny.yaml
optim:
  name: torch.optim:Adafactor
  lr: 0.03  # relative to each parameter's size
  args: {beta2_decay: -0.8}
