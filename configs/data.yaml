defaults:
  - _self_
  - quiet_hydra
  - data: demo
  - override hydra/job_logging: none

minutes: 3 # of the training to come, which the default size follows
out: null # a new folder under reports/

data:
  name: null # set by data=
  path: null # a folder, an archive, a .npy file or hf://OWNER/NAME, in place of a named set
  given: null # their inputs, to train on pairs
  root: null # a copy on disk of the named set
  size: null # a side, or [height, width]; follows the images
  channels: null # follows the images
  fit: null # crop, pad or tiles, for images of another size
  split: null # folders or content: whether folders such as test/ are held out, or are classes
  crop: null # a side, or [height, width], to train on random crops
  cache: null # ~/.cache/revgen
  labels: true # false ignores the classes
  flip: false # true mirrors half of the images
