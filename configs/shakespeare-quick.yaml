# Tiny Shakespeare by characters, within the budget of nanoGPT's CPU run. docs/results.md has its score and time.
task: language_model
seed_everything: 0

model:
  core:
    width: 128
    heads: 4
    layers: 4
    feedforward: 272
    activation: swiglu
    positions: rotary
    qk_norm: true
    gated_output: true
    short_convolution: 4
    dropout: 0.0
  optimizer:
    name: muon
    lr: 9.0e-3
    weight_decay: 0.2
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: github:tiny-shakespeare
  tokens: characters
  validation_fraction: 0.02
  max_length: 128
  batch_tokens: 1536
  shift_windows: true

trainer:
  max_epochs: -1
  max_steps: 1000  # 1,536,000 characters
  val_check_interval: 125
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
