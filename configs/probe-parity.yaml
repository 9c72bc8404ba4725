# Probe: whether the ones so far are odd in number. It trains on 12 bits, and is scored on up to 48.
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
    lr: 2.0e-2
    weight_decay: 0.1
    # The run's length is not known beforehand, so an average of the weights takes the place of a cool-down.
    schedule: inverse_sqrt
    warmup: 50
    average_decay: 0.97

data:
  path: probe:parity
  length: 12
  epoch_batches: 100
  batch_size: 64

checkpoint:
  solved_at: 0.99
  plateau_steps: 400
  plateau_gain: 0.03

trainer:
  max_epochs: 25
