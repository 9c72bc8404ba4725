# Quick start: a small GPT that learns to write dictionary definitions.
# For your own text, add --data.path FILE or FOLDER.
task: language_model
seed_everything: 0

model:
  core:
    width: 128
    heads: 4
    layers: 2
    feedforward: 384
    positions: rotary
    dropout: 0.1
  optimizer:
    name: muon
    lr: 4.0e-3
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: sample:wordnet-definitions
  vocabulary_size: 2000
  max_length: 128
  batch_tokens: 2048

trainer:
  max_epochs: 6
  gradient_clip_val: 1.0
