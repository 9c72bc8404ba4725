# Fine-tunes a MiniLM for 50 languages as a document classifier. For your own texts, add --data.path FILE.
task: documents
seed_everything: 0

model:
  pretrained: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  frozen_layers: 0  # The embeddings stay as they are.
  core:
    dropout: 0.1
  label_smoothing: 0.05
  optimizer:
    lr: 1.0e-4
    pretrained_lr: 1.0e-4
    layer_decay: 0.9
    weight_decay: 0.01
    schedule: cosine
    warmup: 0.1

data:
  path: sample:wordnet-definitions
  min_validation: 200
  batch_size: 16

trainer:
  max_epochs: null  # About 750 steps, in 3 to 8 epochs.
  gradient_clip_val: 1.0
