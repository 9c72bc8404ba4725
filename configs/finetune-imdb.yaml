# MiniLM on part of IMDB's training set, tested on the whole test set. See docs/fine-tuning.md.
task: documents
seed_everything: 0

model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  frozen_layers: 0  # The embeddings stay as they are.
  probe_first: false
  core:
    dropout: 0.0
  label_smoothing: 0.0
  optimizer:
    lr: 1.0e-3
    pretrained_lr: 1.5e-4
    layer_decay: 0.9
    weight_decay: 0.01
    schedule: wsd
    warmup: 0.08
    decay: 0.9

data:
  path: stanfordnlp/imdb
  max_train: 11000
  max_held_out: 600
  max_length: 384
  long_documents: ends  # A review often gives its verdict last.
  batch_size: 16

trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
