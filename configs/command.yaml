# What every command starts from. `settings` holds the defaults of the command's dataclass, which
# `revgen COMMAND --help` lists.
defaults:
  - settings
  - _self_
  - override /hydra/job_logging: none

# revgen makes its own output folders, so Hydra writes none.
hydra:
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${out}}
    subdir: .
  output_subdir: null
