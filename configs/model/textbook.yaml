# The usual reverse kernel, on the same network: independent Gaussian entries.
components: 1
autoregressive: false
