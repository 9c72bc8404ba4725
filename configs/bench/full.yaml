# `triptych bench --suite full`: public data, and the medium suite's models at larger sizes, for a GPU. It has not been
# trained, so its rates are first guesses. To read local copies, copy this file and change each data.path.
note: The full suite's models have up to 100 million parameters. The order may change with size or longer training.
seeds: 6
max_seeds: 24
tune: [0.5, 1, 2]
cost_task: language_model
cost_lengths: [512, 1024, 2048, 4096, 8192, 16384]
settings:
  panels.examples: 0

tasks:
  recall: &recall
    config: probe-recall.yaml
    title: Recall
    description: The model reads up to 128 pairs of a key and a value, and must then give each key's value; 4x has 512 pairs.
    table: Recall and copying
    metrics: &lengths [accuracy, accuracy_4x]
    margin: 0.02
    state_at: 390
    settings: &pairs
      <<: &probe
        model.core: {width: 128, heads: 4, layers: 2, feedforward: 384}
        model.optimizer: {lr: 1.0e-2, warmup: 500, average_decay: 0.99}
        data: {batch_size: 256, epoch_batches: 500, held_out: 1024}
        checkpoint.plateau_steps: 4000
        trainer.max_epochs: 60
      data.length: 128
      data.symbols: 512
  recall_narrow:
    <<: *recall
    title: Recall, narrow heads
    description: The model gives the value of each of 128 keys that it has read, with heads of width 16 in place of 32.
    metrics: [accuracy]
    verdicts: false
    settings: {<<: *pairs, model.core.attention_width: 64}
  recall_wide:
    <<: *recall
    title: Recall, wide heads
    description: The model gives the value of each of 128 keys that it has read, with heads of width 64 in place of 32.
    metrics: [accuracy]
    verdicts: false
    settings: {<<: *pairs, model.core.attention_width: 256}
  selective_copy:
    config: probe-selective-copy.yaml
    title: Selective copying
    description: The model reads 256 tokens, of which 8 are symbols and the rest blanks, and must repeat the symbols in order.
    table: Recall and copying
    metrics: [accuracy]
    margin: 0.02
    settings: {<<: *probe, data.length: 256}
  parity:
    config: probe-parity.yaml
    title: Parity
    description: After each of 64 bits, the model must say whether the ones so far are odd in number; 4x has 256 bits.
    table: State tracking
    metrics: *lengths
    margin: 0.02
    must_see_attention: false
    settings: {<<: *probe, data.length: 64}
  permutation:
    config: probe-permutation.yaml
    title: Permutations
    description: After each of 64 swaps among three letters, the model must give their order; 4x has 256 swaps.
    table: State tracking
    metrics: *lengths
    margin: 0.02
    must_see_attention: false
    settings: {<<: *probe, data.length: 64}
  language_model:
    config: medium-language-model.yaml
    sizes: [4, 8, 16]
    title: WikiText-103
    description: The model predicts the next subword of Wikipedia articles, in windows of 512 subwords; 4x has windows of 2,048.
    table: Real tasks
    metrics: [loss, loss_4x]
    margin: 0.01
    without_rotary: none
    settings:
      model.test_longer: [2, 4]
      model.optimizer.lr: 2.0e-2
      data.path: Salesforce/wikitext
      data.rows_are_lines: true
      data: {subset: wikitext-103-raw-v1, vocabulary_size: 16000, max_length: 512, batch_tokens: 32768}
      # Size 8 reads the text about once.
      trainer: {max_steps: 450, val_check_interval: 45, limit_val_batches: 1.0, limit_test_batches: 1.0}
  translation:
    config: multi30k.yaml
    sizes: [2, 4]
    title: Multi30k
    description: The model translates one-sentence captions of photographs from English into German.
    table: Real tasks
    margin: 2
    settings:
      model.core: {width: 64, heads: 2, layers: 2, feedforward: 160}
      model.optimizer.lr: 1.0e-2
      trainer.max_epochs: 14
  documents:
    config: documents.yaml
    title: MultiNLI
    description: The model reads two sentences, and must say whether the first entails the second, contradicts it or neither.
    table: Real tasks
    margin: 0.01
    settings:
      model.core: {width: 256, heads: 4, layers: 4, feedforward: 1024, short_convolution: 4}
      data.path: nyu-mll/multi_nli
      # The test labels are not public, so published scores are on validation_matched. The mismatched set validates.
      data.test_split: validation_matched
      data: {text_column: premise, pair_column: hypothesis, label_column: label, batch_size: 256, token_dropout: 0.0}
      data.train_crop: null
      checkpoint.monitor: accuracy
      trainer.max_epochs: 5
  images:
    config: cifar10.yaml
    sizes: [2, 4, 8]
    title: CIFAR-10
    description: The model reads a photograph as 64 patches, and must name which of ten kinds of object it shows.
    table: Real tasks
    margin: 0.01
    settings:
      model: {stem: patch, stem_whitening: false, patch_size: 4, label_smoothing: 0.1}
      model.core: {width: 64, heads: 2, layers: 2, feedforward: 160}
      model.optimizer: {lr: 1.2e-2, weight_decay: 0.1, decay: 0.7}
      data.batch_size: 256
      data.augmentation: {crop_padding: 3, alternate_flips: false}
      checkpoint.monitor: accuracy
      trainer.max_epochs: 10
