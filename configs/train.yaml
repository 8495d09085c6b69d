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
resume: null # a run to continue or extend
init: null # a model to fine-tune
save_minutes: 1 # the longest time between checkpoints
previews: 5 # grids of samples in a run, beside one every ten minutes; 0 draws none

data:
  name: null # set by data=
  path: null # a folder, an archive, a .npy file or hf://OWNER/NAME, in place of a named set
  given: null # their inputs, to train on pairs
  root: null # a copy on disk of the named set
  cache: null # where decoded images are kept; the user's cache folder
  size: null # a side, or [height, width]; follows the images
  channels: null # follows the images
  fit: null # crop, pad or tiles, for images of another size
  split: null # folders or content: whether folders such as test/ are held out, or are classes
  crop: null # a side, or [height, width], to train on random crops
  labels: true # learn the classes, if the data have any
  flip: false # mirror half of the images
  batch_size: null # of all devices together; follows the devices and the size
