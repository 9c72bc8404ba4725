# The speed of a step does not depend on the number of images, so the shipped sample serves.
task: images
model:
  core: {width: 128, heads: 4, layers: 6, feedforward: 512, positions: learned, dropout: 0.0}
  patch_size: 4
  optimizer: {lr: 1.0e-4}
data:
  path: sample:fashion-mnist
  batch_size: 128
  augmentation: {crop_padding: 2, flip: true}
trainer: {max_epochs: 1}
