# A language model that trains in seconds, for comparing attention: WordNet's definitions, in short subwords.
task: language_model
seed_everything: 0

model:
  core:
    width: 64
    heads: 4
    layers: 2
    feedforward: 160
    positions: rotary
    dropout: 0.0
  test_longer: [2, 4]
  optimizer:
    name: muon
    lr: 3.5e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: sample:wordnet-definitions
  vocabulary_size: 512
  max_length: 32
  batch_tokens: 768
  validation_fraction: 0.03
  test_fraction: 0.12

trainer:
  max_steps: 300
  val_check_interval: 75
  check_val_every_n_epoch: null
