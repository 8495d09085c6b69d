defaults:
  - _self_
  - quiet_hydra
  - override hydra/job_logging: none

model:
  path: null # set by model=
  network: null # for a model with your own network: model.network._target_=MODULE.FUNCTION
images: null # an image file, or a folder of them
mask: null # a file or a folder, white where to draw; the clear pixels
extend: 0 # pixels beyond each edge, or [top, bottom, left, right]
given: null # for a model of pairs, their inputs
n: 1 # draws for each image; with more, their mean and spread are written too
guidance: null # as in sampling
exact: false
label: null
class_guidance: 0.0
steps: 4
seed: 0
precision: float32 # or bfloat16
batch_size: null # follows the device and the size
device: null # a GPU, if there is one
out: null # a new folder under samples/
