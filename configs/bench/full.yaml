# `triptych bench --suite full`: public data and larger models, for a GPU. It has not been trained here, so its learning
# rates are first guesses: heed the report's warnings. To read local copies, copy this file and change each data.path.
note: The full suite's models have up to 30 million parameters. The order may change with size or longer training.
seeds: 5
tune: [0.25, 0.5, 1, 2]
cost_task: language_model
cost_lengths: [512, 1024, 2048, 4096, 8192, 16384]
settings:
  panels.examples: 0

tasks:
  recall:
    config: probe-recall.yaml
    title: Recall
    table: Recall and copying
    metrics: &lengths [accuracy, accuracy_2x, accuracy_4x]
    settings:
      <<: &probe
        model.core: {width: 128, heads: 4, layers: 2, feedforward: 384}
        model.optimizer.lr: 1.0e-2
        data: {batch_size: 256, epoch_batches: 1000, held_out: 1024}
        trainer.max_epochs: 10
      data.length: 128
      data.symbols: 512
  selective_copy:
    config: probe-selective-copy.yaml
    title: Selective copying
    table: Recall and copying
    metrics: *lengths
    settings: {<<: *probe, data.length: 256}
  parity:
    config: probe-parity.yaml
    title: Parity
    table: State tracking
    metrics: *lengths
    must_see_attention: false
    settings: {<<: *probe, data.length: 64}
  permutation:
    config: probe-permutation.yaml
    title: Permutations
    table: State tracking
    metrics: *lengths
    must_see_attention: false
    settings: {<<: *probe, data.length: 32}
  language_model:
    config: language-model.yaml
    title: WikiText-103
    table: Real tasks
    metrics: [loss, loss_2x, loss_4x]
    without_rotary: none
    settings:
      model.core: {width: 512, heads: 8, layers: 6, feedforward: 2048, dropout: 0.0}
      model.test_longer: [2, 4]
      data.path: Salesforce/wikitext
      data.rows_are_lines: true
      data: {subset: wikitext-103-raw-v1, vocabulary_size: 16000, max_length: 512, batch_tokens: 32768}
      trainer: {max_epochs: 1, val_check_interval: 0.1}
  translation:
    config: multi30k.yaml
    title: Multi30k
    table: Real tasks
  documents:
    config: documents.yaml
    title: MultiNLI
    table: Real tasks
    settings:
      model.core: {width: 256, heads: 4, layers: 4, feedforward: 1024}
      data.path: nyu-mll/multi_nli
      # The test labels are not public, so published scores are on validation_matched. The mismatched set validates.
      data.test_split: validation_matched
      data: {text_column: premise, pair_column: hypothesis, label_column: label, batch_size: 256, token_dropout: 0.0}
      data.train_crop: null
      checkpoint.monitor: accuracy
      trainer.max_epochs: 5
  images:
    config: cifar10.yaml
    title: CIFAR-10
    table: Real tasks
    settings:
      model: {stem: patch, stem_whitening: false, patch_size: 4, label_smoothing: 0.1}
      model.core: {width: 192, heads: 3, layers: 6, feedforward: 768}
      model.optimizer: {lr: 4.0e-3, weight_decay: 0.1, decay: 0.7}
      data.batch_size: 256
      data.augmentation: {crop_padding: 3, alternate_flips: false}
      checkpoint.monitor: accuracy
      trainer.max_epochs: 32
