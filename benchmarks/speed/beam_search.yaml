# Trained until its translations end where real ones do.
task: translation
model:
  core: {width: 128, heads: 4, layers: 4, feedforward: 256, norm_placement: post, dropout: 0.1}
  optimizer: {name: muon, lr: 4.0e-3, schedule: wsd, warmup: 0.1, decay: 0.6}
data: {path: bentrevett/multi30k, source_lang: en, target_lang: de, vocabulary_size: 8000, batch_tokens: 2048}
trainer: {max_epochs: 3}
wandb: {mode: disabled}
