# revgen makes its own output folders. A sweep's is `out`, or else a new one.
hydra:
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${out}}
    subdir: .
  output_subdir: null
