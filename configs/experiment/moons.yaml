# @package _global_
# Two steps of process (1) from a shape in the plane.
defaults:
  - override /model: mlp

data:
  name: moons
