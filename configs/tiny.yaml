# What `python train.py` runs: about a minute on two cores, with no download.
# The model is the default one in config.py (3 layers of width 128, reading bytes), so any key can be overridden.
data:
  path: builtin:python
train:
  max_steps: 450
  batch_size: 16
optim:
  name: muon
  lr: 0.01
  momentum: 0.85  # a short run does better with a short memory
schedule:
  name: wsd
  stable_ratio: 0.3
eval:
  interval: 150
  max_batches: 20
