# The tasks of `triptych bench`, sized for two CPU cores. A suite of your own has the same form.
note: These are small models, of 10,000 to 200,000 parameters, that train for seconds. The order may change with size or longer training.
seeds: 6
max_seeds: 24
tune: [0.5, 1, 2]
cost_task: language_model
settings:
  trainer.precision: 32-true
  wandb.mode: disabled
  panels.examples: 0

tasks:
  recall: &recall
    config: probe-recall.yaml
    title: Recall
    description: The model reads up to 16 pairs of a key and a value, and must then give each key's value; 4x has 64 pairs.
    table: Recall and copying
    metrics: &lengths [accuracy, accuracy_4x]
    margin: 0.02
    state_at: 54
    settings: &probe
      # The first two batches hold examples of the trained length, and only those decide when a run ends.
      trainer.limit_val_batches: 2
  recall_narrow:
    <<: *recall
    title: Recall, narrow heads
    description: The model gives the value of each of 16 keys that it has read, with heads of width 8 in place of 16.
    metrics: [accuracy]
    verdicts: false
    settings: {<<: *probe, model.core.attention_width: 16, trainer.max_epochs: 15}
  recall_wide:
    <<: *recall
    title: Recall, wide heads
    description: The model gives the value of each of 16 keys that it has read, with heads of width 32 in place of 16.
    metrics: [accuracy]
    verdicts: false
    # Matching takes a mixer's extra weights out of the feed-forward layer, and wide heads have more of them.
    settings: {<<: *probe, model.core.attention_width: 64, model.core.feedforward: 160}
  selective_copy:
    config: probe-selective-copy.yaml
    title: Selective copying
    description: The model reads 12 tokens, of which 8 are symbols and the rest blanks, and must repeat the symbols in order.
    table: Recall and copying
    metrics: [accuracy]
    margin: 0.02
    settings: {<<: *probe, data.held_out: 512}
  parity:
    config: probe-parity.yaml
    title: Parity
    description: After each of 12 bits, the model must say whether the ones so far are odd in number; 4x has 48 bits.
    table: State tracking
    metrics: *lengths
    margin: 0.02
    must_see_attention: false
    settings: {trainer.limit_val_batches: 4, data.held_out: 1024}
  permutation:
    config: probe-permutation.yaml
    title: Permutations
    description: After each of 32 swaps among three letters, the model must give their order; 4x has 128 swaps.
    table: State tracking
    metrics: *lengths
    margin: 0.02
    must_see_attention: false
    settings: {<<: *probe, data.held_out: 512}
  language_model:
    config: bench-language-model.yaml
    title: Language model
    description: The model predicts the next subword of dictionary definitions, in windows of 32 subwords; 4x has windows of 128.
    table: Real tasks
    metrics: [loss, loss_4x]
    margin: 0.01
    without_rotary: none
  translation:
    config: bench-translation.yaml
    title: Translation (generated)
    description: The model translates generated English sentences of about ten words into German, after training on some 400 of them.
    table: Real tasks
    margin: 2
  documents:
    config: bench-documents.yaml
    title: Documents (ListOps)
    description: The model reads a nested expression of 8 to 24 words, such as MAX 2 LAST 6 4 END END, and must give its value.
    table: Real tasks
    metrics: [accuracy]
    margin: 0.01
    # On a small split, the loss chooses a rate and a checkpoint with less noise than accuracy does.
    settings: &by_loss {checkpoint.monitor: loss}
  images:
    config: bench-images.yaml
    title: Images
    description: The model reads a picture of clothing from Fashion-MNIST as 25 patches, and must name which of ten kinds it shows.
    table: Real tasks
    metrics: [accuracy]
    margin: 0.01
    settings: *by_loss
