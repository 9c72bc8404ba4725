# Quick start: sorting WordNet's definitions into eight topics.
# For your own texts, add --data.path FILE.
task: documents
seed_everything: 0

model:
  core:
    width: 128
    heads: 4
    layers: 2
    feedforward: 256
    positions: rotary
    dropout: 0.1
  embedding_offset: 1.0
  pooling: mean
  label_smoothing: 0.1
  optimizer:
    name: muon
    lr: 3.0e-3
    muon_lr: 4.0e-4
    weight_decay: 0.05
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: sample:wordnet-definitions
  vocabulary_size: 16000
  lowercase: true
  max_length: 1000
  batch_size: 32
  # No augmentation, since dropping a "not" or cropping away a verdict changes a label.
  # For topics, --data.token_dropout 0.2 may help. --model.adversarial_noise 0.05 keeps every word.

trainer:
  max_epochs: null  # 6, or more for a small data set
  gradient_clip_val: 1.0
