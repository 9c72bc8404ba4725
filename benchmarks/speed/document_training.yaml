# BERT's layout. With the CLS token, a document has up to 512.
task: documents
model:
  core: {width: 128, heads: 4, layers: 4, feedforward: 512, positions: learned, norm_placement: post, dropout: 0.1}
  scale_embeddings: false
  embedding_norm: true
  pooling: cls
  head_norm: false
  optimizer: {lr: 1.0e-4}
data: {path: stanfordnlp/imdb, vocabulary_size: 16000, lowercase: true, max_length: 511, batch_size: 32, max_test: 100}
trainer: {max_epochs: 1}
