# A linear probe on DINOv2, whose features are computed once: add --data.path FOLDER.
# With thousands of images, --model.frozen_layers 6 also trains the upper half.
task: images
seed_everything: 0

model:
  pretrained: facebook/dinov2-small
  frozen_layers: all
  core:
    dropout: 0.0
  label_smoothing: 0.0
  optimizer:
    lr: 2.0e-5
    weight_decay: 0.01
    schedule: cosine
    warmup: 0.1

data:
  min_validation: 200
  batch_size: 16

trainer:
  max_epochs: null  # About 100 steps, in 3 to 6 epochs.
  gradient_clip_val: 1.0
