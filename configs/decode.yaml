defaults:
  - _self_
  - quiet_hydra
  - override hydra/job_logging: none

model:
  path: null # set by model=
  network: null # for a model with your own network: model.network._target_=MODULE.FUNCTION
codes: null # the folder or the file that encode wrote
batch_size: null
device: null # a GPU, if there is one
out: null # a new folder
