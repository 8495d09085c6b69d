# Adds Weights & Biases. Without an API key, it records offline.
kind: wandb
