# The second stage of `triptych convert` for an image classifier. The command sets the model, teacher and rate.
task: images
seed_everything: 0

model:
  frozen_layers: 0  # The embeddings stay as they are.
  probe_first: false  # A few lucky labels must not prefer the start to what the original has taught.
  core:
    dropout: 0.0
    mixer_declines: true
  optimizer:
    weight_decay: 0.0
    schedule: wsd
    warmup: 0.05
    decay: 0.7

data:
  min_validation: 0
  max_held_out: 300
  batch_size: 8

trainer:
  max_steps: 200
  val_check_interval: 100
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

panels:
  examples: 0
