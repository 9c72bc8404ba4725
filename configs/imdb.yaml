# IMDB's film reviews, from scratch. docs/results.md has its score and time.
task: documents
seed_everything: 0

model:
  core:
    width: 32
    heads: 2
    layers: 1
    feedforward: 64
    positions: alibi
    window: 4
    dropout: 0.0
  bigram_buckets: 262144
  embedding_offset: 1.0
  label_smoothing: 0.0
  optimizer:
    name: muon
    lr: 3.0e-3
    muon_lr: 2.0e-3
    weight_decay: 0.0
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: stanfordnlp/imdb
  max_held_out: 1000
  vocabulary_size: 30000
  lowercase: true
  max_length: 1000
  batch_size: 32

trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
