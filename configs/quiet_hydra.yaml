# revgen makes its own output folders. Hydra writes only a sweep's summary.
hydra:
  run:
    dir: .
  sweep:
    dir: runs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: .
  output_subdir: null
