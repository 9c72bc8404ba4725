# Transformer-base (Vaswani et al., 2017) for WMT14 English to German, on GPUs. It has not been trained here.
task: translation
seed_everything: 0

model:
  core:
    width: 512
    heads: 8
    layers: 6
    feedforward: 2048
    positions: sinusoidal
    norm_placement: post
    activation: relu
    dropout: 0.1
  search:
    beam_size: 4
  label_smoothing: 0.1
  optimizer:
    lr: 7.0e-4
    weight_decay: 0.0
    schedule: inverse_sqrt
    warmup: 4000
    average_decay: 0.9995

data:
  path: wmt/wmt14
  subset: de-en
  source_lang: en
  target_lang: de
  vocabulary_size: 37000
  max_length: 256
  batch_tokens: 25000
  skip_bad: true
  num_workers: 2

trainer:
  max_epochs: -1
  max_steps: 100000
  gradient_clip_val: 1.0
