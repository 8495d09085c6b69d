# The config groups of `revgen train`. Each key's default is in revgen/settings.py.
defaults:
  - command
  - data: demo
  - model: ladder
  - optimizer: muon
  - trainer: default
  - logger: tensorboard
  - experiment: null
