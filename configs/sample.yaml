defaults:
  - _self_
  - quiet_hydra
  - override hydra/job_logging: none

model:
  path: null # set by model=: a run's folder, or the model/ inside it
  network: null # for a model with your own network: model.network._target_=MODULE.FUNCTION
n: null # 64, or 1 for each given image
seed: 0
first: 0 # the number of the first image
shard: null # I/N draws the I-th of N parts of these images, counting from 0
label: null # a class or a list of them; drawn by their frequencies
given: null # for a model of pairs, the input images
steps: 4
guidance: null # 1.5, or 1 with exact
class_guidance: 0.0 # towards the label
exact: false
strip: false # also draw the chain of the first images
precision: float32 # or bfloat16
batch_size: null # follows the device and the size
device: null # a GPU, if there is one
out: null # a new folder under samples/
