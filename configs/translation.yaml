# Quick start: English to German, on generated sentences with numbers, dates and times.
# For your own corpus, add --data.path FOLDER --data.source_lang en --data.target_lang de.
task: translation
seed_everything: 0

model:
  core:
    width: 128
    heads: 4
    layers: 2
    feedforward: 256
    positions: rotary
    dropout: 0.1
  search:
    beam_size: 5
    length_penalty: 1.0
  label_smoothing: 0.1
  optimizer:
    name: muon
    lr: 4.0e-3
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: sample:numbers-en-de
  vocabulary_size: 6000
  max_length: 256
  batch_tokens: 1024

trainer:
  max_epochs: null  # 6, or more for a small data set
  gradient_clip_val: 1.0
