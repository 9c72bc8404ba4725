# x
task: images
seed_everything: 0

model:
  core:
    width: 32
    heads: 4
    layers: 2
    feedforward: 96
    positions: learned
    dropout: 0.0
  stem: patch
  patch_size: 7
  pooling: mean
  optimizer:
    name: muon
    lr: 1.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: sample:fashion-mnist
  batch_size: 64

trainer:
  max_steps: 450
  val_check_interval: 150
  check_val_every_n_epoch: null
