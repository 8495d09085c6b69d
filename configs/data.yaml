defaults:
  - _self_
  - quiet_hydra
  - data: demo
  - override hydra/job_logging: none

out: null # a new folder under reports/

data:
  name: null # set by data=
  path: null # a folder of images or a .npy file, in place of a named set
  root: null # a copy on disk of the named set
  size: null # a side, or [height, width]; follows the images
  channels: null # 1 or 3; follows the images
  cache: null # ~/.cache/revgen
  labels: true # false ignores the classes
  flip: false # true mirrors half of the images
