# @package _global_
# A few updates of a small network, to check that everything works.
model:
  widths: [16]
trainer:
  max_steps: 5
