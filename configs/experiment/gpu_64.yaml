# @package _global_
# Your own images at 64 pixels on one GPU. Add data.path=FOLDER.
defaults:
  - override /trainer: gpu

minutes: 180
data:
  size: 64
  batch_size: 128
model:
  widths: [96, 160, 256]
optimizer:
  lr: 0.003
