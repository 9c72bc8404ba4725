# CIFAR-10 from scratch. docs/results.md has its score and time.
task: images
seed_everything: 0

model:
  core:
    width: 256
    heads: 4
    layers: 2
    feedforward: 512
    positions: learned
    dropout: 0.0
  stem: convolutional
  stem_whitening: true
  patch_size: 8
  pooling: mean
  label_smoothing: 0.2
  optimizer:
    name: muon
    lr: 5.0e-3
    weight_decay: 0.2
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: uoft-cs/cifar10
  max_held_out: 2000
  batch_size: 128
  augmentation:
    flip: true
    alternate_flips: true
    crop_padding: 2
    erasing: 0.25

trainer:
  max_epochs: 25
  gradient_clip_val: 1.0
