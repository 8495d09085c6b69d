widths: [48, 80, 96] # at each level, finest first; the last one repeats
components: 2 # Gaussians in each mixture
autoregressive: true # each group of entries sees the earlier groups
objective: samples # or likelihood
