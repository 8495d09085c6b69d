# @package _global_
# Your own images at 128 pixels on one GPU. Add data.path=FOLDER.
defaults:
  - override /trainer: gpu

minutes: 480
data:
  size: 128
  batch_size: 64
model:
  size: base
  dropout: 0.1
optimizer:
  lr: 0.003
  weight_decay: 0.02
