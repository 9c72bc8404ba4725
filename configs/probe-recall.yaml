# Probe: recalling the value of each key (MQAR). It trains on 2 to 16 pairs, and is scored on up to 64.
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
    weight_decay: 0.1
    # The run's length is not known beforehand, so an average of the weights takes the place of a cool-down.
    schedule: inverse_sqrt
    warmup: 50
    average_decay: 0.97

data:
  path: probe:recall
  length: 16
  held_out: 128
  epoch_batches: 100
  batch_size: 32

checkpoint:
  solved_at: 0.99
  plateau_steps: 400
  plateau_gain: 0.03

trainer:
  max_epochs: 25
