# A translator that trains in seconds, for comparing attention. It has too few of the generated sentences to master them.
task: translation
seed_everything: 0

model:
  core:
    width: 64
    heads: 4
    layers: 2
    feedforward: 128
    positions: rotary
    dropout: 0.0
  search:
    beam_size: 1
  optimizer:
    name: muon
    lr: 3.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: sample:numbers-en-de
  vocabulary_size: 400
  batch_tokens: 512
  # Seeds that train to the end on a few sentences differ far less than seeds that are stopped halfway through many.
  max_train: 700
  validation_fraction: 0.45
  max_held_out: 800

trainer:
  max_steps: 210
  val_check_interval: 70
  check_val_every_n_epoch: null
