# @package _global_
# Your own images at 32 pixels on one GPU. Add data.path=FOLDER.
defaults:
  - override /trainer: gpu

minutes: 60
data:
  size: 32
  batch_size: 256
model:
  widths: [128, 192, 256]
optimizer:
  lr: 0.003
