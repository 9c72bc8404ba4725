# Probe: recalling the value of each key (MQAR). Trained on 4 to 32 pairs, and scored on up to 128.
task: probes
seed_everything: 0

model:
  core:
    width: 32
    heads: 4
    layers: 2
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
  path: probe:recall
  length: 32
  held_out: 64
  batch_size: 32
  epoch_batches: 125

trainer:
  max_epochs: 4
