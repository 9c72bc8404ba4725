# Fine-tunes SmolLM2-135M on your text: add --data.path FILE or FOLDER.
# For LoRA, add --model.lora.rank 8 --model.optimizer.lr 1e-3.
task: language_model
seed_everything: 0

model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  core:
    dropout: 0.0
  optimizer:
    lr: 1.0e-4
    weight_decay: 0.01
    schedule: cosine
    warmup: 0.05

data:
  max_length: 256
  max_held_out: 200
  batch_tokens: 1024

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
