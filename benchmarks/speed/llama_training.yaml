# Llama's layout. The speed of a step does not depend on the text, so the shipped sample serves.
task: language_model
model:
  core: {width: 256, heads: 4, layers: 4, feedforward: 688, positions: rotary, norm: rms, activation: swiglu, bias: false, dropout: 0.0}
  scale_embeddings: false
  optimizer: {lr: 1.0e-4}
data: {path: sample:wordnet-definitions, vocabulary_size: 8000, max_length: 256, batch_tokens: 4096}
trainer: {max_epochs: 1}
