# Probe: repeating 8 symbols that lie scattered among blanks. It trains on 16 tokens, and is scored on up to 64.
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
    lr: 4.0e-2
    weight_decay: 0.01
    # The run's length is not known beforehand, so an average of the weights takes the place of a falling rate.
    schedule: constant
    warmup: 20
    average_decay: 0.97

data:
  path: probe:selective-copy
  length: 16
  epoch_batches: 100
  batch_size: 32

checkpoint:
  solved_at: 0.99
  plateau_steps: 400

trainer:
  max_epochs: 30
