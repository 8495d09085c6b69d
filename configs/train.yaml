defaults:
  - _self_
  - quiet_hydra
  - data: demo
  - model: ladder
  - optimizer: muon
  - trainer: default
  - logger: tensorboard
  - experiment: null
  - override hydra/job_logging: none

minutes: null # 3, unless trainer.max_steps or trainer.max_epochs bounds the run
seed: 0
out: null # a new folder under runs/

data:
  name: null # set by data=
  path: null # a folder of images, in place of a named set
  root: null # a copy on disk of the named set
  size: null # a side, or [height, width]; follows the images
  channels: null # 1 or 3; follows the images
  batch_size: null # follows the device and the size
