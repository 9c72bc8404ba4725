# The tasks of `triptych bench`, sized for two CPU cores. A suite of your own has the same form.
note: These are small models, of 10,000 to 110,000 parameters, that train for seconds. The order may change with size or longer training.
seeds: 5
tune: [0.25, 0.5, 1, 2]
cost_task: language_model
settings:
  trainer.precision: 32-true
  wandb.mode: disabled
  panels.examples: 0

tasks:
  recall:
    config: probe-recall.yaml
    title: Recall
    table: Recall and copying
    metrics: &lengths [accuracy, accuracy_2x, accuracy_4x]
  selective_copy:
    config: probe-selective-copy.yaml
    title: Selective copying
    table: Recall and copying
    metrics: *lengths
  parity:
    config: probe-parity.yaml
    title: Parity
    table: State tracking
    metrics: *lengths
    must_see_attention: false
  permutation:
    config: probe-permutation.yaml
    title: Permutations
    table: State tracking
    metrics: *lengths
    must_see_attention: false
  language_model:
    config: bench-language-model.yaml
    title: Language model
    table: Real tasks
    metrics: [loss, loss_2x, loss_4x]
    without_rotary: none
  translation:
    config: bench-translation.yaml
    title: Translation (generated)
    table: Real tasks
  documents:
    config: bench-documents.yaml
    title: Documents (ListOps)
    table: Real tasks
    settings: &accuracy {checkpoint.monitor: accuracy}
  images:
    config: bench-images.yaml
    title: Images
    table: Real tasks
    settings: *accuracy
