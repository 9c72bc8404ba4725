# The second stage of `triptych convert` for a language model. The command sets the model, teacher and rate.
task: language_model
seed_everything: 0

model:
  frozen_layers: 0  # The embeddings stay as they are.
  core:
    dropout: 0.0
    mixer_declines: true
  optimizer:
    weight_decay: 0.0
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  max_length: 256
  max_tokens: 2000000
  max_held_out: 60
  max_test: 60
  batch_tokens: 1024

trainer:
  max_steps: 200
  val_check_interval: 100
  check_val_every_n_epoch: null
  limit_val_batches: 1
  gradient_clip_val: 1.0

panels:
  examples: 0
