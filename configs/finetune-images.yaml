# Fine-tunes ViT-B/16 on your images: add --data.path FOLDER.
# On a CPU, --data.image_size 128 has a third of the tokens, at some cost in accuracy.
task: images
seed_everything: 0

model:
  pretrained: google/vit-base-patch16-224
  frozen_layers: 6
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
  batch_size: 16
  augmentation:
    flip: true

trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
