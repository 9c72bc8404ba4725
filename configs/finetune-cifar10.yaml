# ViT-B/16 on 1,000 of CIFAR-10's training images, tested on 1,000 of its test images. See docs/fine-tuning.md.
task: images
seed_everything: 0

model:
  pretrained: google/vit-base-patch16-224
  frozen_layers: 6
  probe_first: false
  core:
    dropout: 0.0
  label_smoothing: 0.1
  optimizer:
    lr: 2.0e-3
    pretrained_lr: 1.5e-4
    layer_decay: 0.85
    weight_decay: 0.05
    schedule: cosine
    warmup: 0.1

data:
  path: uoft-cs/cifar10
  max_train: 1000
  max_test: 1000
  batch_size: 16
  augmentation:
    flip: true

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
