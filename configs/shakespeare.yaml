# Tiny Shakespeare by characters, for a GPU. It has not been trained yet.
task: language_model
seed_everything: 0

model:
  core:
    width: 256
    heads: 4
    layers: 6
    positions: rotary
    dropout: 0.2
    attention_dropout: 0.2
  optimizer:
    name: muon
    lr: 3.0e-3
    weight_decay: 0.5
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: github:tiny-shakespeare
  tokens: characters
  validation_fraction: 0.02
  max_length: 256
  batch_tokens: 16384
  shift_windows: true

trainer:
  max_epochs: 40
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
