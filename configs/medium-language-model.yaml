# The language model of `bench --suite medium`, at size 1. It reads running text: give yours as --data.path.
task: language_model
seed_everything: 0

model:
  core:
    width: 64
    heads: 2
    layers: 2
    feedforward: 160
    positions: rotary
    short_convolution: 4
    dropout: 0.0
  optimizer:
    name: muon
    lr: 3.5e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: datasets/novels
  vocabulary_size: 1024
  max_length: 128
  batch_tokens: 1536

trainer:
  max_steps: 300
  val_check_interval: 150
  check_val_every_n_epoch: null
  limit_val_batches: 8
  limit_test_batches: 24
