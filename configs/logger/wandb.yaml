# Adds Weights & Biases. Without a key, it records offline.
kind: wandb
project: null # WANDB_PROJECT, or else revgen
entity: null
name: null
tags: null
group: null
artifact: false # true uploads the finished model
