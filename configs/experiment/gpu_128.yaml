# @package _global_
# Your own images at 128 pixels on one GPU. Add data.path=FOLDER.
defaults:
  - override /trainer: gpu

minutes: 480
data:
  size: 128
  batch_size: 64
model:
  widths: [64, 128, 192, 256]
optimizer:
  lr: 0.003
