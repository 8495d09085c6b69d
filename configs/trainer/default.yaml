# Any argument of Lightning's Trainer may be added.
accelerator: auto # cuda if there is a GPU, otherwise cpu
precision: null # bf16-mixed where that is fast, otherwise 32-true
max_steps: null # counts updates, and lifts the default time limit
