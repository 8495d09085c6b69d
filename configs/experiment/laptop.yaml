# @package _global_
# Your own images at 32 pixels, in half an hour on a CPU. Add data.path=FOLDER.
minutes: 30
data:
  size: 32
model:
  size: tiny
