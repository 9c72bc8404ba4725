# Every weight is trained, under the head of transformers' BertForSequenceClassification.
task: documents
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  probe_first: false
  pooling: cls
  core: {dropout: 0.1}
  optimizer: {lr: 1.0e-4}
data: {path: stanfordnlp/imdb, max_length: 128, batch_size: 16, max_train: 2000, max_test: 100}
trainer: {max_epochs: 1}
