# Quick start: the three samples at once, through one shared encoder stack.
# For fewer tasks, add --data.tasks '[documents,images]'. For your own data, add --data.documents.path FILE.
task: joint
seed_everything: 0

model:
  core:
    width: 96
    heads: 3
    layers: 2
    feedforward: 192
    positions: rotary
    dropout: 0.05
  optimizer:
    name: muon
    lr: 3.0e-3
    weight_decay: 0.05
    schedule: wsd
    warmup: 0.05
    decay: 0.6
  translation:
    loss_weight: 1.0
  documents:
    loss_weight: 1.0
  images:
    loss_weight: 1.0
    pooling: mean

data:
  tasks: [translation, documents, images]
  sampling:  # passes over each task's data in one epoch
    translation: 1.0
    documents: 1.0
    images: 1.0
  translation:
    path: sample:numbers-en-de
    vocabulary_size: 6000
    batch_tokens: 1024
  documents:
    path: sample:wordnet-definitions
    vocabulary_size: 16000
    lowercase: true
    batch_size: 64
  images:
    path: sample:fashion-mnist
    batch_size: 64

trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
