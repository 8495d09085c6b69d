# @package _global_
# Three steps of a nonlinear system with logistic noise.
defaults:
  - override /model: mlp

data:
  name: nonlinear
