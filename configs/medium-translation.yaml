# The translation model of `bench --suite medium`, at size 1: Multi30k, English to German, decoded greedily.
task: translation
seed_everything: 0

model:
  core:
    width: 64
    heads: 2
    layers: 2
    feedforward: 160
    positions: rotary
    dropout: 0.0
  search:
    beam_size: 1
  label_smoothing: 0.1
  optimizer:
    name: muon
    lr: 2.0e-2
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.9

data:
  path: github:multi30k-tokenised
  source_lang: en
  target_lang: de
  vocabulary_size: 2000
  batch_tokens: 1024
  bleu_tokenizer: none

checkpoint:
  monitor: loss

trainer:
  max_steps: 400
  val_check_interval: 400
  check_val_every_n_epoch: null
