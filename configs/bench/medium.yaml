# `triptych bench --suite medium`: real data, at several sizes, for a CPU. docs/sizes.md says where the data comes from.
note: The medium suite's models have 0.1 to 1.5 million parameters. The order may change with size or longer training.
seeds: 5
max_seeds: 8
tune: [0.5, 1, 2]
cost_task: language_model
settings:
  wandb.mode: disabled
  panels.examples: 0

tasks:
  language_model:
    config: medium-language-model.yaml
    sizes: [1, 1.5, 3]
    title: Novels
    description: The model predicts the next subword of English novels, in windows of 128 subwords.
    metrics: [loss]
    margin: 0.01
    without_rotary: none
    settings:
      trainer: {max_steps: 400, val_check_interval: 400}
  translation:
    config: medium-translation.yaml
    sizes: [1, 2]
    title: Multi30k
    description: The model translates one-sentence captions of photographs from English into German.
    metrics: [bleu]
    margin: 2
  images:
    config: medium-images.yaml
    sizes: [1, 2]
    title: CIFAR-10
    description: The model reads a photograph as 64 patches, and must name which of ten kinds of object it shows.
    metrics: [accuracy]
    margin: 0.01
