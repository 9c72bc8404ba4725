# Probe: whether the ones so far are odd in number. Trained on 16 bits, and scored on up to 64.
task: probes
seed_everything: 0

model:
  core:
    width: 32
    heads: 2
    layers: 1
    feedforward: 96
    positions: none
    short_convolution: 4
    norm: rms
    dropout: 0.0
  optimizer:
    name: adamw
    lr: 1.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.3

data:
  path: probe:parity
  length: 16
  batch_size: 32
  epoch_batches: 75

trainer:
  max_epochs: 4
