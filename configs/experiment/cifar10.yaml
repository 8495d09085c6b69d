# @package _global_
# CIFAR-10 on one GPU.
defaults:
  - gpu_32
  - override /data: cifar10

data:
  flip: true
