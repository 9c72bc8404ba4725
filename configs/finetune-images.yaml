# Fine-tunes ViT-B/16 on your images, from a linear probe on: add --data.path FOLDER.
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
    lr: 1.0e-4
    pretrained_lr: 5.0e-5
    layer_decay: 0.85
    weight_decay: 0.05
    schedule: cosine
    warmup: 0.1

data:
  min_validation: 200
  batch_size: 16

trainer:
  max_epochs: null  # About 100 steps, in 3 to 6 epochs.
  gradient_clip_val: 1.0
