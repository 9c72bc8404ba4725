# Quick start: a small vision transformer on a sample of Fashion-MNIST.
# For your own images, add --data.path FOLDER.
task: images
seed_everything: 0

model:
  core:
    width: 64
    heads: 4
    layers: 2
    feedforward: 128
    positions: learned
    dropout: 0.0
  stem: convolutional  # patch, for the plain ViT
  patch_size: null  # about 8 by 8 patches, whatever the image size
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
  path: sample:fashion-mnist
  batch_size: 64
  # No augmentation, since any of it can change a label: a mirrored arrow, or a mark that is cropped away.
  # For photos, --data.augmentation.flip true and --data.augmentation.crop_padding 2 often help.

trainer:
  max_epochs: null  # 8, or more for a small data set
  gradient_clip_val: 1.0
