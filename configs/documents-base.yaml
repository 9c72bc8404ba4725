# A 4-layer, 512-wide document encoder, for large data sets on GPUs. It has not been trained here.
# Add --data.path FILE.
task: documents
seed_everything: 0

model:
  core:
    width: 512
    heads: 8
    layers: 4
    feedforward: 2048
    positions: rotary
    dropout: 0.1
  pooling: mean
  label_smoothing: 0.1
  optimizer:
    lr: 3.0e-4
    weight_decay: 0.05
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  vocabulary_size: 32000
  lowercase: true
  max_length: 1000
  batch_size: 128
  num_workers: 2

trainer:
  max_epochs: 5
  gradient_clip_val: 1.0
