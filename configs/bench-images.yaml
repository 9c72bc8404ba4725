# A plain ViT that trains in seconds, for comparing attention. Its 25 patches learn their places through attention alone.
task: images
seed_everything: 0

model:
  core:
    width: 32
    heads: 2
    layers: 2
    feedforward: 96
    positions: rotary
    dropout: 0.0
  stem: patch
  patch_size: 4
  pooling: mean
  optimizer:
    name: muon
    lr: 2.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: sample:fashion-mnist
  image_size: 20
  batch_size: 48
  max_held_out: 800

trainer:
  max_steps: 360
  val_check_interval: 90
  check_val_every_n_epoch: null
