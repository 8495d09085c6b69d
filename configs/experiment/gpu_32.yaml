# @package _global_
# Your own images at 32 pixels on one GPU. Add data.path=FOLDER.
defaults:
  - override /trainer: gpu

minutes: 60
data:
  size: 32
  batch_size: 256
model:
  size: base
  dropout: 0.1
optimizer:
  lr: 0.003
  weight_decay: 0.02
