# Multi30k, English to German, lower-cased and tokenised as in published results. docs/results.md has its score and time.
task: translation
seed_everything: 0

model:
  core:
    width: 128
    heads: 4
    layers: 4
    feedforward: 256
    positions: rotary
    dropout: 0.25
  search:
    beam_size: 5
    length_penalty: 1.0
  label_smoothing: 0.1
  optimizer:
    name: muon
    lr: 5.0e-3
    weight_decay: 0.1
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  path: github:multi30k-tokenised
  source_lang: en
  target_lang: de
  vocabulary_size: 6000
  batch_tokens: 2048
  bleu_tokenizer: none

trainer:
  max_epochs: 28
  check_val_every_n_epoch: 2
  gradient_clip_val: 1.0
