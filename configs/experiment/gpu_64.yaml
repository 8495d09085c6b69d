# @package _global_
# Your own images at 64 pixels on one GPU. Add data.path=FOLDER.
defaults:
  - override /trainer: gpu

minutes: 180
data:
  size: 64
  batch_size: 128
model:
  size: base
  dropout: 0.1
optimizer:
  lr: 0.003
  weight_decay: 0.02
