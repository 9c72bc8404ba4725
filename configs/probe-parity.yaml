# Probe: whether the ones so far are odd in number. It trains on 16 bits, and is scored on up to 64.
task: probes
seed_everything: 0

model:
  core:
    width: 32
    heads: 2
    layers: 2
    feedforward: 96
    positions: none
    short_convolution: 4
    norm: rms
    dropout: 0.0
  optimizer:
    name: muon
    lr: 3.0e-2
    weight_decay: 0.01
    schedule: wsd
    warmup: 0.05
    decay: 0.5

data:
  path: probe:parity
  length: 16
  epoch_batches: 60
  batch_size: 32

trainer:
  max_epochs: 4
