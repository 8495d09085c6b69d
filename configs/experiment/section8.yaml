# @package _global_
# The scalar example of the paper's Section VIII.
defaults:
  - override /model: mlp

data:
  name: section8
