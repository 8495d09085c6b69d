defaults:
  - _self_
  - quiet_hydra
  - data: null
  - override hydra/job_logging: none

model:
  path: null # set by model=: a run's folder, or a model's
  network: null # for a model with your own network: model.network._target_=MODULE.FUNCTION
samples: null # in place of a model, images that any generator has saved
protocol: quick # or standard: FID, Inception score and FD-DINOv2 of 50,000 samples
split: held_out # or all, for a set that the model has not seen
n: null # the most images for each score; follows the device and the size
features: resnet18 # or dinov2, dinov2_large; inception, or the path of its weights; none
steps: 4
guidance: null # of the samples: 1.5
label: null # score one class, against its own images
class_guidance: 0.0 # of the samples
mask: null # score inpainting: centre, strokes, or a mask's file
factor: null # score upscaling by 2, 4 or 8
seed: 0
batch_size: null # follows the device and the size
device: null # a GPU, if there is one
out: null # a new folder under reports/

data:
  name: null # set by data=; the run's own
  path: null # a folder, an archive, a .npy file or hf://OWNER/NAME, in place of a named set
  given: null # their inputs, for a model of pairs
  split: null # folders or content, as in training
  root: null # a copy on disk of the named set
  cache: null # where decoded images are kept; the user's cache folder
  size: null # must be the model's
  channels: null # must be the model's
