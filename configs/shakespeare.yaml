# Tiny Shakespeare by characters. docs/results.md has its score and time.
task: language_model
seed_everything: 0

model:
  core:
    width: 192
    heads: 4
    layers: 4
    feedforward: 416
    activation: swiglu
    positions: rotary
    qk_norm: true
    gated_output: true
    short_convolution: 4
    dropout: 0.15
  optimizer:
    name: muon
    lr: 6.0e-3
    weight_decay: 0.6
    schedule: wsd
    warmup: 0.03
    decay: 0.7

data:
  path: github:tiny-shakespeare
  tokens: characters
  validation_fraction: 0.02
  max_length: 256
  batch_tokens: 4096
  shift_windows: true

trainer:
  max_epochs: -1
  max_steps: 3000
  val_check_interval: 250
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
