defaults:
  - _self_
  - quiet_hydra
  - override hydra/job_logging: none

model:
  path: null # set by model=
  network: null # for a model with your own network: model.network._target_=MODULE.FUNCTION
images: null # an image file, or a folder of them
to: null # more of them
n: 8 # frames from one image to the next
label: null
steps: 4
seed: 0
device: null # a GPU, if there is one
out: null # a new folder
