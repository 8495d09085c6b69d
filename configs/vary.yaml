defaults:
  - _self_
  - quiet_hydra
  - override hydra/job_logging: none

model:
  path: null # set by model=
  network: null # for a model with your own network: model.network._target_=MODULE.FUNCTION
images: null # an image file, or a folder of them
given: null # for a model of pairs, their inputs
strength: 0.5
n: 8 # variations of each image
guidance: null # as in sampling
label: null
class_guidance: 0.0
steps: 4
seed: 0
device: null # a GPU, if there is one
out: null # a new folder
