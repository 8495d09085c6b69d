# The usual reverse kernel, on the same network: independent Gaussian entries.
defaults:
  - ladder

components: 1
autoregressive: false
