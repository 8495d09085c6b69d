# Any argument of Lightning's Trainer may be added.
accelerator: auto # cuda if there is a GPU, otherwise cpu
devices: null # on each machine; 1, or as many as torchrun or srun started
precision: null # bf16-mixed where that is fast, otherwise 32-true
max_steps: null # counts updates, and lifts the default time limit
