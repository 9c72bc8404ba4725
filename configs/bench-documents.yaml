# A classifier that trains in seconds, for comparing attention. Its documents are generated, so that word order matters.
task: documents
seed_everything: 0

model:
  core:
    width: 32
    heads: 2
    layers: 2
    feedforward: 96
    positions: rotary
    short_convolution: 4
    dropout: 0.0
  pooling: mean
  optimizer:
    name: muon
    lr: 1.5e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: sample:listops
  vocabulary_size: 300
  batch_size: 48
  validation_fraction: 0.06
  test_fraction: 0.2

trainer:
  max_steps: 400
  val_check_interval: 100
  check_val_every_n_epoch: null
