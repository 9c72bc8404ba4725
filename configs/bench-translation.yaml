# x
task: translation
seed_everything: 0

model:
  core:
    width: 32
    heads: 4
    layers: 2
    feedforward: 96
    positions: rotary
    dropout: 0.0
  search:
    beam_size: 1
  optimizer:
    name: muon
    lr: 1.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: sample:numbers-en-de
  vocabulary_size: 400
  batch_tokens: 768
  max_held_out: 300

trainer:
  max_steps: 240
  val_check_interval: 80
  check_val_every_n_epoch: null
