defaults:
  - _self_
  - quiet_hydra
  - override hydra/job_logging: none

updates: 400 # for each learned reversal
out: null # a new folder under paper/
