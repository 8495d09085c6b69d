# @package _global_
# Fashion-MNIST without labels, as in docs/benchmarks.md.
defaults:
  - override /data: fashion_mnist

minutes: 10
data:
  labels: false
