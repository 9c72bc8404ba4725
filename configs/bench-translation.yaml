# A translator that trains in seconds, for comparing attention. It stops well before it has mastered its generated data.
task: translation
seed_everything: 0

model:
  core:
    width: 32
    heads: 2
    layers: 2
    feedforward: 96
    positions: rotary
    dropout: 0.0
  search:
    beam_size: 1
  optimizer:
    name: muon
    lr: 3.0e-2
    weight_decay: 0.01
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: sample:numbers-en-de
  vocabulary_size: 400
  batch_tokens: 768
  max_held_out: 250

trainer:
  max_steps: 180
  val_check_interval: 45
  check_val_every_n_epoch: null
