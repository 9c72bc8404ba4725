# Fashion-MNIST from scratch. docs/results.md has its score and time.
task: images
seed_everything: 0

model:
  core:
    width: 96
    heads: 4
    layers: 1
    feedforward: 192
    positions: learned
    dropout: 0.0
  stem: convolutional
  stem_full_resolution: true
  patch_size: 4
  pooling: mean
  label_smoothing: 0.1
  optimizer:
    name: muon
    lr: 4.0e-3
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: zalando-datasets/fashion_mnist
  max_held_out: 2000
  batch_size: 128
  augmentation:
    flip: true
    crop_padding: 1
    erasing: 0.5

checkpoint:
  monitor: loss  # steadier than accuracy on 2,000 images

trainer:
  max_epochs: 30
  gradient_clip_val: 1.0
