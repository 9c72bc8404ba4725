# IMDB's film reviews, from scratch. docs/results.md has its score and time.
task: documents
seed_everything: 0

model:
  core:
    width: 64
    heads: 2
    layers: 1
    feedforward: 128
    positions: rotary
    dropout: 0.0
  bigram_buckets: 262144
  adversarial_noise: 0.04
  label_smoothing: 0.0
  optimizer:
    name: muon
    lr: 3.0e-3
    muon_lr: 4.0e-4
    weight_decay: 0.0
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: stanfordnlp/imdb
  max_held_out: 2000
  vocabulary_size: 30000
  lowercase: true
  max_length: 1000
  train_crop: 512
  batch_size: 64

trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
