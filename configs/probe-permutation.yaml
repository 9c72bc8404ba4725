# Probe: the order of three letters after each swap of two. It trains on 8 swaps, and is scored on up to 32.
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
    weight_decay: 0.01
    # The run's length is not known beforehand, so an average of the weights takes the place of a falling rate.
    schedule: constant
    warmup: 20
    average_decay: 0.97

data:
  path: probe:permutation
  length: 8
  swaps: true
  epoch_batches: 100
  batch_size: 64

checkpoint:
  solved_at: 0.99
  plateau_steps: 400

trainer:
  max_epochs: 30
