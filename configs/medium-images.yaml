# The ViT of `bench --suite medium`, at size 1: CIFAR-10 in 64 patches, without a convolutional stem.
task: images
seed_everything: 0

model:
  core:
    width: 64
    heads: 2
    layers: 2
    feedforward: 160
    positions: rotary
    dropout: 0.0
  stem: patch
  patch_size: 4
  pooling: mean
  optimizer:
    name: muon
    lr: 1.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: uoft-cs/cifar10
  image_size: 32
  batch_size: 48
  max_held_out: 2000

checkpoint:
  monitor: loss

trainer:
  max_steps: 400
  val_check_interval: 400
  check_val_every_n_epoch: null
