# @package _global_
# The run behind the sample quality in docs/benchmarks.md.
defaults:
  - override /data: fashion_mnist

minutes: 10
data:
  labels: false
