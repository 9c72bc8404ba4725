# Tiny Shakespeare by characters, within the budget of nanoGPT's CPU run. It has not been trained yet.
task: language_model
seed_everything: 0

model:
  core:
    width: 128
    heads: 4
    layers: 4
    feedforward: 448
    positions: rotary
    dropout: 0.0
  optimizer:
    name: muon
    lr: 4.0e-3
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: github:tiny-shakespeare
  tokens: characters
  validation_fraction: 0.02
  max_length: 64
  batch_tokens: 768
  shift_windows: true

trainer:
  max_epochs: -1
  max_steps: 2000  # 1,536,000 characters
  gradient_clip_val: 1.0
