# @package _global_
# The lowest bits per dimension, in place of the best samples. Evaluate it with steps=32.
defaults:
  - override /data: fashion_mnist

minutes: 20
data:
  labels: false
model:
  objective: likelihood
