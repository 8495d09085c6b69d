# TensorBoard events and metrics.csv, which every run writes.
kind: tensorboard
