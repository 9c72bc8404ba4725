task: translation
model:
  core: {width: 128, heads: 4, layers: 4, feedforward: 256, norm_placement: post, dropout: 0.1}
  optimizer: {lr: 1.0e-4}
data: {path: bentrevett/multi30k, source_lang: en, target_lang: de, vocabulary_size: 8000, batch_tokens: 2048}
trainer: {max_epochs: 1}
