# `triptych bench --suite medium`: real data, at several sizes, for a CPU. docs/sizes.md says where the data comes from.
note: The medium suite's models have 0.1 to 3 million parameters. The order may change with size or longer training.
seeds: 5
max_seeds: 8
tune: [0.5, 1, 2]
cost_task: language_model
settings:
  trainer.precision: 32-true
  wandb.mode: disabled
  panels.examples: 0

tasks:
  language_model:
    config: medium-language-model.yaml
    sizes: [1, 2, 4]
    title: Novels
    description: The model predicts the next subword of English novels, in windows of 128 subwords.
    metrics: [loss]
    margin: 0.01
    without_rotary: none
  translation:
    config: multi30k.yaml
    sizes: [1, 2]
    title: Multi30k
    description: The model translates one-sentence captions of photographs from English into German.
    margin: 2
    settings:
      model.core: {width: 64, heads: 2, layers: 2, feedforward: 160, dropout: 0.0}
      model.search.beam_size: 1
      model.optimizer: {lr: 2.0e-2, decay: 0.9}
      data: {vocabulary_size: 2000, batch_tokens: 1024}
      checkpoint.monitor: loss
      trainer: &steps {max_epochs: -1, max_steps: 500, val_check_interval: 250, check_val_every_n_epoch: null}
  images:
    config: bench-images.yaml
    sizes: [1, 2]
    title: CIFAR-10
    description: The model reads a photograph as 64 patches, and must name which of ten kinds of object it shows.
    metrics: [accuracy]
    margin: 0.01
    settings:
      model.core: {width: 64, feedforward: 160}
      data: {path: uoft-cs/cifar10, image_size: 32, batch_size: 64, max_held_out: 2000}
      checkpoint.monitor: loss
      trainer: *steps
