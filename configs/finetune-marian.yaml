# Fine-tunes an OPUS-MT translator: add --data.path FOLDER --data.source_lang en --data.target_lang de.
# For other languages, name their model, as in --model.pretrained Helsinki-NLP/opus-mt-fr-en.
task: translation
seed_everything: 0

model:
  pretrained: Helsinki-NLP/opus-mt-en-de
  core:
    dropout: 0.1
  label_smoothing: 0.1
  optimizer:
    lr: 3.0e-5
    weight_decay: 0.0
    schedule: cosine
    warmup: 0.05

data:
  max_length: 256
  max_held_out: 1000
  batch_tokens: 1024

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
